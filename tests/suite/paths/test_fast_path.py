"""Which calls the fast path finishes. Where a job has no fast path, the same calls must all be general."""

from collections import OrderedDict, defaultdict

import numpy as np
import pytest
from support.libraries import LIBRARIES
from support.paths import expected, first_call, takes
from support.values import DTYPES, OPS, assert_same, counting, ops_for, random, reduced

import collectives as cc

NUMPY = LIBRARIES["numpy"]
LONG = 70_001  # float64 elements: more than the largest slot holds


def start(comm, lib):
    """The core learns of torch from a process's first general call with a tensor."""
    cc.broadcast(comm, lib.tensor(np.zeros(1)))
    return expected(comm, lib)


def on_each_rank(comm, shape, dtype="float64"):
    return [counting(rank, shape, dtype) for rank in range(comm.size)]


def my_rows(comm, array):
    return np.array_split(array, comm.size)[comm.rank]


def assert_at_root(comm, lib, got, want, root):
    if comm.rank == root:
        assert_same(lib.numpy(got), want)
    else:
        assert got is None


def check_in_place(comm, lib, inputs, op, want):
    mine = inputs[comm.rank]
    x = lib.tensor(mine)
    with takes(want.fast, f"for {op} of {mine.dtype}"):
        assert cc.all_reduce(comm, x, op) is x
    assert_same(lib.numpy(x), reduced(inputs, op))


def check_other_reductions(comm, lib, inputs, op, want):
    mine, total, case = inputs[comm.rank], reduced(inputs, op), f"for {op} of {inputs[0].dtype}"
    x, out = lib.tensor(mine), lib.tensor(np.zeros_like(total))
    with takes(want.fast, case):
        assert cc.all_reduce(comm, x, op, out=out) is out
    assert_same(lib.numpy(out), total)
    with takes(want.fast, case):
        at_root = cc.reduce(comm, x, op, comm.size - 1)
    assert_at_root(comm, lib, at_root, total, comm.size - 1)
    if mine.ndim:
        out = lib.tensor(np.zeros_like(my_rows(comm, total)))
        with takes(want.fast, case):
            new = cc.reduce_scatter(comm, x, op)
        with takes(want.fast, case):
            assert cc.reduce_scatter(comm, x, op, out=out) is out
        for result in (new, out):
            assert_same(lib.numpy(result), my_rows(comm, total))


def check_copies(comm, lib, inputs, want):
    joined, case = np.concatenate([np.atleast_1d(each) for each in inputs]), f"for {inputs[0].dtype}"
    x, out = lib.tensor(inputs[comm.rank]), lib.tensor(np.zeros_like(joined))
    with takes(want.fast, case):
        new = cc.all_gather(comm, x)
    with takes(want.fast, case):
        assert cc.all_gather(comm, x, out=out) is out
    for result in (new, out):
        assert_same(lib.numpy(result), joined)
    with takes(want.fast, case):
        at_root = cc.gather(comm, x, comm.size // 2)
    assert_at_root(comm, lib, at_root, joined, comm.size // 2)
    if x.ndim:
        with takes(want.fast, case):
            from_all, from_root = cc.all_to_all(comm, x), cc.scatter(comm, None if comm.rank else x)
        assert_same(lib.numpy(from_all), np.concatenate([my_rows(comm, each) for each in inputs]))
        assert_same(lib.numpy(from_root), my_rows(comm, inputs[0]))
    with takes(want.fast, case):
        assert cc.broadcast(comm, x, comm.size - 1) is x
    assert_same(lib.numpy(x), inputs[-1])


def check_every_call(comm, lib, want, shape=(9, 2)):
    inputs = on_each_rank(comm, shape)
    check_in_place(comm, lib, inputs, "sum", want)
    check_other_reductions(comm, lib, inputs, "sum", want)
    check_copies(comm, lib, inputs, want)


def test_every_dtype_and_op(comm, lib):
    want = start(comm, lib)
    for dtype in DTYPES if want.fast else ["float64"]:  # test_dtypes.py has the general path
        inputs = [random(rank, (9, 2), dtype) for rank in range(comm.size)]
        for op in ops_for(dtype):
            check_in_place(comm, lib, inputs, op, want)
        if want.fast:
            check_copies(comm, lib, inputs, want)
            for op in ops_for(dtype):
                check_other_reductions(comm, lib, inputs, op, want)


def test_every_shape(comm, lib):
    want = start(comm, lib)
    for shape in [(), (comm.size,), (2 * comm.size + 1, 1, 3), (LONG,)]:
        check_every_call(comm, lib, want, shape)


def test_barrier(comm):
    with takes(expected(comm).fast):
        cc.barrier(comm)


def test_a_short_fast_call_runs_no_python(comm, lib):
    """Unless it has to wait, which the last rank to arrive does not."""
    want, x = start(comm, lib), lib.tensor(np.zeros(comm.size))
    tensor_calls = (cc.all_reduce, cc.reduce, cc.broadcast, cc.reduce_scatter, cc.all_gather, cc.all_to_all)
    for call, *arguments in [*((call, x) for call in tensor_calls), (cc.all_reduce, [x]), (cc.barrier,)]:
        fast = want.fast if arguments else expected(comm).fast
        for _ in range(200 if fast else 1):
            with first_call(lambda frame: frame.f_globals["__name__"].startswith("collectives")) as frames:
                call(comm, *arguments)
            if ran_none := not all(cc.all_gather_object(comm, frames)):
                break
        assert ran_none == bool(fast), f"{call.__name__} ran {frames}"


def test_every_spelling_of_the_arguments(comm, lib):
    want, inputs = start(comm, lib), on_each_rank(comm, 12)
    for op, positional, named in [
        ("sum", [], {}),
        ("sum", [], {"out": None}),
        ("max", [], {"op": "max"}),
        ("min", [cc.ReduceOp.MIN], {}),
        ("max", [], {"out": None, "op": cc.ReduceOp.MAX}),
        ("min", ["MIN".lower()], {}),  # not an interned string
        ("sum", [], {"algorithm": None, "async_op": False, "differentiable": False}),
    ]:
        x, total, case = lib.tensor(inputs[comm.rank]), reduced(inputs, op), f"with {positional} and {named}"
        with takes(want.fast, case):
            rows = cc.reduce_scatter(comm, x, *positional, **named)
        with takes(want.fast, case):
            cc.all_reduce(comm, x, *positional, **named)
        assert_same(lib.numpy(rows), my_rows(comm, total))
        assert_same(lib.numpy(x), total)
    for root, named in [(0, {}), *((root, {"root": np.int8(root)}) for root in range(comm.size))]:
        x = lib.tensor(inputs[comm.rank])
        with takes(want.fast, f"with {named}"):
            cc.broadcast(comm, x, **named)
        assert_same(lib.numpy(x), inputs[root])


def test_a_ranks_own_rows_of_the_whole(comm, lib):
    want, inputs = start(comm, lib), on_each_rank(comm, (3 * comm.size, 2))
    whole = lib.tensor(inputs[comm.rank])
    rows = whole[3 * comm.rank : 3 * comm.rank + 3]
    with takes(want.fast):
        cc.reduce_scatter(comm, whole, out=rows)
    with takes(want.fast):
        cc.all_gather(comm, rows, out=whole)
    assert_same(lib.numpy(whole), sum(inputs))


def test_read_only_inputs(comm):
    want, inputs = start(comm, NUMPY), on_each_rank(comm, 12)
    x, out = inputs[comm.rank].copy(), np.zeros(12)
    x.flags.writeable = False
    with takes(want.fast):
        assert_same(cc.all_reduce(comm, x, out=out), sum(inputs))
        assert_same(cc.reduce_scatter(comm, x), my_rows(comm, sum(inputs)))
        assert_same(cc.all_gather(comm, x), np.concatenate(inputs))
        assert_same(cc.broadcast(comm, out if comm.rank else x), inputs[0])


def test_ranks_that_mix_libraries(comm, lib):
    want, inputs = start(comm, lib), on_each_rank(comm, 12)
    x = inputs[comm.rank].copy() if comm.rank else lib.tensor(inputs[0])
    with takes(want.fast):
        cc.all_reduce(comm, x)
    assert_same(x if comm.rank else lib.numpy(x), sum(inputs))


def test_shared_zeros(comm):
    want, inputs = start(comm, NUMPY), on_each_rank(comm, LONG)
    x = cc.shared_zeros(comm, LONG, np.float64)
    for part in (slice(None), slice(1000, -1000)):
        x[:] = inputs[comm.rank]
        with takes(want.fast):
            cc.all_reduce(comm, x[part])
        assert_same(x[part], sum(inputs)[part])


def nested(xs):
    return OrderedDict(b=[xs[0], (xs[1], {7: xs[2]})], a=defaultdict(list, c=xs[3:]))


def test_containers(comm, lib):
    want = start(comm, lib)
    kinds = [((), "float64"), ((5, 2), "float64"), (7, "int32"), (3000, "float64"), (3, "float64")]
    leaves = [on_each_rank(comm, *kind) for kind in kinds]
    for call, argument, answer in [
        (cc.all_reduce, "sum", lambda inputs: reduced(inputs, "sum")),
        (cc.broadcast, comm.size - 1, lambda inputs: inputs[-1]),
    ]:
        for arrange in (list, tuple, nested):
            tensors = [lib.tensor(inputs[comm.rank]) for inputs in leaves]
            container = arrange(tensors)
            with takes(want.fast, f"for a {arrange.__name__} container"):
                assert call(comm, container, argument) is container
            for tensor, inputs in zip(tensors, leaves, strict=True):
                assert_same(lib.numpy(tensor), answer(inputs))


def test_derived_communicators(comm, lib):
    start(comm, lib)
    with comm.split(0, -comm.rank) as backwards, backwards.split(backwards.rank // 2) as pair:
        for each in (backwards, pair, comm.host, pair.host, comm):
            check_every_call(each, lib, expected(each, lib))


def test_uneven_lengths(comm, lib):
    """Some parts travel with the fingerprint, some are too long for that, and some are empty."""
    want, ranks, me = start(comm, lib), range(comm.size), comm.rank
    for lengths in ([3, 0, 1, 2], [LONG, 5, 0, LONG // 3], [0, 0, 0, 0]):
        counts = [[lengths[(source + 2 * dest) % 4] for dest in ranks] for source in ranks]
        inputs = [counting(rank, (sum(counts[rank]), 2)) for rank in ranks]
        equal = on_each_rank(comm, (sum(counts[0]), 2))
        x = lib.tensor(inputs[me])
        with takes(want.fast, f"for {lengths}"):
            joined, rows = cc.all_gather(comm, x, return_counts=True)
            at_root = cc.gather(comm, x)
            from_all, received = cc.all_to_all(comm, x, counts=counts[me], return_counts=True)
            summed = cc.reduce_scatter(comm, lib.tensor(equal[me]), counts=tuple(counts[0]))
        assert (rows, received) == ([len(each) for each in inputs], [each[me] for each in counts])
        assert_same(lib.numpy(joined), np.concatenate(inputs))
        assert_at_root(comm, lib, at_root, np.concatenate(inputs), 0)
        parts = [np.split(each, np.cumsum(counts[rank]))[me] for rank, each in enumerate(inputs)]
        assert_same(lib.numpy(from_all), np.concatenate(parts))
        assert_same(lib.numpy(summed), np.split(sum(equal), np.cumsum(counts[0]))[me])


VIEWS = {
    "a column": lambda x: x[:, 1, 2],
    "every other row": lambda x: x[::2],
    "an inner block": lambda x: x[1:, 1:, :-1],
    "transposed": lambda x: x.swapaxes(0, 2),
    "transposed, with gaps": lambda x: x[:, 1:].swapaxes(1, 2),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views(comm, lib, name):
    want, view = start(comm, lib), VIEWS[name]
    for dtype, rows in [
        ("int8", 8),
        ("int16", 8),
        ("float32", 8),
        ("complex128", 8),
        ("float64", LONG // 12),
    ]:
        inputs = on_each_rank(comm, (rows, 3, 4), dtype)
        x, out = lib.tensor(inputs[comm.rank]), lib.tensor(inputs[0])
        with takes(want.fast, f"for {dtype}"):
            joined = cc.all_gather(comm, view(x))
            cc.all_reduce(comm, view(x), out=view(out))
            cc.all_reduce(comm, view(x))
        assert_same(lib.numpy(joined), np.concatenate([view(each) for each in inputs]))
        for got, before in [(x, inputs[comm.rank]), (out, inputs[0])]:
            after = before.copy()
            view(after)[...] = view(reduced(inputs, "sum"))
            assert_same(lib.numpy(got), after)


def test_ranks_whose_layouts_differ(comm, lib):
    """A transposed tensor is reduced as it lies, so the ranks must notice if theirs lie differently."""
    want, inputs = start(comm, lib), on_each_rank(comm, (4, 4))
    column = lib.tensor(inputs[comm.rank][:, 0]) if comm.rank else lib.tensor(inputs[0])[:, 0]
    with takes(want.fast):
        cc.all_reduce(comm, column)
    assert_same(lib.numpy(column), sum(inputs)[:, 0])
    square = lib.tensor(inputs[comm.rank]) if comm.rank else lib.tensor(inputs[0].T).T
    with takes(want.fast and comm.size == 1):
        cc.all_reduce(comm, square)
    assert_same(lib.numpy(square), sum(inputs))


NUMBERS = [
    *(lambda rank: rank + 0.25, lambda rank: 3 - 2 * rank, lambda rank: rank == 1, lambda rank: np.nan),
    *(lambda rank: np.float32(rank) / 3, lambda rank: np.uint8(200 + rank), lambda rank: np.bool_(rank % 2)),
]


@pytest.mark.parametrize("op", OPS)
def test_numbers_come_out_as_on_the_general_path(comm, op):
    want = expected(comm)
    for number in (each(comm.rank) for each in NUMBERS):
        with takes(want.fast and not (op == "prod" and type(number) is int), f"for {number!r}"):
            fast = cc.all_reduce(comm, number, op), cc.broadcast(comm, number, comm.size - 1)
        general = cc.all_reduce(comm, number, op, algorithm="ring"), cc.all_gather_object(comm, number)[-1]
        assert repr(fast) == repr(general)


def test_integers_that_might_overflow_stay_exact(comm):
    for number in (2**63 // comm.size - 1, 2**63 - 1, -(2**63), 2**53 + 1, 10**30):
        assert cc.all_reduce(comm, number) == number * comm.size
        assert (
            cc.all_reduce(comm, number - comm.rank, "mean")
            == sum(range(number, number - comm.size, -1)) / comm.size
        )


def test_a_dict_of_metrics(comm, lib):
    want, total = start(comm, lib), sum(range(comm.size))
    x = lib.tensor(counting(comm.rank, 3))
    metrics = {
        "loss": comm.rank / 4,
        "seen": comm.rank,
        "pair": (x, np.float32(comm.rank)),
        "each": [True] * 40,
    }
    with takes(want.fast):
        assert cc.all_reduce(comm, metrics) is metrics
    assert metrics.pop("pair")[1] == total
    assert repr(metrics) == repr({"loss": total / 4, "seen": total, "each": [comm.size] * 40})
    assert_same(lib.numpy(x), sum(on_each_rank(comm, 3)))


def test_objects(comm):
    objects = [{"rank": rank, "text": "ab" * (LONG * 8) ** (rank % 2)} for rank in range(comm.size)]
    with takes(expected(comm).fast):
        assert cc.all_gather_object(comm, objects[comm.rank]) == objects
        for root in range(comm.size):
            assert cc.broadcast_object(comm, objects[comm.rank], root) == objects[root]


def test_general_calls_leave_the_fast_path_on(comm, lib):
    want, inputs = start(comm, lib), on_each_rank(comm, (2 * comm.size, 2))
    mine, total = inputs[comm.rank], sum(inputs)
    for call, answer in [
        (lambda: cc.all_reduce(comm, lib.tensor(mine), algorithm="ring"), total),
        (lambda: cc.all_reduce(comm, [lib.tensor(mine), 1j])[0], total),
        (lambda: cc.broadcast(comm, lib.tensor(mine), algorithm="tree"), inputs[0]),
    ]:
        with takes(fast=False):
            result = call()
        assert_same(lib.numpy(result), answer)
    check_every_call(comm, lib, want)


def test_one_rank_on_the_general_path_takes_all_there(comm):
    want, inputs = start(comm, NUMPY), on_each_rank(comm, LONG)
    x = inputs[comm.rank].astype("=f8" if comm.rank else ">f8")
    with takes(fast=False):
        cc.all_reduce(comm, x)
    assert_same(x.astype("=f8"), sum(inputs))
    check_every_call(comm, NUMPY, want)


def test_errors_leave_the_fast_path_on(comm, lib):
    want = start(comm, lib)
    with pytest.raises(cc.UsageError):
        cc.all_reduce(comm, lib.tensor(np.zeros(3)), "median")
    check_every_call(comm, lib, want)
    if comm.size > 1:
        with pytest.raises(cc.MismatchError):
            cc.all_reduce(comm, lib.tensor(np.zeros(comm.rank + 1)))
        check_every_call(comm, lib, want)


def test_a_profile_holds_the_fast_path_off_until_it_ends(comm, lib):
    want = start(comm, lib)
    held_off = want._replace(fast=False)
    with comm.split(0, comm.rank) as before:
        with cc.profile(comm):
            inside = comm.split(0, comm.rank)
            with cc.profile(comm):
                check_every_call(comm, lib, held_off)
            for each in (comm, before, inside):
                check_every_call(each, lib, held_off)
        with inside:
            for each in (comm, before, inside):
                check_every_call(each, lib, want)
