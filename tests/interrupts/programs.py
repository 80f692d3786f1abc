"""Short programs for two ranks. Rank 0 is broken into during the calls that it makes through `do`.

Each one asserts its results. Since `do` repeats a call that had no effect, those are the usual results.
"""

import time

import numpy as np
from support.values import assert_same, counting, reduced

import collectives as cc

SHORT, LONG = 3, 1 << 15  # elements: a message that fits its packet, and one of 256 KiB


def be_late():
    time.sleep(1e-3)


def total(length, offset=0):
    return reduced([counting(rank + offset, length) for rank in range(2)], "sum")


def send(comm, do, length):
    if comm.rank == 0:
        x = counting(0, length).copy()
        try:
            do(cc.send, comm, x, 1)
        finally:
            x[:] = -1
    else:
        be_late()
        assert_same(cc.recv(comm, 0), counting(0, length))


def recv(comm, do, length):
    """The first message is waited for, and the second has come before its receive."""
    if comm.rank == 0:
        assert_same(do(cc.recv, comm, 1), counting(1, length))
        cc.barrier(comm)
        assert_same(do(cc.recv, comm, None, out=np.zeros(length)), counting(2, length))
    else:
        be_late()
        cc.send(comm, counting(1, length), 0)
        cc.send(comm, counting(2, length), 0)
        cc.barrier(comm)


def send_recv(comm, do, length):
    peer = 1 - comm.rank
    assert_same(do(cc.send_recv, comm, counting(comm.rank, length), peer, peer), counting(peer, length))


def objects(comm, do, length):
    """A long one is a pickle and an array that follows it."""
    peer = 1 - comm.rank
    sent = do(cc.send_object, comm, [counting(comm.rank, 3 * length)], peer, async_op=True)
    assert_same(do(cc.recv_object, comm, peer)[0], counting(peer, 3 * length))
    do(sent.wait)


def collective(comm, do, length):
    if comm.rank == 1:
        be_late()
    assert_same(do(cc.all_reduce, comm, counting(comm.rank, length).copy()), total(length))


def collective_with_messages_arriving(comm, do, length):
    if comm.rank == 0:
        do(cc.barrier, comm)
        assert_same(cc.recv(comm, 1), counting(1, length))
    else:
        cc.send(comm, counting(1, length), 0)
        be_late()
        cc.barrier(comm)


def background_collective(comm, do, length):
    """The blocking call waits behind the first background one."""
    if comm.rank == 1:
        be_late()
    first = do(cc.all_reduce, comm, counting(comm.rank, length).copy(), async_op=True)
    assert_same(do(cc.all_reduce, comm, counting(comm.rank + 2, length).copy()), total(length, 2))
    second = cc.all_reduce(comm, counting(comm.rank + 4, length).copy(), async_op=True)
    assert_same(do(second.wait), total(length, 4))
    do(comm.sync)
    assert_same(first.wait(), total(length))


def background_messages(comm, do, length):
    peer = 1 - comm.rank
    if comm.rank == 1:
        be_late()
    handles = [
        do(cc.recv, comm, peer, async_op=True),
        do(cc.send, comm, counting(comm.rank, length), peer, async_op=True),
    ]
    do(handles[0].done)
    do(cc.wait_any, handles)
    assert_same(do(cc.wait_all, handles)[0], counting(peer, length))


def deferred_receives(comm, do, length):
    """For real ranks. The fast path serves the first two, and leaves the late one to Python."""
    if comm.rank == 0:
        handles = [do(cc.recv, comm, 1, tag, async_op=True, return_status=True) for tag in range(3)]
        cc.barrier(comm)
        for tag in (1, 0, 2):
            got, status = do(handles[tag].wait)
            assert_same(got, counting(tag, length))
            assert status == (1, tag)
    else:
        cc.barrier(comm)
        for tag in range(3):
            time.sleep(3e-3 * (tag == 2))
            cc.send(comm, counting(tag, length), 0, tag)


PROGRAMS = [
    send,
    recv,
    send_recv,
    objects,
    collective,
    collective_with_messages_arriving,
    background_collective,
    background_messages,
]


def assert_in_step(comm):
    """No message is left over, and the next collectives are each other's."""
    peer = 1 - comm.rank
    assert_same(cc.send_recv(comm, counting(7 + comm.rank, 2), peer, peer), counting(7 + peer, 2))
    for length in (SHORT, LONG):
        assert_same(cc.all_reduce(comm, counting(comm.rank + 9, length).copy()), total(length, 9))
