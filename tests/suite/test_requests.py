"""Messages with `async_op=True`, any source or tag, `poll`, and waiting for several handles."""

import gc
import weakref

import numpy as np
import pytest
from support.values import assert_same, counting

import collectives as cc

LENGTHS = [3, 100_000]  # in the packet, and as a payload


def neighbours(comm):
    return (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("receives_first", [True, False])
def test_handles_may_be_waited_for_in_any_order(comm, lib, length, receives_first):
    right, left = neighbours(comm)
    tags = [1, 2, 1, 1, 2]

    def receive():
        return [cc.recv(comm, left, tag, async_op=True) for tag in tags]

    recvs = receive() if receives_first else None
    cc.barrier(comm)
    xs = [lib.tensor(counting(comm.rank, length + number)) for number in range(len(tags))]
    sends = [cc.send(comm, x, right, tag, async_op=True) for x, tag in zip(xs, tags, strict=True)]
    cc.barrier(comm)
    for number, handle in reversed(list(enumerate(recvs or receive()))):
        assert isinstance(handle, cc.Handle) and handle.wait() is handle.wait() and handle.done()
        assert_same(lib.numpy(handle.wait()), counting(left, length + number))
    assert cc.wait_all(sends) == [None] * len(tags)


@pytest.mark.parametrize("length", LENGTHS)
def test_out_is_filled_whatever_its_layout(comm, lib, length):
    right, left = neighbours(comm)
    outs = [lib.tensor(np.zeros((2, length))), lib.tensor(np.zeros((length, 2))).T]
    recvs = [cc.recv(comm, left, out=out, async_op=True) for out in outs]
    cc.send(comm, lib.tensor(counting(comm.rank, (2, length))), right)
    cc.send(comm, lib.tensor(counting(comm.rank, (length, 2))).T, right, async_op=True)
    assert all(got is out for got, out in zip(cc.wait_all(iter(recvs)), outs, strict=True))
    assert_same(lib.numpy(outs[0]), counting(left, (2, length)))
    assert_same(lib.numpy(outs[1]), counting(left, (length, 2)).T)


def test_a_message_goes_to_the_oldest_receive_that_matches(comm):
    right, left = neighbours(comm)
    patterns = [(left, 9), (None, None), (left, None), (None, 8)]
    recvs = [cc.recv(comm, *pattern, async_op=True, return_status=True) for pattern in patterns]
    for number, tag in enumerate([8, 9, 8, 8, 8]):
        cc.send(comm, np.array(number), right, tag)
    assert cc.recv(comm, left, 8) == 4  # a blocking receive takes its turn behind them
    got = [(int(x), status.source, status.tag) for x, status in cc.wait_all(recvs)]
    assert got == [(1, left, 9), (0, left, 8), (2, left, 8), (3, left, 8)]


@pytest.mark.parametrize("length", LENGTHS)
def test_any_source_and_tag(comm, lib, length):
    cc.send(comm, lib.tensor(counting(comm.rank, length)), 0, 10 + comm.rank)
    seen = []
    for _ in range(comm.size if comm.rank == 0 else 0):
        x, status = cc.recv(comm, None, None, return_status=True)
        assert_same(lib.numpy(x), counting(status.source, length))
        seen.append((status.source, status.tag))
    assert comm.rank or sorted(seen) == [(rank, 10 + rank) for rank in range(comm.size)]
    cc.barrier(comm)
    right, left = neighbours(comm)
    x, status = cc.send_recv(comm, counting(comm.rank, length), right, None, 3, return_status=True)
    assert (status.source, status.tag) == (left, 3)
    assert_same(x, counting(left, length))


@pytest.mark.parametrize("length", LENGTHS)
def test_poll(comm, lib, length):
    right, left = neighbours(comm)
    assert cc.poll(comm) is None
    cc.barrier(comm)
    handle = cc.send(comm, lib.tensor(counting(comm.rank, length)), right, 4, async_op=True)
    while cc.poll(comm) is None:
        pass
    assert cc.poll(comm) == cc.poll(comm, left) == cc.poll(comm, tag=4) == (left, 4)
    assert cc.poll(comm, tag=5) is None
    assert_same(lib.numpy(cc.recv(comm, left, 4)), counting(left, length))
    assert cc.poll(comm) is None and handle.wait() is None


@pytest.mark.parametrize("length", LENGTHS)
def test_asking_whether_it_is_done_is_enough(comm, lib, length):
    right, left = neighbours(comm)
    out = lib.tensor(np.zeros(length))
    handles = [cc.recv(comm, left, out=out, async_op=True)]
    assert not handles[0].done()
    cc.barrier(comm)
    handles.append(cc.send(comm, lib.tensor(counting(comm.rank, length)), right, async_op=True))
    while not all(handle.done() for handle in handles):
        pass
    assert_same(lib.numpy(out), counting(left, length))


def test_wait_any_takes_messages_and_collectives_of_several_communicators(comm):
    right, left = neighbours(comm)
    with comm.split(0) as other:
        never, late = cc.recv(comm, left, 1, async_op=True), cc.recv(other, left, async_op=True)
        assert cc.wait_any([never, late, cc.all_reduce(comm, 1, async_op=True)]) == 2
        cc.barrier(comm)
        cc.send(other, counting(comm.rank, 100_000), right, async_op=True)
        assert cc.wait_any([never, late]) == cc.wait_any((never, late)) == 1
        assert_same(late.wait(), counting(left, 100_000))
        assert cc.wait_any([cc.barrier(other, async_op=True)]) == 0
    cc.barrier(comm)


def test_many_may_be_open(comm):
    right, left = neighbours(comm)
    recvs = [cc.recv(comm, left, tag, async_op=True) for tag in range(300)]
    for tag in reversed(range(300)):
        cc.send(comm, np.full(1000, tag), right, tag, async_op=True)
    comm.sync()
    assert all(handle.done() for handle in recvs)
    assert [set(x.tolist()) for x in cc.wait_all(recvs)] == [{tag} for tag in range(300)]
    assert {call: row["calls"] for call, row in comm.stats()["operations"].items()} == {
        "send": 300,
        "recv": 300,
    }


def test_a_send_that_has_ended_lets_go_of_its_tensor(comm):
    right, left = neighbours(comm)
    x = counting(comm.rank, 100_000).copy()
    handle, alive = cc.send(comm, x, right, async_op=True), weakref.ref(x)
    del x
    cc.recv(comm, left)
    handle.wait()
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("length", LENGTHS)
def test_a_wrong_out_passes_the_message_on(comm, lib, length):
    right, left = neighbours(comm)
    wrong = [cc.recv(comm, left, out=lib.tensor(np.zeros(n)), async_op=True) for n in (1, 2)]
    right_one = cc.recv(comm, left, async_op=True)
    cc.send(comm, lib.tensor(counting(comm.rank, length)), right)
    with pytest.raises(cc.MismatchError, match=rf"recv: rank {left} sent float64\[{length}\].*float64\[1\]"):
        cc.wait_all([*wrong, right_one])
    assert_same(lib.numpy(right_one.wait()), counting(left, length))
    comm.sync()  # both errors have been taken


WAITS = {
    "recv": lambda comm, source: cc.recv(comm, source, timeout=0.01),
    "probe": lambda comm, source: cc.probe(comm, source, timeout=0.01),
    "handle": lambda comm, source: cc.recv(comm, source, timeout=0.01, async_op=True).wait(),
    "wait_any": lambda comm, source: (handles := [cc.recv(comm, source, timeout=0.01, async_op=True)])[
        cc.wait_any(handles)
    ].wait(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_timeout_before_the_message_leaves_the_communicator_usable(comm, wait):
    right, left = neighbours(comm)
    with pytest.raises(cc.CollectiveTimeoutError if comm.size > 1 else cc.UsageError) as caught:
        WAITS[wait](comm, left)
    assert comm.size == 1 or caught.value.missing_ranks == [left]
    assert cc.all_reduce(comm, 1) == comm.size
    assert_same(cc.send_recv(comm, counting(comm.rank, 3), right, left), counting(left, 3))


def test_close_finishes_sends_and_drops_waiting_receives(comm):
    right, left = neighbours(comm)
    other, x = comm.split(0), counting(comm.rank, 100_000).copy()
    standing = cc.recv(other, None, 1, async_op=True)
    if comm.rank == 0:
        cc.send(other, x, right, async_op=True)
        other.close()
        x[:] = -1
    elif left == 0:
        assert_same(cc.recv(other, 0), counting(0, 100_000))
    cc.barrier(comm)
    other.close()
    assert standing.done()
    with pytest.raises(cc.UsageError, match="the communicator is closed"):
        standing.wait()


def test_a_handle_ends_when_its_peer_leaves(comm):
    if comm.size == 1:
        pytest.skip("needs a peer")
    with comm.split(0) as other:
        if comm.rank == 0:
            handle = cc.recv(other, 1, async_op=True)
            while not handle.done():
                pass
            with pytest.raises(cc.PeerLostError, match="rank 1 has closed the communicator"):
                handle.wait()
    cc.barrier(comm)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda comm: cc.send(comm, np.ones(1), comm.size, async_op=True), "send: dest must be"),
        (lambda comm: cc.send(comm, np.ones(1), 0, None), "send: tag must be"),
        (lambda comm: cc.recv(comm, -1, async_op=True), "recv: source must be"),
        (lambda comm: cc.recv(comm, 0, out=[], async_op=True), "recv: out must be"),
        (lambda comm: cc.recv(comm, 0, timeout=-1, async_op=True), "recv: timeout must be"),
        (lambda comm: cc.poll(comm, tag=-1), "poll: tag must be"),
        (lambda comm: cc.wait_any([]), "wait_any: there are no handles"),
        (lambda comm: cc.wait_all([None]), r"wait_all: handles\[0\] must be"),
        (lambda comm: cc.wait_all(comm), "wait_all: handles must be a list"),
    ],
)
def test_bad_arguments_are_refused_at_once(comm, call, text):
    with pytest.raises(cc.UsageError, match=f"^{text}"):
        call(comm)
    assert cc.wait_all([]) == [] and cc.all_reduce(comm, 1) == comm.size
