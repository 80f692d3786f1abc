"""torch tensors in NCCL's hands. Nothing but a GPU can run these."""

import cupy
import torch
import torch.distributed as dist

import collectives as cc

from .kits import rehearsed
from .on_torch import group  # noqa: F401 (a fixture)


@rehearsed
def test_torchs_barrier_waits_for_the_gpu(comm, kit, group):  # noqa: F811
    ended = kit.long_kernel()
    dist.barrier()
    assert ended()


@rehearsed
def test_torchs_work_and_future_order_the_stream_that_waits(comm, kit, group):  # noqa: F811
    a, b = kit.streams()
    for wait in (lambda work: work.wait(), lambda work: work.get_future().wait()):
        x, out, seen = kit.zeros(1000), kit.zeros(1000 * comm.size), kit.zeros(1000 * comm.size)
        with kit.on(a), kit.held():
            work = dist.all_gather_into_tensor(out, x.fill_(1), async_op=True)
            with kit.on(b):
                wait(work)
                seen[...] = out
        kit.synchronize()
        assert seen.eq(1).all()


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
