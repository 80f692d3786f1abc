"""An error of a background call is raised once: by its handle, or else by `sync` or `close`."""

from functools import partial

import numpy as np
import pytest
from support.stalled_worker import stalled_after

import collectives as cc


def wrong_receive(comm):
    handle = cc.recv(comm, comm.rank, out=np.zeros(2), async_op=True)
    cc.send(comm, np.zeros(3), comm.rank)
    return handle


def wrong_collective(comm):
    if comm.size == 1:
        pytest.skip("one rank cannot disagree")
    return cc.all_reduce(comm, np.zeros(2 + comm.rank), async_op=True)


def wrong_object_call(comm):
    if comm.size == 1:
        pytest.skip("one rank cannot disagree")
    return cc.broadcast_object(comm, None, root=comm.rank, async_op=True)


each_fault = pytest.mark.parametrize("fault", [wrong_receive, wrong_collective, wrong_object_call])


@each_fault
@pytest.mark.parametrize("end", ["sync", "close"])
def test_an_error_that_nobody_took_is_raised(comm, fault, end):
    other = comm.split(0)
    handles = [fault(other), fault(other)]
    assert cc.all_reduce(other, 1) == comm.size  # other calls are not the place for it
    with pytest.raises(cc.MismatchError) as caught:
        getattr(other, end)()
    assert "Nobody waited for it, and neither did anyone for 1 more" in caught.value.__notes__[-1]
    assert ("(closed)" in repr(other)) == (end == "close")
    other.close()
    with pytest.raises(cc.MismatchError):
        handles[1].wait()


@each_fault
def test_an_error_that_was_taken_is_not_raised_again(comm, fault):
    with pytest.raises(cc.MismatchError):
        fault(comm).wait()
    comm.sync()


@each_fault
def test_leaving_the_block_by_an_exception_drops_them(comm, fault):
    with pytest.raises(KeyError), comm.split(0) as other:
        fault(other)
        cc.barrier(other)
        raise KeyError
    other.close()


def test_a_call_that_has_just_ended_does_not_fail_the_close(comm):
    other = comm.split(0)
    start = partial(cc.all_reduce, other, np.ones(2), async_op=True)
    with stalled_after(other, start), pytest.raises(KeyError), other:
        raise KeyError
    assert "(closed)" in repr(other)


def test_a_usage_error_is_raised_only_where_the_call_is_made(comm):
    with pytest.raises(cc.UsageError, match="op must be"):
        cc.all_reduce(comm, np.zeros(2), "total", async_op=True)
    comm.sync()
