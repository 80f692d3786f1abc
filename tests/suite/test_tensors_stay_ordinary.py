"""No call changes what a tensor can do afterwards, and new results are ordinary tensors."""

import gc
import sys
import threading

import numpy as np
import pytest

import collectives as cc

CALLS = {
    "all_reduce": cc.all_reduce,
    "all_reduce, a plan": lambda comm, x: cc.all_reduce(comm, x, algorithm="ring"),
    "all_reduce, a container": lambda comm, x: cc.all_reduce(comm, {"x": x, "n": 1})["x"],
    "all_reduce, a view": lambda comm, x: [cc.all_reduce(comm, x[::2]), x][1],
    "all_reduce in the background": lambda comm, x: cc.all_reduce(comm, x, async_op=True).wait(),
    "broadcast": cc.broadcast,
    "reduce_scatter": cc.reduce_scatter,
    "all_gather": cc.all_gather,
    "all_gather, with counts": lambda comm, x: cc.all_gather(comm, x, return_counts=True)[0],
    "all_to_all": cc.all_to_all,
    "reduce": cc.reduce,
    "gather": cc.gather,
    "scatter": cc.scatter,
    "send_recv": lambda comm, x: cc.send_recv(
        comm, x, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    ),
    "send and recv": lambda comm, x: cc.send(comm, x, comm.rank) or cc.recv(comm, comm.rank),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", CALLS)
def test_torch_tensors_can_still_be_resized(comm, name, dtype):
    torch = pytest.importorskip("torch")
    x = torch.arange(12, dtype=getattr(torch, dtype))
    result = CALLS[name](comm, x)
    for tensor in [x] if result is None or result is x else [x, result]:
        before = tensor.tolist()
        assert tensor.resize_(4096)[: len(before)].tolist() == before
        assert tensor._base is None and not tensor.is_inference()


@pytest.mark.parametrize("name", [name for name in CALLS if "background" not in name])
def test_no_reference_to_an_array_stays_behind(comm, name):
    """NumPy refuses to resize an array that anything else refers to."""
    x = np.arange(12.0)
    references = sys.getrefcount(x)
    gc.disable()
    try:
        CALLS[name](comm, x)
        cc.barrier(comm)
        assert sys.getrefcount(x) == references
        cc.barrier(comm)
    finally:
        gc.enable()


def test_a_tensor_whose_storage_was_freed_is_refused(comm):
    torch = pytest.importorskip("torch")
    cc.all_reduce(comm, torch.ones(1))  # so that the fast path knows torch
    x = torch.ones(4)
    x.untyped_storage().resize_(0)  # as FSDP does
    with pytest.raises(cc.UsageError, match="freed"):
        cc.all_reduce(comm, x)


def test_a_tensor_that_is_resized_while_its_call_is_queued_is_not_touched(comm):
    torch = pytest.importorskip("torch")
    x, resized = torch.ones(4), threading.Event()
    comm._group.queue.submit(resized.wait)
    handle = cc.all_reduce(comm, x, async_op=True)
    x.resize_(4096)
    resized.set()
    with pytest.raises(cc.DistributedError, match="resized or moved"):
        handle.wait()
    assert x[:4].tolist() == [1] * 4
