"""The public operations, on a back end that knows only the manual."""

import functools
import inspect

import numpy as np
import pytest
from support.own_backend import run

import collectives as cc


def on_ranks(test):
    """Run a test whose first argument is `comm` on 1 and on 3 ranks."""

    @functools.wraps(test)
    def on_threads(size, **fixtures):
        run(size, lambda comm: test(comm, **fixtures))

    comm, *others = inspect.signature(test).parameters.values()
    on_threads.__signature__ = inspect.Signature([comm.replace(name="size"), *others])
    return pytest.mark.parametrize("size", [1, 3])(on_threads)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["numpy", "torch"])
def make(request):
    """Copies a NumPy array into a tensor of the library under test."""
    return np.array if request.param == "numpy" else pytest.importorskip("torch").tensor


def values(rank, rows=4):
    """No two positions hold the same value, on one rank or on two."""
    return np.arange(1.0, rows * 3 + 1).reshape(rows, 3) + 100 * rank


def everyones(comm, rows=4):
    return np.stack([values(rank, rows) for rank in range(comm.size)])


def neighbours(comm):
    return (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


@on_ranks
@pytest.mark.parametrize("op", ["sum", "prod", "min", "max", "mean"])
def test_all_reduce(comm, make, op):
    expected = make(getattr(np, op)(everyones(comm), axis=0))
    x, out = make(values(comm.rank)), make(np.zeros((4, 3)))
    assert cc.all_reduce(comm, x, op, out=out) is out
    assert_same(out, expected)
    assert_same(x, make(values(comm.rank)))
    assert cc.all_reduce(comm, x, op, algorithm="ring") is x
    assert_same(x, expected)


@on_ranks
def test_a_dtype_that_numpy_lacks(comm, torch):
    inputs = torch.tensor(everyones(comm)).bfloat16()
    x = inputs[comm.rank].clone()
    assert torch.equal(cc.all_gather(comm, x), inputs.flatten(0, 1))
    assert torch.equal(cc.send_recv(comm, x, *neighbours(comm)), inputs[neighbours(comm)[1]])
    assert torch.equal(cc.all_reduce(comm, x), inputs.float().sum(0).bfloat16())


@on_ranks
def test_broadcast(comm, make):
    root = comm.size - 1
    x = make(values(comm.rank))
    if comm.rank == root and make is np.array:
        x.flags.writeable = False
    assert cc.broadcast(comm, x, root) is x
    assert_same(x, make(values(root)))


@on_ranks
def test_reduce_scatter(comm, make):
    x = make(values(comm.rank))
    part = np.array_split(everyones(comm).sum(0), comm.size)[comm.rank]
    assert_same(cc.reduce_scatter(comm, x), make(part))

    counts = [4] if comm.size == 1 else [1, 0, 3]
    part = np.split(everyones(comm).mean(0), np.cumsum(counts))[comm.rank]
    out = make(np.zeros_like(part))
    assert cc.reduce_scatter(comm, x, "mean", out=out, counts=counts) is out
    assert_same(out, make(part))
    assert_same(x, make(values(comm.rank)))


@on_ranks
def test_all_gather_of_uneven_lengths(comm, make):
    rows = [2, 0, 5][: comm.size]
    parts = [values(rank, rows[rank]) for rank in range(comm.size)]
    whole, counts = cc.all_gather(comm, make(parts[comm.rank]), return_counts=True)
    assert_same(whole, make(np.concatenate(parts)))
    assert list(counts) == rows


@on_ranks
def test_all_gather_from_a_slice_of_out(comm, make):
    out = make(np.zeros((4 * comm.size, 3)))
    mine = out[4 * comm.rank : 4 * comm.rank + 4]
    mine[:] = make(values(comm.rank))
    assert cc.all_gather(comm, mine, out=out) is out
    assert_same(out, make(np.concatenate(everyones(comm))))


@on_ranks
def test_all_to_all(comm, make):
    table = [[4]] if comm.size == 1 else [[1, 0, 3], [2, 2, 0], [0, 1, 3]]
    parts = [np.split(values(rank), np.cumsum(table[rank]))[comm.rank] for rank in range(comm.size)]
    rows, counts = cc.all_to_all(comm, make(values(comm.rank)), counts=table[comm.rank], return_counts=True)
    assert_same(rows, make(np.concatenate(parts)))
    assert list(counts) == [row[comm.rank] for row in table]


@on_ranks
def test_all_to_all_in_which_a_rank_moves_nothing(comm, make):
    table = [[0]] if comm.size == 1 else [[0, 0, 0], [0, 0, 4], [0, 4, 0]]
    rows = sum(table[comm.rank])
    received = cc.all_to_all(comm, make(values(comm.rank, rows)), counts=table[comm.rank])
    assert_same(received, make(values(3 - comm.rank, rows)))


@on_ranks
def test_reduce_gather_and_scatter(comm, make):
    root = comm.size - 1
    mean = cc.reduce(comm, make(values(comm.rank)), "mean", root)
    whole = cc.gather(comm, make(values(comm.rank, comm.rank)), root)
    if comm.rank == root:
        assert_same(mean, make(everyones(comm).mean(0)))
        assert_same(whole, make(np.concatenate([values(rank, rank) for rank in range(comm.size)])))
    else:
        assert mean is None and whole is None
    part = cc.scatter(comm, make(values(root, 2)) if comm.rank == root else None, root)
    assert_same(part, make(np.array_split(values(root, 2), comm.size)[comm.rank]))


@pytest.mark.parametrize("size", [1, 3])
def test_barrier(size):
    arrived = []

    def main(comm):
        arrived.append(comm.rank)
        cc.barrier(comm)
        return sorted(arrived)

    assert run(size, main) == [list(range(size))] * size


@on_ranks
def test_shared_zeros(comm, make):
    x = cc.shared_zeros(comm, (4, 3), make(values(0)).dtype)
    x += make(values(comm.rank))
    assert_same(cc.all_reduce(comm, x), make(everyones(comm).sum(0)))


@on_ranks
def test_containers(comm, make):
    def state(rank):
        return {"w": make(values(rank)), "rest": [make(values(rank, 2).astype(np.int32)), (rank + 1, 0.5)]}

    total = cc.all_reduce(comm, state(comm.rank))
    assert_same(total["w"], make(everyones(comm).sum(0)))
    assert_same(total["rest"][0], make(everyones(comm, 2).sum(0).astype(np.int32)))
    assert total["rest"][1] == (sum(range(comm.size + 1)), 0.5 * comm.size)

    copy, expected = cc.broadcast(comm, state(comm.rank), comm.size - 1), state(comm.size - 1)
    assert_same(copy["w"], expected["w"])
    assert_same(copy["rest"][0], expected["rest"][0])
    assert copy["rest"][1] == expected["rest"][1]


@on_ranks
def test_numbers(comm):
    assert cc.all_reduce(comm, 2**70 + comm.rank) == sum(2**70 + rank for rank in range(comm.size))
    assert cc.all_reduce(comm, comm.rank, "mean") == (comm.size - 1) / 2
    assert cc.all_reduce(comm, True) == comm.size
    assert cc.broadcast(comm, comm.rank + 0.5, comm.size - 1) == comm.size - 0.5


@on_ranks
def test_objects(comm):
    objects = [{"name": "x" * 5000 * rank, "rank": rank} for rank in range(comm.size)]
    assert cc.all_gather_object(comm, objects[comm.rank]) == objects
    assert cc.broadcast_object(comm, objects[comm.rank], comm.size - 1) == objects[-1]


@on_ranks
def test_strided_views(comm, make):
    x, expected = make(values(comm.rank)), values(comm.rank)
    assert_same(cc.all_gather(comm, x.T), make(np.concatenate([part.T for part in everyones(comm)])))

    cc.all_reduce(comm, x[:, 0])
    expected[:, 0] = everyones(comm).sum(0)[:, 0]
    cc.broadcast(comm, x[::2, 1:], comm.size - 1)
    expected[::2, 1:] = values(comm.size - 1)[::2, 1:]
    after, before = neighbours(comm)
    cc.send_recv(comm, x[1::2, 1], after, before, out=x[1::2, 2])
    expected[1::2, 2] = values(before)[1::2, 1]
    assert_same(x, make(expected))


@on_ranks
def test_collectives_in_the_background(comm, make):
    handles = [
        cc.all_reduce(comm, make(values(comm.rank)), async_op=True),
        cc.all_gather(comm, make(values(comm.rank)), async_op=True),
        cc.broadcast_object(comm, comm.rank, comm.size - 1, async_op=True),
    ]
    after, before = neighbours(comm)
    assert_same(cc.send_recv(comm, make(values(comm.rank)), after, before), make(values(before)))

    # A blocking collective waits for those that are queued.
    assert cc.all_reduce(comm, 1) == comm.size
    assert all(handle.done() for handle in handles)
    assert cc.wait_any(handles) in range(3)
    total, whole, last = cc.wait_all(handles)
    assert_same(total, make(everyones(comm).sum(0)))
    assert_same(whole, make(np.concatenate(everyones(comm))))
    assert last == comm.size - 1


@on_ranks
def test_messages_match_by_tag_and_keep_their_order(comm, make):
    after, before = neighbours(comm)
    for rows, tag in [(1, 5), (0, 5), (3, 7)]:
        cc.send(comm, make(values(comm.rank, rows)), after, tag)
    assert cc.probe(comm, before, 7) == (before, 7)
    assert cc.probe(comm) == (before, 5)
    for rows, tag in [(3, 7), (1, 5), (0, 5)]:
        assert_same(cc.recv(comm, before, tag), make(values(before, rows)))


@on_ranks
def test_send_recv_in_place(comm, make):
    after, before = neighbours(comm)
    x = make(values(comm.rank))
    result, status = cc.send_recv(comm, x, after, before, 3, out=x, return_status=True)
    assert result is x and (status.source, status.tag) == (before, 3)
    assert_same(x, make(values(before)))


@on_ranks
def test_any_source_and_tag(comm, make):
    for dest in range(comm.size):
        cc.send(comm, make(values(comm.rank)), dest, 10 + comm.rank)
    sources = []
    for _ in range(comm.size):
        x, status = cc.recv(comm, None, None, return_status=True)
        assert_same(x, make(values(status.source)))
        assert status.tag == 10 + status.source
        sources.append(status.source)
    assert sorted(sources) == list(range(comm.size))


@on_ranks
def test_a_wrong_out_leaves_the_message(comm, make):
    after, before = neighbours(comm)
    cc.send(comm, make(values(comm.rank)), after)
    for wrong in [np.zeros((3, 4)), np.zeros((4, 3), np.int64)]:
        out = make(wrong)
        with pytest.raises(cc.MismatchError):
            cc.recv(comm, before, out=out)
        assert_same(out, make(wrong))
    out = make(np.zeros((4, 3)))
    assert cc.recv(comm, before, out=out) is out
    assert_same(out, make(values(before)))


@on_ranks
def test_a_timeout_of_the_back_end_reaches_the_caller(comm):
    after, before = neighbours(comm)
    with pytest.raises(cc.CollectiveTimeoutError, match="no message from"):
        cc.recv(comm, before, 1, timeout=0.01)
    assert_same(cc.send_recv(comm, values(comm.rank), after, before), values(before))


@on_ranks
def test_split(comm, make):
    half = comm.split(comm.rank % 2, -comm.rank)
    members = [rank for rank in reversed(range(comm.size)) if rank % 2 == comm.rank % 2]
    assert (half.rank, half.size) == (members.index(comm.rank), len(members))
    whole = cc.all_gather(half, make(values(comm.rank)))
    assert_same(whole, make(np.concatenate([values(rank) for rank in members])))
    half.close()

    rest = comm.split(None if comm.rank == 0 else 0)
    if comm.rank == 0:
        assert rest is None
    else:
        assert cc.all_gather_object(rest, comm.rank) == [1, 2]


DISAGREEMENTS = {
    "shape": lambda comm, x: cc.all_reduce(comm, x[: 1 + comm.rank]),
    "op": lambda comm, x: cc.all_reduce(comm, x, "max" if comm.rank else "sum"),
    "root": lambda comm, x: cc.broadcast(comm, x, comm.rank),
    "call": lambda comm, x: cc.all_reduce(comm, x) if comm.rank else cc.barrier(comm),
    "keys": lambda comm, x: cc.all_reduce(comm, {f"key {comm.rank}": x}),
    "background": lambda comm, x: cc.all_reduce(comm, x[: 1 + comm.rank], async_op=True).wait(),
}


@pytest.mark.parametrize("about", DISAGREEMENTS)
def test_ranks_that_disagree_can_go_on(make, about):
    def main(comm):
        x = make(values(comm.rank))
        with pytest.raises(cc.MismatchError):
            DISAGREEMENTS[about](comm, x)
        assert_same(x, make(values(comm.rank)))
        assert_same(cc.all_reduce(comm, x), make(everyones(comm).sum(0)))

    run(3, main)


@on_ranks
def test_one_ranks_usage_error_reaches_the_others(comm):
    with pytest.raises(cc.MismatchError if comm.rank else cc.UsageError, match="median"):
        cc.all_reduce(comm, values(comm.rank), "sum" if comm.rank else "median")
    assert cc.all_reduce(comm, 1) == comm.size


@on_ranks
def test_average_gradients(comm, torch):
    used, on_rank_0, unused = parameters = [torch.nn.Parameter(torch.tensor(values(0))) for _ in range(3)]
    used.grad = torch.tensor(values(comm.rank))
    if comm.rank == 0:
        on_rank_0.grad = torch.tensor(values(7))
    cc.average_gradients(comm, parameters)
    torch.testing.assert_close(used.grad, torch.tensor(everyones(comm).mean(0)))
    torch.testing.assert_close(on_rank_0.grad, torch.tensor(values(7) / comm.size))
    assert unused.grad is None


@on_ranks
def test_poll_and_background_messages_are_refused(comm, make):
    after, before = neighbours(comm)
    for call in [
        lambda: cc.poll(comm),
        lambda: cc.send(comm, make(values(9)), after, async_op=True),
        lambda: cc.recv(comm, before, async_op=True),
    ]:
        with pytest.raises(cc.UsageError, match="needs a built-in communicator"):
            call()
    assert_same(cc.send_recv(comm, make(values(comm.rank)), after, before), make(values(before)))


@on_ranks
def test_objects_records_and_folds(comm):
    dest, source = neighbours(comm)
    ranks, long = range(comm.size), np.arange(100_000.0)
    assert cc.scatter_object(comm, cc.gather_object(comm, str(comm.rank))) == str(comm.rank)
    assert_same(cc.send_recv(comm, {"x": long + comm.rank}, dest, source)["x"], long + source)
    if comm.rank == 0:
        cc.send_object(comm, [long], comm.size - 1)
    if comm.rank == comm.size - 1:
        assert_same(cc.recv_object(comm, 0)[0], long)
    records = np.array([(rank, "r") for rank in ranks], "i4,U1")
    assert_same(cc.all_gather(comm, records[comm.rank : comm.rank + 1]), records)
    assert_same(cc.all_gather(comm, values(comm.rank), axis=1), np.hstack(list(everyones(comm))))
    assert_same(
        cc.scan(comm, values(comm.rank), np.subtract), np.subtract.accumulate(everyones(comm))[comm.rank]
    )


@on_ranks
def test_halos(comm):
    grid, x = cc.Grid(comm, -1, periodic=True), np.array([-1, comm.rank, -1])
    dest, source = neighbours(comm)
    assert cc.exchange_halos(grid, x).tolist() == [source, comm.rank, dest]
