"""torch tensors in NCCL's hands, which takes a real GPU."""

import cupy
import torch

import collectives as cc


def test_scratch_comes_from_torchs_allocator(comm, kit):
    """CuPy's pool could not reclaim what torch has cached. A mean of halves is summed in float32."""
    x = torch.ones(1 << 22, dtype=torch.float16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    cc.all_reduce(comm, x, "mean")
    cc.all_reduce(comm, x, "mean", async_op=True).wait()
    assert torch.cuda.max_memory_allocated() >= before + 2 * x.nbytes
    assert cupy.get_default_memory_pool().total_bytes() < x.nbytes
    assert x.eq(1).all()
