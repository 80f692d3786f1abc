from contextlib import nullcontext
from itertools import product

import numpy as np
import pytest
from support.values import assert_same, counting

import collectives as cc

SLOW_THREADS = 2, 3


def test_coordinates_shifts_and_lines(comm):
    grid = cc.Grid(comm, (-1, -1), periodic=(False, True))
    assert grid.shape == {4: (2, 2)}.get(comm.size, (comm.size, 1))
    ranks = np.arange(comm.size).reshape(grid.shape)
    assert ranks[grid.coords] == comm.rank
    row, column = grid.coords
    line = dict(enumerate(ranks[:, column]))
    for by in (1, -1, 2, 0):
        assert grid.shift(0, by) == (line.get(row - by, cc.NO_RANK), line.get(row + by, cc.NO_RANK))
        assert grid.shift(-1, by) == (np.roll(ranks, by, 1)[row, column], np.roll(ranks, -by, 1)[row, column])
    assert_same(cc.all_gather(grid.along(0), comm.rank), ranks[:, column])
    if row == 0:  # the other rows need not take part
        assert_same(cc.all_gather(grid.along(1), comm.rank), ranks[row])
    with pytest.raises(cc.UsageError, match=r"Grid\.shift: axis must be"):
        grid.shift(2)


def test_ranks_must_agree_on_the_grid(comm):
    if comm.size == 1:
        pytest.skip("one rank cannot disagree")
    with pytest.raises(cc.MismatchError, match="the grid's shape"):
        cc.Grid(comm, (-1, 1) if comm.rank else (1, -1))
    with pytest.raises(cc.MismatchError, match="the periodic axes"):
        cc.Grid(comm, -1, periodic=comm.rank == 1)


def block_and_result(grid, inner, width, rest=(2,)):
    """This rank's block of one large array, with its own values in the halos; and the result to expect."""
    axes = len(grid.shape)
    whole = counting(0, (*np.multiply(grid.shape, inner), *rest))
    for axis, wraps in enumerate(grid.periodic):
        widths = [(width * (other == axis),) * 2 for other in range(whole.ndim)]
        whole = np.pad(whole, widths, "wrap" if wraps else "constant")
    block = whole[
        tuple(slice(at * n, (at + 1) * n + 2 * width) for at, n in zip(grid.coords, inner, strict=True))
    ]
    x = -counting(grid.comm.rank, block.shape)
    interior = tuple(slice(width, width + n) for n in inner[:axes])
    x[interior] = block[interior]
    return x, np.where(block == 0, x, block)


GRIDS = [
    ((-1,), True),
    ((-1, -1), False),
    ((-1, -1), True),
    ((1, -1), (True, False)),
    ((-1, 1, -1), (False, True, True)),
]


@pytest.mark.parametrize(("shape", "periodic"), GRIDS)
def test_halos(comm, lib, shape, periodic):
    grid = cc.Grid(comm, shape, periodic)
    for width, async_op in product((0, 1, 2), (False, True)):
        start, want = block_and_result(grid, (2, 3, 4)[: len(shape)], width)
        x = lib.tensor(start)
        result = cc.exchange_halos(grid, x, width, async_op=async_op)
        assert (result.wait() if async_op else result) is x
        assert_same(lib.numpy(x), want)


def test_long_halos_of_several_fields_beside_the_users_messages(comm):
    grid = cc.Grid(comm, (-1, -1), periodic=True)
    anything = cc.recv(comm, None, None, async_op=True)
    x, want = block_and_result(grid, (2, 3), 1, (50_000,))
    fields = [x * scale for scale in (1, 2, 3, 4)]
    handles = [cc.exchange_halos(grid, each, async_op=True) for each in (fields[0], {"u": fields[1:3]})]
    cc.exchange_halos(grid, [fields[3]])
    while handles:
        handles.pop(-1 - cc.wait_any(handles[::-1])).wait()
    assert_same(np.array(fields), [want * scale for scale in (1, 2, 3, 4)])
    cc.send(comm, 7, comm.rank)
    assert anything.wait() == 7


@pytest.mark.parametrize("async_op", [False, True])
def test_neighbours_hear_of_a_mistake(comm, async_op):
    if comm.size == 1:
        pytest.skip("one rank has no neighbours")
    grid = cc.Grid(comm, -1)

    def exchange(x, width=1):
        result = cc.exchange_halos(grid, x, width, async_op=async_op)
        return result.wait() if async_op else result

    mistakes = [
        (cc.MismatchError, r"rank \d sent float64\[\d, 2\] for a halo", (np.ones((8, 2)), 2)),
        (cc.MismatchError, "float32", (np.ones((8, 2), "f4"),)),
        (cc.MismatchError, r"x\['u'\]: float64", ({"u": np.ones((8, 2)), "v": np.ones((8, 2))},)),
        (cc.UsageError, "x has 2 cells along axis 0", (np.ones((2, 2)),)),
        (cc.UsageError, "width must be", (np.ones((8, 2)), 1.0)),
        (cc.UsageError, "x cannot be written", (np.broadcast_to(1.0, (8, 2)),)),
    ]
    for error, words, arguments in mistakes:
        if comm.rank > 1:
            exchange(np.ones((8, 2)))
            continue
        with pytest.raises(cc.MismatchError if comm.rank else error, match=words):
            exchange(*((np.ones((8, 2)),) if comm.rank else arguments))
    x, want = block_and_result(grid, (3,), 1)
    assert_same(exchange(x), want)


def test_fields_of_different_shapes_and_one_that_does_not_fit(comm, lib):
    grid = cc.Grid(comm, -1)
    (u, want_u), (v, want_v) = block_and_result(grid, (3,), 1), block_and_result(grid, (5,), 1, ())
    odd = [lib.tensor(u.astype("f4" if comm.rank == 0 else "f8")), lib.tensor(v)]
    with pytest.raises(cc.MismatchError) if comm.rank < 2 <= comm.size else nullcontext():
        cc.exchange_halos(grid, odd)
    fields = cc.exchange_halos(grid, [lib.tensor(u), lib.tensor(v), None])
    assert_same(lib.numpy(fields[0]), want_u)
    assert_same(lib.numpy(fields[1]), want_v)


def test_an_interrupted_exchange_cannot_be_repeated(comm):
    class Interrupting(np.ndarray):
        def __getitem__(self, index):
            raise KeyboardInterrupt

    grid = cc.Grid(comm, -1, periodic=True)
    with pytest.raises(KeyboardInterrupt):
        cc.exchange_halos(grid, np.ones(3).view(Interrupting))
    if comm.size > 1:
        with pytest.raises(cc.DistributedError, match="KeyboardInterrupt"):
            cc.exchange_halos(grid, np.ones(3))
