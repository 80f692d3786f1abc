"""Which calls the fast path finishes. Where a job has no fast path, the same calls must all be general."""

import time

import numpy as np
import pytest
from support.libraries import LIBRARIES
from support.paths import expected, first_call, general_call, takes
from support.values import DTYPES, assert_same, counting, ops_for, random, reduced

import collectives as cc

NUMPY = LIBRARIES["numpy"]
LONG = 70_001  # float64 elements: more than the largest slot holds


def introduce(comm, lib, dtype="float64"):
    """The core learns of a library, and of a NumPy dtype, from a process's first general call with it."""
    cc.broadcast(comm, lib.tensor(np.zeros(1, dtype)))


def start(comm, lib):
    introduce(comm, lib)
    return expected(comm, lib)


def on_each_rank(comm, shape, dtype="float64"):
    return [counting(rank, shape, dtype) for rank in range(comm.size)]


def my_rows(comm, array):
    return np.array_split(array, comm.size)[comm.rank]


def check_in_place(comm, lib, inputs, op, want):
    mine = inputs[comm.rank]
    x = lib.tensor(mine)
    with takes(want.small_all_reduce if mine.size < LONG else want.fast, f"for {op} of {mine.dtype}"):
        assert cc.all_reduce(comm, x, op) is x
    assert_same(lib.numpy(x), reduced(inputs, op))


def check_other_reductions(comm, lib, inputs, op, want):
    mine, total, case = inputs[comm.rank], reduced(inputs, op), f"for {op} of {inputs[0].dtype}"
    x, out = lib.tensor(mine), lib.tensor(np.zeros_like(total))
    with takes(want.fast, case):
        assert cc.all_reduce(comm, x, op, out=out) is out
    assert_same(lib.numpy(out), total)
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
        assert cc.broadcast(comm, x, comm.size - 1) is x
    assert_same(lib.numpy(x), inputs[-1])


def check_every_call(comm, lib, want, shape=(9, 2)):
    inputs = on_each_rank(comm, shape)
    check_in_place(comm, lib, inputs, "sum", want)
    check_other_reductions(comm, lib, inputs, "sum", want)
    check_copies(comm, lib, inputs, want)


def test_every_dtype_and_op(comm, lib):
    want = expected(comm, lib)
    for dtype in DTYPES if want.small_all_reduce else ["float64"]:  # test_dtypes.py has the general path
        introduce(comm, lib, dtype)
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


def test_in_shared_memory_a_fast_call_runs_no_python(comm, lib):
    """Unless it has to wait, which the last rank to arrive does not."""
    want, x = start(comm, lib), lib.tensor(np.zeros(comm.size))
    tensor_calls = (cc.all_reduce, cc.broadcast, cc.reduce_scatter, cc.all_gather)
    for call, *arguments in [*((call, x) for call in tensor_calls), (cc.all_reduce, [x]), (cc.barrier,)]:
        fast = want.fast if arguments else expected(comm).fast
        for _ in range(20 if fast else 1):
            with first_call(lambda frame: frame.f_globals["__name__"].startswith("collectives")) as frames:
                call(comm, *arguments)
            if ran_none := not all(cc.all_gather_object(comm, frames)):
                break
        assert ran_none == fast, f"{call.__name__} ran {frames}"


def test_every_spelling_of_the_arguments(comm, lib):
    want, inputs = start(comm, lib), on_each_rank(comm, 12)
    for op, positional, named in [
        ("sum", [], {}),
        ("sum", [], {"out": None}),
        ("max", [], {"op": "max"}),
        ("min", [cc.ReduceOp.MIN], {}),
        ("max", [], {"out": None, "op": cc.ReduceOp.MAX}),
        ("min", ["MIN".lower()], {}),  # not an interned string
    ]:
        x, total, case = lib.tensor(inputs[comm.rank]), reduced(inputs, op), f"with {positional} and {named}"
        with takes(want.fast, case):
            rows = cc.reduce_scatter(comm, x, *positional, **named)
        with takes(want.small_all_reduce, case):
            cc.all_reduce(comm, x, *positional, **named)
        assert_same(lib.numpy(rows), my_rows(comm, total))
        assert_same(lib.numpy(x), total)
    for root, named in [(0, {}), *((root, {"root": root}) for root in range(comm.size))]:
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
    introduce(comm, NUMPY)
    x = inputs[comm.rank].copy() if comm.rank else lib.tensor(inputs[0])
    with takes(want.small_all_reduce):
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
    return {"b": [xs[0], (xs[1], {"c": xs[2]})], "a": xs[3:]}


def test_containers(comm, lib):
    introduce(comm, lib, "int32")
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
    introduce(comm, lib)
    with comm.split(0, -comm.rank) as backwards, backwards.split(backwards.rank // 2) as pair:
        for each in (backwards, pair, comm.host, pair.host, comm):
            check_every_call(each, lib, expected(each, lib))


def test_general_calls_leave_the_fast_path_on(comm, lib):
    want, inputs = start(comm, lib), on_each_rank(comm, (2 * comm.size, 2))
    mine, total, ranks = inputs[comm.rank], sum(inputs), range(comm.size)
    x, counts = lib.tensor(mine), [2] * comm.size
    for call, answer in [
        (lambda: cc.all_reduce(comm, lib.tensor(mine)[:, 0]), total[:, 0]),
        (lambda: cc.all_reduce(comm, lib.tensor(mine), algorithm="ring"), total),
        (lambda: cc.all_reduce(comm, [lib.tensor(mine), 1])[0], total),
        (lambda: cc.broadcast(comm, lib.tensor(mine), algorithm="tree"), inputs[0]),
        (lambda: cc.reduce_scatter(comm, x, counts=counts), my_rows(comm, total)),
        (
            lambda: cc.all_gather(comm, x[: comm.rank + 1]),
            np.concatenate([inputs[r][: r + 1] for r in ranks]),
        ),
    ]:
        with takes(fast=False):
            result = call()
        assert_same(lib.numpy(result), answer)
    with takes(fast=False):
        assert cc.all_reduce(comm, comm.rank) == sum(ranks)
    check_every_call(comm, lib, want)


def test_one_ranks_strided_tensor_sends_all_to_the_general_path(comm, lib):
    want, inputs = start(comm, lib), on_each_rank(comm, (6, 2))
    x = lib.tensor(inputs[comm.rank][:, 0]) if comm.rank else lib.tensor(inputs[0])[:, 0]
    with takes(fast=False):
        cc.all_reduce(comm, x)
    assert_same(lib.numpy(x), sum(inputs)[:, 0])
    check_every_call(comm, lib, want)


def test_errors_leave_the_fast_path_on(comm, lib):
    want = start(comm, lib)
    with pytest.raises(cc.UsageError):
        cc.all_reduce(comm, lib.tensor(np.zeros(3)), "median")
    check_every_call(comm, lib, want)
    if comm.size > 1:
        with pytest.raises(cc.MismatchError):
            cc.all_reduce(comm, lib.tensor(np.zeros(comm.rank + 1)))
        check_every_call(comm, lib, want)


def test_the_fast_path_comes_back_after_a_background_call(comm, lib):
    want, inputs = start(comm, lib), on_each_rank(comm, 12)
    x = lib.tensor(inputs[comm.rank])
    with takes(fast=False):
        handle = cc.all_reduce(comm, x, async_op=True)
    assert_same(lib.numpy(handle.wait()), sum(inputs))
    for _ in range(200 if want.small_all_reduce else 0):  # a handle is done just before its thread lets go
        with general_call() as general:
            cc.all_reduce(comm, x, "max")
        if not any(cc.all_gather_object(comm, general)):
            break
        time.sleep(0.01)
    check_every_call(comm, lib, want)


def test_a_profile_holds_the_fast_path_off_until_it_ends(comm, lib):
    want = start(comm, lib)
    held_off = want._replace(fast=False, small_all_reduce=False)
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
