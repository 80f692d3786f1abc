import gc

import numpy as np
import pytest
from support.values import assert_same, counting, reduced

import collectives as cc


def test_attributes(comm):
    assert isinstance(comm, cc.Communicator)
    assert cc.all_gather_object(comm, comm.rank) == list(range(comm.size))
    assert (comm.host.rank, comm.host.size) == (comm.local_rank, comm.local_size)
    host = comm.topology.places[comm.rank].host
    neighbours = [rank for rank, place in enumerate(comm.topology.places) if place.host == host]
    assert cc.all_gather_object(comm.host, comm.rank) == neighbours


def test_split_groups_by_color_and_orders_by_key(comm, lib):
    for color in (lambda rank: rank % 2 == 0, lambda rank: -(rank // 2), lambda rank: 10**20):
        members = [rank for rank in reversed(range(comm.size)) if color(rank) == color(comm.rank)]
        with comm.split(color(comm.rank), key=-comm.rank) as part:
            assert (part.rank, part.size, part.backend) == (
                members.index(comm.rank),
                len(members),
                comm.backend,
            )
            gathered = cc.all_gather(part, lib.tensor(counting(comm.rank, 9000)))
            assert_same(lib.numpy(gathered), np.concatenate([counting(rank, 9000) for rank in members]))


def test_none_opts_out_and_a_child_outlives_its_parent(comm):
    parent = comm.split(0)
    child = parent.split(None if comm.rank == 1 else 0)
    parent.close()
    if comm.rank == 1:
        assert child is None
    else:
        assert cc.all_gather_object(child, comm.rank) == [rank for rank in range(comm.size) if rank != 1]
        child.close()


@pytest.mark.parametrize("length", [0, 5, 300_007])
def test_shared_zeros(comm, length):
    with comm.split(0) as other:
        x, y = (cc.shared_zeros(other, (length, 2), np.float32) for _ in range(2))
        assert_same(x, np.zeros((length, 2), np.float32))
        inputs = [counting(rank, (length, 2), "float32") % 4099 for rank in range(comm.size)]
        mean, odd = reduced(inputs, "mean"), comm.rank % 2
        # The whole of it, a slice, places that differ by rank, and one rank with ordinary memory.
        for target, rows in [
            (x, slice(None)),
            (x[3:], slice(3, None)),
            (y if odd else x, slice(None)),
            (x[odd : length - 1 + odd], slice(length - 1)),
            (np.empty_like(x) if odd else x, slice(None)),
        ]:
            target[...] = inputs[comm.rank][rows]
            assert_same(cc.all_reduce(other, target, "mean"), mean[rows])
        x[...] = inputs[comm.rank]
        assert_same(cc.all_reduce(other, x, "mean", async_op=True).wait(), mean)
    del other, y, target
    gc.collect(0)
    assert_same(x, mean)


def test_shared_zeros_of_a_torch_dtype(comm):
    torch = pytest.importorskip("torch")
    x = cc.shared_zeros(comm, 50_000, torch.bfloat16)
    x += torch.arange(50_000) % 31
    assert torch.equal(cc.all_reduce(comm, x), (torch.arange(50_000) % 31 * comm.size).bfloat16())


class Relay:
    """A user's own communicator: only the protocol's members."""

    def __init__(self, inner):
        self.rank, self.size, self.used = inner.rank, inner.size, set()
        for name in vars(cc.Communicator):
            if not name.startswith("_") and not hasattr(self, name):
                setattr(self, name, self._relay(name, getattr(inner, name)))

    def _relay(self, name, method):
        return lambda *args: (self.used.add(name), method(*args))[1]


def test_a_users_own_communicator_gets_the_operations_and_checks(comm):
    own, rank, size = Relay(comm), comm.rank, comm.size
    inputs = [counting(peer, (6, 2)) for peer in range(size)]
    total = reduced(inputs, "sum")
    assert_same(cc.all_reduce(own, inputs[rank].T.copy().T), total)
    assert_same(cc.all_gather(own, cc.reduce_scatter(own, inputs[rank])), total)
    assert_same(cc.broadcast(own, inputs[rank].copy(), async_op=True).wait(), inputs[0])
    assert_same(cc.scatter(own, inputs[rank]), np.array_split(inputs[0], size)[rank])
    assert_same(cc.send_recv(own, inputs[rank], (rank + 1) % size, (rank - 1) % size), inputs[rank - 1])
    assert cc.all_reduce(own, {"n": 1}) == {"n": size}
    cc.barrier(own, timeout=60)
    assert own.used == {
        "all_reduce",
        "all_gather",
        "reduce_scatter",
        "broadcast",
        "exchange",
        "send",
        "recv",
        "barrier",
    }
    if size > 1:
        with pytest.raises(cc.MismatchError, match="the shape"):
            cc.all_reduce(own, np.zeros(rank + 1))
