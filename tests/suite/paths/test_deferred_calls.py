"""Background collectives on the fast path: on the caller if it waits at once, and else on the thread."""

import gc
import inspect
import signal
import time
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
from support.paths import assert_expected_path
from support.values import assert_same, counting

import collectives as cc
from collectives.comm._group.communicator import group_of

LONG = 70_001


def total(comm, length):
    return sum(counting(rank, length) for rank in range(comm.size))


def be_late(comm, seconds=0.03):
    time.sleep(seconds * (comm.rank == comm.size - 1))


def was_queued(handle):
    return bool(vars(handle).keys() & {"worker_future", "_future"})


def test_a_call_that_is_waited_for_at_once_needs_no_thread(comm):
    handles = []

    @contextmanager
    def queued_for_the_thread():
        found = []
        yield found
        found += [type(handles[-1]).__name__] * was_queued(handles[-1])

    def calls():
        handles.append(cc.all_reduce(comm, counting(comm.rank, 5), async_op=True))
        assert_same(handles[-1].wait(), total(comm, 5))

    assert_expected_path(comm, calls, watch=queued_for_the_thread)
    assert handles[-1].done() and cc.wait_any(handles[-1:]) == 0 and isinstance(handles[-1], cc.Handle)
    assert_same(handles[-1].wait(), total(comm, 5))


def test_a_call_that_nobody_waits_for_runs_by_itself(comm):
    for _ in range(20):  # the thread then expects the caller to run the next one too
        cc.barrier(comm, async_op=True).wait()
    x, want = counting(comm.rank, 5), total(comm, 5)
    handle = cc.all_reduce(comm, x, async_op=True)
    deadline = time.monotonic() + 30
    while not np.array_equal(x, want) and time.monotonic() < deadline:
        time.sleep(1e-3)
    assert_same(x, want)
    assert was_queued(handle) or comm.size == 1 or not group_of(comm).engines.transport.thread_safe
    comm.sync()


@pytest.mark.parametrize("length", [5, LONG])
@pytest.mark.parametrize("delay", [0, 0.03])
def test_each_call_sees_the_results_of_those_before_it(comm, length, delay):
    column, counts = counting(comm.rank, (length, 2))[:, 0], [length] + [0] * (comm.size - 1)
    want = total(comm, (length, 2))[:, 0]
    be_late(comm, delay)
    handles = [
        cc.all_reduce(comm, column, async_op=True),
        cc.reduce_scatter(comm, column, counts=counts, async_op=True),
        cc.all_gather(comm, column, async_op=True),
    ]
    counts.clear()
    assert_same(handles[1].wait(), (want * comm.size)[: 0 if comm.rank else None])
    assert_same(cc.all_reduce(comm, column, "max"), want)
    assert handles[2].done()
    assert_same(handles[2].wait(), np.tile(want, comm.size))
    assert handles[0].wait() is column


def test_a_mismatch_names_the_line_of_the_call(comm):
    if comm.size == 1:
        pytest.skip("one rank cannot disagree")
    handle, line = cc.all_reduce(comm, np.ones(comm.rank + 1), async_op=True), inspect.currentframe().f_lineno
    for _ in range(2):
        with pytest.raises(cc.MismatchError, match=f"test_deferred_calls.py:{line}"):
            handle.wait()
    comm.sync()


@pytest.mark.parametrize("length", [5, LONG])
def test_a_wait_for_a_late_rank_can_be_interrupted_and_repeated(comm, length):
    if comm.size == 1 or not group_of(comm).engines.transport.thread_safe:
        pytest.skip("the call ends before its handle is returned")

    def interrupt(number, frame):
        raise KeyboardInterrupt

    cc.barrier(comm)
    if comm.rank == comm.size - 1:
        cc.recv(comm, 0)
    handle = cc.all_reduce(comm, counting(comm.rank, length), async_op=True)
    if comm.rank == 0:
        usual = signal.signal(signal.SIGALRM, interrupt)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            handle.wait()
        signal.signal(signal.SIGALRM, usual)
        cc.send(comm, np.zeros(0), comm.size - 1)
    assert_same(handle.wait(), total(comm, length))


def test_the_fast_path_comes_back_after_the_thread_has_run_a_call(comm):
    cc.all_reduce(comm, np.ones(3), algorithm="ring", async_op=True).wait()
    assert_expected_path(comm, lambda: cc.all_reduce(comm, np.ones(3)))


def test_an_error_that_a_wait_has_raised_is_not_raised_again(comm):
    if comm.size == 1:
        pytest.skip("one rank cannot lose another")
    with comm.split(0) as other:
        if comm.rank == 0:
            handle = cc.barrier(other, async_op=True)
            while not handle.done():
                time.sleep(0.01)
            with pytest.raises(cc.PeerLostError):
                handle.wait()
    cc.barrier(comm)


def test_forward_mode_elsewhere_does_not_disturb_a_call(comm):
    torch = pytest.importorskip("torch")
    x = cc.broadcast(comm, torch.ones(3))
    handle = cc.all_reduce(comm, x, async_op=True)
    with torch.autograd.forward_ad.dual_level():
        assert handle.wait().tolist() == [comm.size] * 3


def test_a_tensor_that_holds_its_handle_is_collected(comm):
    torch = pytest.importorskip("torch")
    x = cc.broadcast(comm, torch.ones(3))
    x.handle, alive = cc.all_reduce(comm, x, async_op=True), weakref.ref(x)
    x.handle.wait()
    del x
    deadline = time.monotonic() + 10
    while alive() is not None and time.monotonic() < deadline:  # the thread may not have let go yet
        gc.collect()
    assert alive() is None
