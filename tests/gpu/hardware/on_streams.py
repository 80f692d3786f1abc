"""Stream order and CUDA graphs, on NCCL or staged.

An input is filled behind a long kernel, so work that fails to wait for it gives zeros. Results go to `out`,
since NCCL has nothing to do in place on one rank.
"""

import time

import pytest
from support.values import assert_same, counting, reduced

import collectives as cc

from .kits import rehearsed

COUNT = 100_000


def operands(comm, kit, blanks):
    """The sum over the ranks, this rank's term, and some arrays of zeros."""
    inputs = [counting(rank, COUNT) for rank in range(comm.size)]
    return reduced(inputs, "sum"), kit.array(inputs[comm.rank]), *(kit.zeros(COUNT) for _ in range(blanks))


@rehearsed
def test_a_blocking_call_is_in_order_on_its_stream(comm, kit):
    total, given, x, out, mean, seen = operands(comm, kit, 4)
    with kit.on(kit.streams()[0]), kit.held():
        x[...] = given
        cc.all_reduce(comm, x, out=out)
        cc.all_reduce(comm, out, "mean", out=mean)
        seen[...] = mean
    kit.synchronize()
    assert_same(kit.numpy(seen), total)


@rehearsed
def test_a_background_call_is_in_order_on_the_default_stream(comm, kit):
    total, given, x, out, seen = operands(comm, kit, 3)
    with kit.held():
        x[...] = given
        cc.all_reduce(comm, x, out=out, async_op=True).wait()
        seen[...] = out
    assert_same(kit.numpy(seen), total)


@rehearsed
def test_wait_orders_the_stream_of_the_call_and_the_current_one(comm, kit):
    total, given, x, out, seen_by_a, seen_by_b = operands(comm, kit, 4)
    a, b = kit.streams()
    with kit.on(a), kit.held():
        x[...] = given
        handle = cc.all_reduce(comm, x, out=out, async_op=True)
        with kit.on(b):
            handle.wait()
            seen_by_b[...] = out
        seen_by_a[...] = out
    kit.synchronize()
    assert_same(kit.numpy(seen_by_a), total)
    assert_same(kit.numpy(seen_by_b), total)


@rehearsed
def test_a_graph_is_captured_while_our_work_is_pending(comm, kit):
    """In torch's mode of capture, a query from any other thread would spoil the graph."""
    total, given, x, out, copied = operands(comm, kit, 3)
    a, b = kit.streams()

    def copy():
        copied[...] = given

    with kit.on(a), kit.held():
        x[...] = given
        handle = cc.all_reduce(comm, x, out=out, async_op=True)
        with kit.on(b):
            replay = kit.capture(copy, lambda: time.sleep(0.4))  # while our threads work, or watch
        handle.wait()
    replay()
    kit.synchronize()
    assert_same(kit.numpy(copied), kit.numpy(given))
    assert_same(kit.numpy(out), total)


def test_a_call_during_capture_is_refused_and_harms_nothing(comm, kit):
    total, given, x = operands(comm, kit, 1)

    def copy():
        x[...] = given

    def call():
        with pytest.raises(cc.UsageError, match="CUDA graph"):
            cc.all_reduce(comm, x)
        with pytest.raises(cc.UsageError, match="CUDA graph"):
            cc.all_reduce(comm, x, async_op=True).wait()

    with kit.on(kit.streams()[0]):
        replay = kit.capture(copy, call)
        replay()
        assert_same(kit.numpy(cc.all_reduce(comm, x)), total)
