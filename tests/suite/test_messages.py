import numpy as np
import pytest
from support.libraries import LIBRARIES
from support.values import assert_same, counting

import collectives as cc


def neighbours(comm):
    return (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 1), (1000,), (1 << 19,), (700_001,)])
def test_everyone_sends_and_then_receives(comm, lib, shape):
    right, left = neighbours(comm)
    x = lib.tensor(counting(comm.rank, shape))
    cc.send(comm, x, right)
    cc.all_reduce(comm, x)  # x is ours again, and the message waits through a collective
    assert_same(lib.numpy(cc.recv(comm, left)), counting(left, shape))


@pytest.mark.parametrize("length", [3, 100_000])
def test_tags_match_and_each_keeps_its_order(comm, lib, length):
    right, left = neighbours(comm)
    tags = [5, 6, 5, 32767, 6]
    for number, tag in enumerate(tags):
        cc.send(comm, lib.tensor(counting(comm.rank, length + number)), right, tag)
    for number in (3, 1, 4, 0, 2):
        assert_same(lib.numpy(cc.recv(comm, left, tags[number])), counting(left, length + number))


@pytest.mark.parametrize("length", [4, 100_000])
def test_a_wrong_out_leaves_the_message(comm, lib, length):
    right, left = neighbours(comm)
    cc.send(comm, lib.tensor(counting(comm.rank, length, "float32")), right)
    for shape, dtype in [(length + 1, "float32"), (length, "int32"), ((2, length // 2), "float32")]:
        out = lib.tensor(np.zeros(shape, dtype))
        with pytest.raises(cc.MismatchError, match=rf"rank {left} sent float32\[{length}\].*{dtype}"):
            cc.recv(comm, left, out=out)
        assert not lib.numpy(out).any()
    out = np.zeros(length, "float32")
    assert cc.recv(comm, left, out=out) is out
    assert_same(out, counting(left, length, "float32"))


def test_a_message_keeps_its_senders_library(comm, lib):
    right, left = neighbours(comm)
    libraries = [lib if rank % 2 else LIBRARIES["numpy"] for rank in range(comm.size)]
    got = cc.send_recv(comm, libraries[comm.rank].tensor(counting(comm.rank, 3)), right, left)
    assert_same(libraries[left].numpy(got), counting(left, 3))


@pytest.mark.parametrize("length", [5, 600_000])
def test_send_recv_in_place(comm, lib, length):
    x = lib.tensor(counting(comm.rank, length))
    for turn in range(1, 3):
        assert cc.send_recv(comm, x, *neighbours(comm), out=x) is x
        assert_same(lib.numpy(x), counting((comm.rank - turn) % comm.size, length))


def test_probe(comm, lib):
    cc.send(comm, lib.tensor(counting(comm.rank, 2)), 0, 10 + comm.rank)
    if comm.rank == 0:
        last = comm.size - 1
        assert cc.probe(comm, last) == cc.probe(comm, tag=10 + last) == (last, 10 + last)
        seen = []
        for _ in range(comm.size):
            source, tag = cc.probe(comm)
            assert_same(lib.numpy(cc.recv(comm, source, tag)), counting(source, 2))
            seen.append((source, tag))
        assert sorted(seen) == [(rank, 10 + rank) for rank in range(comm.size)]


def test_communicators_do_not_share_messages(comm):
    right, left = neighbours(comm)
    with comm.split(0) as other:
        cc.send(comm, counting(comm.rank, 200_000), right)
        cc.send(other, counting(comm.rank, 3), right)
        assert_same(cc.recv(other, left), counting(left, 3))
        assert_same(cc.recv(comm, left), counting(left, 200_000))


@pytest.mark.parametrize("length", [1, 100_000])
def test_objects(comm, length):
    def mine(rank):
        return {"rank": rank, "text": "é" * length * rank, "set": {None, (rank,)}}

    assert cc.all_gather_object(comm, mine(comm.rank)) == [mine(rank) for rank in range(comm.size)]
    root = comm.size - 1
    assert cc.broadcast_object(comm, mine(root) if comm.rank == root else print, root) == mine(root)
    assert cc.broadcast_object(comm, None if comm.rank == 0 else 1) is None
