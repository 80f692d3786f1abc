import itertools

import numpy as np
import pytest

import collectives as cc


def global_batches(comm, *arguments, **options):
    parts = cc.all_gather_object(comm, list(cc.batches(comm, *arguments, **options)))
    return [np.concatenate(step).tolist() for step in zip(*parts, strict=True)]


def test_validation_counts_each_item_once(comm):
    mine = cc.shard(comm, 5)
    assert isinstance(mine, range)
    assert cc.all_gather(comm, np.array(mine, int)).tolist() == [0, 1, 2, 3, 4]
    assert list(mine) == cc.reduce_scatter(comm, np.arange(5), "max").tolist()


@pytest.mark.parametrize(("n", "width"), [(0, 3), (1, 3), (13, 4), (12, 6), (5, 1), (5, 2**63 - 1)])
def test_batches_are_those_of_one_process(comm, n, width):
    alone = [rows.tolist() for rows in cc.batches(cc.NoOpCommunicator(), n, width, seed=7)]
    assert sorted(itertools.chain(*alone)) == list(range(n))
    assert global_batches(comm, n, width, seed=7) == alone
    assert global_batches(comm, n, width, seed=7, shares=range(1, comm.size + 1)) == alone
    assert global_batches(comm, n, width, seed=7, drop_last=True) == alone[: n // width]
    assert global_batches(comm, n, width) == [list(range(n))[at : at + width] for at in range(0, n, width)]


def test_shard_needs_a_communicator(comm):
    with pytest.raises(cc.UsageError, match="shard: the first argument must be a communicator"):
        cc.shard(5, comm)


def test_shares_size_each_part(comm):
    shares = np.arange(1, comm.size + 1)
    total = 3 * int(shares.sum())
    assert len(cc.shard(comm, total, shares=shares)) == 3 * (comm.rank + 1)
    assert [len(rows) for rows in cc.batches(comm, 2 * total, total, shares=shares)] == [
        3 * comm.rank + 3
    ] * 2


@pytest.mark.parametrize("name", ["n", "global_batch_size", "seed", "drop_last", "shares"])
def test_batches_checks_that_ranks_agree(comm, name):
    if comm.size == 1:
        pytest.skip("needs two ranks")
    usual = {"n": 9, "global_batch_size": 4, "seed": 0, "drop_last": False, "shares": None}
    odd = {"n": 8, "global_batch_size": 5, "seed": None, "drop_last": True, "shares": [2] * comm.size}
    with pytest.raises(cc.MismatchError, match=f"batches.*disagree on (the )?{name}"):
        cc.batches(comm, **usual | ({name: odd[name]} if comm.rank == 1 else {}))
    assert len(cc.batches(comm, **usual)) == 3


def test_lockstep_gives_every_rank_the_most_steps(comm):
    mine = [0, None, "c"][: max(3 - comm.rank, 0)]
    steps = []
    for item in cc.lockstep(comm, iter(mine), fill="fill"):
        steps.append(item)
        cc.barrier(comm)
    assert steps == mine + ["fill"] * (3 - len(mine))
    assert list(cc.lockstep(comm, [])) == []
    assert list(cc.lockstep(comm, "a" * (comm.rank == 0))) == (["a"] if comm.rank == 0 else [None])


def test_lockstep_refuses_on_all_ranks(comm):
    with pytest.raises(cc.MismatchError if comm.rank else cc.UsageError, match="loop over, not int"):
        list(cc.lockstep(comm, [1] if comm.rank else 3))


def test_ranks_of_one_host_divide_its_memory(comm):
    shares = cc.balance(comm, by="memory")
    assert cc.all_gather_object(comm, shares) == [shares] * comm.size
    assert sum(shares) == pytest.approx(1)
    neighbours = cc.all_gather_object(comm.host, shares[comm.rank])
    assert neighbours == pytest.approx([shares[comm.rank]] * comm.local_size, rel=0.2)


class Counter:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_broadcast_state_takes_any_object(comm, lib):
    root, table = comm.size - 1, np.arange(12.0).reshape(3, 4)
    tied = lib.tensor(table)
    state = {"step": 5, 3: (None, "a", tied.T), "tied": [tied, tied], "words": np.array(["x", "yz"])}
    counter = Counter(state if comm.rank == root else {})
    cc.broadcast_state(comm, counter, root=root)
    got = counter.state
    assert (got["step"], got[3][:2], got["words"].tolist()) == (5, (None, "a"), ["x", "yz"])
    assert lib.numpy(got[3][2]).tolist() == table.T.tolist()
    assert got["tied"][0] is got["tied"][1]
    assert lib.numpy(got["tied"][0]).tolist() == table.tolist()


def test_broadcast_state_takes_arrays_that_broadcast_refuses(comm):
    torch = pytest.importorskip("torch")
    dense = torch.arange(3.0)
    state = [dense.to_sparse(), np.array([(4, 5.5)], "i4,f8"), np.ma.array([6, 7], mask=[0, 1])]
    counter = Counter(None if comm.rank else [*state, dense, dense.numpy()])
    cc.broadcast_state(comm, counter)
    sparse, *rest = counter.state
    assert sparse.to_dense().tolist() == [0, 1, 2]
    assert [each.tolist() for each in rest] == [[(4, 5.5)], [6, None], [0, 1, 2], [0, 1, 2]]
    assert isinstance(rest[-1], np.ndarray)


def test_broadcast_state_reports_trouble_on_all_ranks(comm):
    with pytest.raises(cc.UsageError, match=r"object 0 \(list\) needs state_dict"):
        cc.broadcast_state(comm, [])
    with pytest.raises(cc.MismatchError if comm.rank else cc.UsageError, match="cannot be sent"):
        cc.broadcast_state(comm, Counter({"rule": lambda: None}))
    if comm.size > 1:
        counter = Counter({})
        if comm.rank == 1:
            counter.load_state_dict = lambda state: state["lost"]
        with pytest.raises(
            cc.UsageError if comm.rank == 1 else cc.MismatchError, match=r"could not load.*lost"
        ):
            cc.broadcast_state(comm, counter)
    cc.barrier(comm)
