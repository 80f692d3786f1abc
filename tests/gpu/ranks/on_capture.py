"""Calls in and beside the capture of a CUDA graph. test_gpu_jobs.py runs these on the ranks of a job."""

import time
from contextlib import ExitStack, contextmanager, nullcontext, suppress

import cupy
import numpy as np
import pytest
from stream_tools import N, either, held, joined, mine, new_stream, side, total
from support.values import assert_same, counting

import collectives as cc

__all__ = ["either", "side"]  # fixtures

COLLECTIVES = {
    "in place": lambda comm, x: cc.all_reduce(comm, x),
    "strided": lambda comm, x: cc.all_reduce(comm, x[::2], "mean"),
    "container": lambda comm, x: cc.broadcast(comm, [x[:5], x[7:]]),
    "new result": lambda comm, x: cc.all_gather(comm, x),
    "background": lambda comm, x: cc.all_reduce(comm, x, async_op=True).wait(),
}
MESSAGES = {
    "send": lambda comm, x: cc.send(comm, x, after(comm)),
    "recv": lambda comm, x: cc.recv(comm, before(comm), out=x, timeout=5),
    "send_recv": lambda comm, x: cc.send_recv(comm, x, after(comm), before(comm), out=x),
    "background send": lambda comm, x: cc.send(comm, x, after(comm), async_op=True).wait(),
}


def after(comm):
    return (comm.rank + 1) % comm.size


def before(comm):
    return (comm.rank - 1) % comm.size


@contextmanager
def capturing(stream):
    """In global mode, which is torch's default. The end raises if anything has invalidated the capture."""
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
    try:
        yield
    except BaseException:
        with suppress(cupy.cuda.runtime.CUDARuntimeError):
            stream.end_capture()
        raise
    stream.end_capture()


def assert_untouched_and_usable(comm, x):
    assert_same(cc.all_reduce(comm, x).get(), total(comm))
    got = cc.send_recv(comm, -counting(comm.rank, N), after(comm), before(comm))
    assert_same(got, -counting(before(comm), N))


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_in_a_capture_is_refused(either, name):
    x = mine(either)
    with new_stream() as stream:
        with capturing(stream), pytest.raises(cc.UsageError, match="CUDA graph"):
            COLLECTIVES[name](either, x)
        assert_untouched_and_usable(either, x)


@pytest.mark.parametrize("name", ["in place", "background"])
def test_the_other_ranks_hear_of_it(either, name):
    x, error = mine(either), cc.UsageError if either.rank == 1 else cc.MismatchError
    with new_stream() as stream:
        with (
            capturing(stream) if either.rank == 1 else nullcontext(),
            pytest.raises(error, match="CUDA graph"),
        ):
            COLLECTIVES[name](either, x)
        assert_untouched_and_usable(either, x)


@pytest.mark.parametrize("name", MESSAGES)
def test_a_message_in_a_capture_is_refused(either, name):
    x = mine(either)
    with new_stream() as stream:
        with capturing(stream), pytest.raises(cc.UsageError, match="CUDA graph"):
            MESSAGES[name](either, x)
        assert_untouched_and_usable(either, x)


def test_a_message_that_would_land_in_a_capture_stays(either, side):
    cc.send(either, mine(either), after(either))
    cc.barrier(side)
    with new_stream() as stream:
        with capturing(stream), pytest.raises(cc.UsageError, match="CUDA graph"):
            cc.recv(either, before(either))
        assert_same(cc.recv(either, before(either), timeout=5).get(), counting(before(either), N))


@contextmanager
def left_pending_during_a_capture(stream, meanwhile=lambda: time.sleep(0.2)):
    """The block's work on `stream` is pending when the capture begins, and ends during it.

    The captured stream is a blocking one, so a use of the default stream invalidates the capture too.
    """
    with ExitStack() as capture:
        with held(stream):
            with stream:
                yield
            capture.enter_context(capturing(cupy.cuda.Stream()))
            meanwhile()
        time.sleep(0.1)


def test_pending_nccl_work_leaves_a_capture_valid(comm):
    x, stream = mine(comm), new_stream()
    with left_pending_during_a_capture(stream):
        cc.all_reduce(comm, x, "mean")
    assert_same(x.get(stream=stream), total(comm, "mean"))


def test_a_pending_staged_copy_leaves_a_capture_valid(either):
    x, stream = mine(either), new_stream()
    cc.send(either, counting(either.rank, N), after(either))
    with left_pending_during_a_capture(stream):
        cc.recv(either, before(either), out=x)
    assert_same(x.get(stream=stream), counting(before(either), N))


def test_a_pending_background_call_leaves_a_capture_valid(either):
    x, stream = mine(either), new_stream()
    with left_pending_during_a_capture(stream):
        handle = cc.all_gather(either, x, async_op=True)
    assert_same(handle.wait().get(), joined(either))


def test_calls_on_host_tensors_leave_a_capture_valid(comm):
    def on_the_host():
        for _ in range(3):
            assert_same(cc.all_reduce(comm, np.ones(2)), np.full(2, float(comm.size)))
            time.sleep(0.03)

    x, stream = mine(comm), new_stream()
    with left_pending_during_a_capture(stream, on_the_host):
        cc.all_reduce(comm, x)
    assert_same(x.get(stream=stream), total(comm))


def test_what_a_background_call_leaves_behind_does_not_spoil_a_capture(comm):
    handle = cc.all_reduce(comm, mine(comm), async_op=True)
    results = [handle.wait(), cc.all_gather(comm, mine(comm), async_op=True).wait()]
    comm.sync()
    with cupy.cuda.Stream() as stream, capturing(stream):  # a blocking stream, which the default one follows
        assert handle.done()
        del results[1]
    assert_same(results[0].get(), total(comm))


def test_a_first_wait_in_a_capture_is_refused(comm):
    handle = cc.all_reduce(comm, mine(comm), async_op=True)
    with new_stream() as stream, capturing(stream), pytest.raises(cc.UsageError, match="CUDA graph"):
        handle.wait()
    assert_same(handle.wait().get(), total(comm))
