"""The stream of `async_op=True`, and which calls hold memory. test_gpu_jobs.py runs these on its ranks."""

import time
import weakref
from contextlib import nullcontext

import cupy
import numpy as np
import pytest
import standin
from stream_tools import N, either, eventually, held, joined, mine, new_stream, ready, side, slow_gpu, total
from support.values import assert_same, counting

import collectives as cc

__all__ = ["either", "side"]  # fixtures

finishing = pytest.mark.parametrize(
    "finish", [lambda handle: handle.wait(), lambda handle: eventually(handle.done)], ids=["wait", "done"]
)


def stalled_on_rank_0(comm, stream):
    """No rank's part of a collective can end while rank 0's input is not ready."""
    return held(stream) if comm.rank == 0 else nullcontext()


@pytest.mark.parametrize(
    "call",
    [
        lambda comm, x: cc.all_reduce(comm, x),
        lambda comm, x: cc.all_reduce(comm, x[::2], "mean"),
        lambda comm, x: cc.all_reduce(comm, x, algorithm="ring"),
        lambda comm, x: cc.all_gather(comm, x),
    ],
    ids=["in place", "strided", "plan", "new result"],
)
def test_a_blocking_call_holds_no_memory_of_its_own_stream(comm, call):
    pool = cupy.get_default_memory_pool()
    with new_stream() as stream:
        expected = call(comm, mine(comm)).get()
        saved = cupy.empty(expected.shape)
        before = pool.used_bytes()
        x = mine(comm)
        with held(stream):
            result = call(comm, x)
            cupy.copyto(saved, result)
            alive = [weakref.ref(x), weakref.ref(result)]
            del x, result
            assert [ref() is None for ref in alive] == [True, True]
            assert pool.used_bytes() <= before
        assert_same(saved.get(), expected)


@pytest.mark.parametrize("make_stream", [new_stream, lambda: cupy.cuda.Stream.null], ids=["own", "default"])
def test_only_background_work_leaves_the_callers_stream(comm, make_stream):
    with make_stream() as stream:
        x = mine(comm)
        cc.all_reduce(comm, x, "max")
        assert standin.last_nccl_stream().handle == stream.ptr
        cc.broadcast(comm, x, async_op=True).wait()
        used = standin.last_nccl_stream()
        assert used.handle != stream.ptr
        assert used.priority < 0
        assert used.non_blocking
        assert_same(x.get(), total(comm, "max"))


def test_it_waits_for_what_the_caller_enqueued_before(either):
    given = mine(either)
    with new_stream() as stream:
        with held(stream):
            x = given.copy()
            handle = cc.all_reduce(either, x, async_op=True)
            time.sleep(0.05)
        assert_same(handle.wait().get(), total(either))


def test_it_does_not_wait_for_what_the_caller_enqueues_later(either, side):
    """The others call only once rank 0's stream is held, so its background thread cannot get in first."""
    x, observer = mine(either), new_stream()
    with new_stream() as stream:
        if either.rank:
            cc.barrier(side)
        handle = cc.all_reduce(either, x, async_op=True)
        with held(stream):
            if either.rank == 0:
                cc.barrier(side)
            eventually(lambda: np.array_equal(x.get(stream=observer), total(either)))
        handle.wait()


def test_the_callers_later_work_does_not_wait_for_it(either, side):
    x, y = mine(either), mine(either)
    with new_stream() as stream:
        with stalled_on_rank_0(either, stream):
            handle = cc.all_reduce(either, x, async_op=True)
            if either.rank:
                time.sleep(0.1)  # for it to be enqueued; `done()` would order the streams
                y.fill(0)
                eventually(lambda: stream.done)
            cc.barrier(side)
        assert_same(handle.wait().get(), total(either))


@finishing
def test_finishing_makes_the_streams_wait_and_not_the_host(comm, side, finish):
    x, calling, waiting = mine(comm), new_stream(), new_stream()
    with stalled_on_rank_0(comm, calling):
        with calling:
            handle = cc.all_reduce(comm, x, async_op=True)
        with waiting:
            finish(handle)
        time.sleep(0.02)
        idle = [calling.done, waiting.done]
        cc.barrier(side)
    assert idle == [False, False]
    assert_same(x.get(stream=waiting), total(comm))


@finishing
@pytest.mark.parametrize("reader", ["calling", "waiting"])
def test_the_result_can_be_read_on_either_stream(either, finish, reader):
    x, streams = mine(either), {"calling": new_stream(), "waiting": new_stream()}
    with slow_gpu():
        with streams["calling"]:
            handle = cc.all_reduce(either, x, async_op=True)
        with streams["waiting"]:
            finish(handle)
        assert_same(x.get(stream=streams[reader]), total(either))


def test_a_dropped_input_lives_until_its_work_ends_and_no_longer(either):
    calling, waiting = new_stream(), new_stream()
    with calling:
        x, y, out = mine(either), mine(either), ready(np.zeros(N))
        alive = [weakref.ref(x), weakref.ref(y)]
        with slow_gpu():
            handles = [
                cc.all_reduce(either, x, out=out, async_op=True),
                cc.all_gather(either, y, async_op=True),
            ]
            del x, y
            with waiting:
                results = [handle.wait() for handle in handles]
            del handles
    assert_same(results[0].get(stream=waiting), total(either))
    assert_same(results[1].get(stream=waiting), joined(either))
    eventually(lambda: all(ref() is None for ref in alive))


@pytest.mark.parametrize("calling", [nullcontext, new_stream], ids=["one stream", "called on another"])
def test_a_dropped_result_is_not_reused_while_a_kernel_still_reads_it(either, calling):
    x, zeros, saved = mine(either), ready(np.zeros(N)), ready(np.zeros(N * either.size))
    with new_stream() as stream:
        with calling():
            handle = cc.all_gather(either, x, async_op=True)
        result = handle.wait()
        del handle
        either.sync()
        with held(stream):
            cupy.copyto(saved, result)
            del result
            time.sleep(0.1)  # for the communicator to let go of it too
            with new_stream():
                assert not cc.all_gather(either, zeros, async_op=True).wait().get().any()
        assert_same(saved.get(), joined(either))


@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_a_blocking_call_sees_the_result_of_an_unwaited_one(either, step):
    x = mine(either)
    with new_stream(), slow_gpu():
        handle = cc.all_reduce(either, x, async_op=True)
        assert_same(cc.all_gather(either, x[::step]).get(), np.tile(total(either)[::step], either.size))
        handle.wait()


def test_sync_waits_for_it(either):
    x, observer = mine(either), new_stream()
    with new_stream(), slow_gpu():
        handle = cc.broadcast(either, x, async_op=True)
        either.sync()
        assert_same(x.get(stream=observer), counting(0, N))
        handle.wait()
