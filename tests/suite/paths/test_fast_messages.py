"""Messages on the fast path, and where it hands over to Python."""

import time

import numpy as np
import pytest
from support.paths import assert_expected_path, first_call
from support.values import assert_same, counting

import collectives as cc
from collectives.comm._group.communicator import group_of

#: In float64 elements: round the longest packets of a network and of the queues, and the shortest pull.
LENGTHS = [0, 1, 384, 385, 2047, 2049, 8170, 8192, 32767, 32768, 262_130, 262_144, 300_001]


@pytest.fixture(autouse=True)
def needs_peers(comm, lib):
    if comm.size == 1:
        pytest.skip("a message to oneself has no fast path")
    cc.broadcast(comm, lib.tensor(np.zeros(1)))  # the core learns of torch from a general call


def neighbours(comm):
    return (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


@pytest.mark.parametrize("shape", [(), (3, 2), (40_000, 1)])
def test_send_recv(comm, lib, shape):
    (dest, source), x = neighbours(comm), lib.tensor(counting(comm.rank, shape))

    def calls():
        new, status = cc.send_recv(comm, x, dest, source, 5, return_status=True)
        into = cc.send_recv(comm, x, np.int64(dest), source, out=lib.tensor(np.zeros(shape)))
        assert (status.source, status.tag) == (source, 5)
        for got in (new, into):
            assert_same(lib.numpy(got), counting(source, shape))

    assert_expected_path(comm, calls, lib)


def test_all_send_a_column_and_then_receive_one(comm, lib):
    dest, source = neighbours(comm)
    want = counting(comm.rank, (5, 3))
    want[:, 0] = counting(source, (5, 3))[:, 2]

    def calls():
        x = lib.tensor(counting(comm.rank, (5, 3)))
        cc.send(comm, x[:, 2], dest)
        cc.recv(comm, source, None, out=x[:, 0])
        assert_same(lib.numpy(x), want)

    assert_expected_path(comm, calls, lib)


def test_every_length_in_every_order_of_calls(comm, lib):
    dest, source = neighbours(comm)
    for length in LENGTHS:
        x, received = lib.tensor(counting(comm.rank, length)), []
        cc.send(comm, x, dest)
        received += [cc.recv(comm, source), cc.send_recv(comm, x, dest, source)]
        sending = cc.send(comm, x, dest, async_op=True)
        received += [cc.recv(comm, None)]
        sending.wait()
        cc.barrier(comm)  # or a later message from any rank could be this round's
        received += [cc.send_recv(comm, x, dest, source, out=x)]
        for got in received:
            assert_same(lib.numpy(got), counting(source, length))


def test_messages_keep_their_order_whichever_path_each_takes(comm, lib):
    """Together they are several times as long as a queue. A big-endian array takes the general path."""
    dest, source = neighbours(comm)
    lengths = np.random.default_rng(0).choice(LENGTHS[:9], 150)
    for number, length in enumerate(lengths):
        x = counting(number, length)
        cc.send(comm, lib.tensor(x) if number % 3 else x.astype(">f8"), dest, number % 2)
    for tag in (1, 0):
        for number in range(tag, len(lengths), 2):
            handle = cc.recv(comm, source, tag, async_op=True) if number % 5 == 0 else None
            got = handle.wait() if handle else cc.recv(comm, source, tag)
            assert_same(lib.numpy(got) if number % 3 else got, counting(number, lengths[number]))


def test_background_receives_get_their_messages_in_any_order_without_python(comm, lib):
    dest, source = neighbours(comm)

    def calls():
        x = lib.tensor(np.zeros((5, 3)))
        handles = [
            cc.recv(comm, source, 1, out=x[:, 0], async_op=True),
            cc.recv(comm, None, 2, async_op=True, return_status=True),
            cc.recv(comm, source, None, async_op=True),
        ]
        for number, tag in enumerate((2, 2, 1)):
            cc.send(comm, lib.tensor(counting(number, 5)), dest, tag)
        column, (first, status), second = cc.wait_all(handles)
        assert status == (source, 2) and not lib.numpy(x)[:, 1:].any()
        for number, got in enumerate((first, second, column)):
            assert_same(lib.numpy(got), counting(number, 5))

    def python_receives():
        return first_call(lambda frame: frame.f_code.co_name in ("_start_recv", "as_request"))

    assert_expected_path(comm, calls, lib, python_receives)


def test_a_background_receive_is_counted_once_and_keeps_its_result(comm, lib):
    dest, source = neighbours(comm)
    before = comm.stats()["operations"].get("recv", {"bytes": 0})["bytes"]
    for _ in range(3):
        handle = cc.recv(comm, source, async_op=True)
        cc.send(comm, lib.tensor(counting(comm.rank, 3)), dest)
        got = handle.wait()
        assert handle.done() and cc.wait_any([handle]) == 0 and handle.wait() is got
    assert comm.stats()["operations"]["recv"]["bytes"] == before + 3 * 24


def test_sync_waits_for_a_background_receive_whose_handle_is_dropped(comm, lib):
    (dest, source), out = neighbours(comm), lib.tensor(np.zeros(3))
    cc.recv(comm, source, out=out, async_op=True)
    cc.send(comm, lib.tensor(counting(comm.rank, 3)), dest)
    comm.sync()
    assert_same(lib.numpy(out), counting(source, 3))


def test_a_background_receive_tells_autograd_only_of_what_it_has_written(comm, lib):
    if lib.name != "torch":
        pytest.skip("only torch counts versions")
    (dest, source), wrong, right = neighbours(comm), lib.tensor(np.zeros(2)), lib.tensor(np.zeros(3))
    cc.send(comm, lib.tensor(counting(comm.rank, 3)), dest)
    with pytest.raises(cc.MismatchError):
        cc.recv(comm, source, out=wrong, async_op=True).wait()
    cc.recv(comm, source, out=right, async_op=True).wait()
    cc.send(comm, right, dest)
    cc.recv(comm, source, out=right, async_op=True).wait()
    assert (wrong._version, right._version) == (0, 2)


def test_a_background_receive_keeps_the_deadline_of_its_call(comm):
    (dest, source), group = neighbours(comm), group_of(comm)
    time.sleep(0.05 * (comm.rank > 0))
    cc.send(comm, counting(comm.rank, 3), dest)
    handle, usual = cc.recv(comm, source, async_op=True), group.timeout
    group.timeout = 1e-3
    try:
        assert_same(handle.wait(), counting(source, 3))
    finally:
        group.timeout = usual


def test_a_posted_receive_comes_before_a_later_blocking_one(comm, lib):
    dest, source = neighbours(comm)
    first = cc.recv(comm, source, async_op=True)
    for number in range(2):
        cc.send(comm, lib.tensor(counting(number, 3)), dest)
    assert_same(lib.numpy(cc.recv(comm, source)), counting(1, 3))
    assert_same(lib.numpy(first.wait()), counting(0, 3))


@pytest.mark.parametrize("length", [3, 40_000])
@pytest.mark.parametrize("fits", [True, False])
def test_python_finishes_a_send_recv_whose_peer_is_late(comm, lib, length, fits):
    (dest, source), x = neighbours(comm), lib.tensor(counting(comm.rank, length))
    before = comm.stats()["operations"].get("send_recv", {"bytes": 0})["bytes"]
    time.sleep(0.02 * (comm.rank == 0))
    if fits:
        got = cc.send_recv(comm, x, dest, source)
        assert comm.stats()["operations"]["send_recv"]["bytes"] == before + 2 * 8 * length
    else:
        with pytest.raises(cc.MismatchError, match="still there"):
            cc.send_recv(comm, x, dest, source, out=lib.tensor(np.zeros(2)))
        x[:] = -1  # the send has ended all the same
        got = cc.recv(comm, source)
    assert_same(lib.numpy(got), counting(source, length))


def test_a_call_in_the_middle_of_an_update_is_refused_before_it_sends(comm, lib):
    (dest, source), x = neighbours(comm), lib.tensor(counting(comm.rank, 3))
    with group_of(comm).endpoint.progress.lock, pytest.raises(cc.UsageError, match="signal handler"):
        cc.send_recv(comm, lib.tensor(np.zeros(3)), dest, source)
    assert_same(lib.numpy(cc.send_recv(comm, x, dest, source)), counting(source, 3))
