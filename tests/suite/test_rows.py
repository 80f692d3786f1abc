"""The operations that cut and join along axis 0."""

import numpy as np
import pytest
from support.values import ALGORITHMS, assert_same, counting, reduced

import collectives as cc


def test_reduce_scatter_cuts_as_array_split(comm, lib):
    part = cc.reduce_scatter(comm, lib.tensor(np.arange(1, 6)))
    assert_same(lib.numpy(part), np.array_split(np.arange(1, 6) * comm.size, comm.size)[comm.rank])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("scale", [1, 9001])
def test_uneven_counts(comm, lib, algorithm, scale):
    counts = [n * scale for n in (2, 0, 1, 5)[: comm.size]]
    inputs = [counting(rank, (sum(counts), 2)) for rank in range(comm.size)]
    want = reduced(inputs, "sum")
    part = cc.reduce_scatter(comm, lib.tensor(inputs[comm.rank]), counts=counts, algorithm=algorithm)
    assert_same(lib.numpy(part), np.split(want, np.cumsum(counts))[comm.rank])
    whole, told = cc.all_gather(comm, part, return_counts=True, algorithm=algorithm)
    assert_same(lib.numpy(whole), want)
    assert told == counts
    out = lib.tensor(np.zeros_like(want))
    assert cc.all_gather(comm, part, out=out, algorithm=algorithm) is out
    assert_same(lib.numpy(out), want)


def test_all_gather_takes_0d_as_one_row(comm, lib):
    x = lib.tensor(np.full(() if comm.rank % 2 else (1,), comm.rank + 5))
    assert_same(lib.numpy(cc.all_gather(comm, x)), np.arange(comm.size) + 5)


@pytest.mark.parametrize("scale", [1, 5000])
def test_all_to_all_with_counts(comm, lib, scale):
    def counts(rank):
        return [(rank + 2 * peer) % 3 * scale for peer in range(comm.size)]

    def rows(rank):
        return counting(rank, (sum(counts(rank)), 3))

    got, received = cc.all_to_all(
        comm, lib.tensor(rows(comm.rank)), counts=counts(comm.rank), return_counts=True
    )
    pieces = [np.split(rows(peer), np.cumsum(counts(peer)))[comm.rank] for peer in range(comm.size)]
    assert_same(lib.numpy(got), np.concatenate(pieces))
    assert received == [len(piece) for piece in pieces]


@pytest.mark.parametrize("nbytes", [1 << 17, 1 << 18, 1 << 19])
def test_cuts_on_either_side_of_a_change_of_method(comm, nbytes):
    """Rank 0's parts are one element short of that size, and the other ranks' are not."""
    inputs = [counting(rank, comm.size * (nbytes // 8 - (rank == 0))) for rank in range(comm.size)]
    mine = [np.split(x, comm.size)[comm.rank] for x in inputs]
    assert_same(cc.all_to_all(comm, inputs[comm.rank]), np.concatenate(mine))
    for root in range(comm.size):
        assert_same(cc.scatter(comm, inputs[root] if comm.rank == root else None, root), mine[root])


def test_long_parts_are_right_whichever_way_they_go(comm):
    """Shared memory begins by timing two pulls and two streamed runs. The fifth call goes the quicker way."""
    for call in range(5):
        inputs = [counting(rank, comm.size * 140_001) + call / 8 for rank in range(comm.size)]
        x, mine = inputs[comm.rank], [np.split(each, comm.size)[comm.rank] for each in inputs]
        dest, source = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        assert_same(cc.all_gather(comm, x), np.concatenate(inputs))
        assert_same(cc.all_to_all(comm, x), np.concatenate(mine))
        for root in range(comm.size):
            assert_same(cc.scatter(comm, x if comm.rank == root else None, root), mine[root])
        assert_same(cc.send_recv(comm, x, dest, source), inputs[source])


@pytest.mark.parametrize("rows", [2, 20001])
def test_rooted_operations(comm, lib, rows):
    for root in range(comm.size):
        inputs = [counting(rank, (rows, 2)) for rank in range(comm.size)]
        x = lib.tensor(inputs[comm.rank])
        mean, joined = cc.reduce(comm, x, "mean", root), cc.gather(comm, x[comm.rank :], root)
        if comm.rank == root:
            assert_same(lib.numpy(mean), reduced(inputs, "mean"))
            assert_same(lib.numpy(joined), np.concatenate([x[rank:] for rank, x in enumerate(inputs)]))
        else:
            assert mean is None and joined is None
        part = cc.scatter(comm, x if comm.rank == root else None, root)
        assert_same(lib.numpy(part), np.array_split(inputs[root], comm.size)[comm.rank])
        assert_same(lib.numpy(x), inputs[comm.rank])


def test_new_results_never_alias_the_input(comm, lib):
    x = lib.tensor(counting(comm.rank, 4))
    calls = [cc.reduce_scatter, cc.all_gather, cc.all_to_all, cc.reduce, cc.gather, cc.scatter]
    results = [call(comm, x) for call in calls] + [cc.send_recv(comm, x, comm.rank, comm.rank)]
    before = [lib.numpy(result).copy() for result in results if result is not None]
    cc.all_reduce(comm, lib.tensor(np.zeros(4)), out=x)
    for result, was in zip([result for result in results if result is not None], before, strict=True):
        assert_same(lib.numpy(result), was)
