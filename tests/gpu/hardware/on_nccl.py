"""What holds only where the host need not wait for the GPU."""

import time
from functools import partial

import numpy as np
from cupy.cuda import nccl, runtime
from support.values import assert_same

import collectives as cc

from .kits import rehearsed
from .on_streams import operands


class Spy:
    """CuPy's destructor can crash on a subclass, and on a local class that is collected with its instance."""

    def __init__(self, calls, make, *arguments):
        self.calls, self.real = calls, make(*arguments)

    def __getattr__(self, name):
        return getattr(self.real, name)

    def allReduce(self, *arguments):
        self.calls.append(arguments[-1])
        self.real.allReduce(*arguments)


def test_nccl_is_called_on_the_callers_stream_or_an_urgent_one(start, kit, monkeypatch):
    calls = []
    monkeypatch.setattr(nccl, "NcclCommunicator", partial(Spy, calls, nccl.NcclCommunicator))
    with start() as comm, kit.on(stream := kit.streams()[0]):
        total, given, out = operands(comm, kit, 1)
        calls.clear()
        assert_same(kit.numpy(cc.all_reduce(comm, given, out=out)), total)
        assert_same(kit.numpy(cc.all_reduce(comm, given, async_op=True).wait()), total)
        blocking, background = calls
        assert blocking == kit.handle(stream)
        assert runtime.streamGetPriority(background) < 0
        assert (comm.stats()["paths"]["nccl"], comm.stats()["paths"]["staged"]) == (2, 0)


@rehearsed
def test_compute_overlaps_with_a_background_call(comm, kit):
    """The transfer is slow because a process's NCCL work runs in order, and an earlier call is held up."""
    total, given, earlier, out, computed, seen = operands(comm, kit, 4)
    a, b = kit.streams()
    with kit.on(b), kit.held():
        cc.all_reduce(comm, earlier)
        with kit.on(a):
            handle = cc.all_reduce(comm, kit.copy_of(given), out=out, async_op=True)
            time.sleep(0.1)  # it is enqueued by now
            kit.copy_of(computed)  # these zeros would take the dropped input's memory, if that were free
            computed[...] = given
            assert_same(kit.numpy(computed), kit.numpy(given))
            handle.wait()
            seen[...] = out
    kit.synchronize()
    assert_same(kit.numpy(seen), total)


def test_calls_on_dropped_tensors_take_no_more_memory(comm, kit):
    """As in FSDP2, the host runs far ahead of the GPU, and relies on memory being reused at once."""
    given = kit.array(np.ones(1 << 21, np.float16))

    def layer():
        cc.reduce_scatter(comm, cc.all_gather(comm, kit.copy_of(given)), "mean")

    kit.empty_cache()
    layer()
    layer()
    kit.synchronize()
    before = kit.reserved_bytes()
    with kit.held():
        for _ in range(20):
            layer()
        assert kit.reserved_bytes() < before + 10 * given.nbytes  # allocators grow in steps
