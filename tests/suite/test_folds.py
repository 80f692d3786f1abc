"""Scans, functions as ops, the bitwise ops, and `return_ranks`."""

import functools
import math
import operator

import numpy as np
import pytest
from support.values import ALGORITHMS, DTYPES, assert_same, counting, ops_for, random, reduced

import collectives as cc

SLOW_THREADS = 2, 4

SHORT_AND_LONG = [(), (0, 2), (5,), (4001, 3)]


def digits(a, b):
    """It neither commutes nor associates."""
    return a + a + b


def everyone(comm, shape, dtype="float64"):
    return [counting(rank, shape, dtype) for rank in range(comm.size)]


def folded(function, arrays):
    return np.asarray(functools.reduce(function, arrays))


@pytest.mark.parametrize("shape", SHORT_AND_LONG)
def test_a_function_is_applied_in_rank_order(comm, lib, shape):
    xs = everyone(comm, shape)
    want, x = folded(digits, xs), lib.tensor(xs[comm.rank])

    def function(a, b):
        assert type(a) is type(b) is type(x) and a.ndim == 1 and a.shape == b.shape
        if lib.name != "cupy":
            return digits(a, b)
        add = pytest.importorskip("cupy").add  # the stand-in has kernels only for this form
        return add(add(a, a, out=a), b, out=a)

    for algorithm in ALGORITHMS:
        result = cc.all_reduce(comm, lib.tensor(xs[comm.rank]), function, algorithm=algorithm)
        assert_same(lib.numpy(result), want)
    assert_same(
        lib.numpy(cc.scan(comm, x, function, async_op=True).wait()), folded(digits, xs[: comm.rank + 1])
    )
    on_root = cc.reduce(comm, x, function, comm.size - 1)
    assert on_root is None if comm.rank < comm.size - 1 else np.array_equal(lib.numpy(on_root), want)
    if shape:
        part = cc.reduce_scatter(comm, x, function, axis=-1)
        assert_same(lib.numpy(part), np.array_split(want, comm.size, -1)[comm.rank])
    assert_same(lib.numpy(x), xs[comm.rank])


def test_a_function_may_change_its_arguments(comm):
    xs = everyone(comm, 4)
    assert_same(cc.scan(comm, xs[comm.rank], operator.iadd), sum(xs[: comm.rank + 1]))


def test_a_function_on_numbers_containers_and_records(comm):
    ranks = range(1, comm.size + 1)
    x = counting(comm.rank, 3)
    result = cc.all_reduce(comm, {"n": comm.rank + 1, "x": [x, x], "name": "a"}, digits)
    assert (type(result["n"]), result["n"], result["name"]) == (int, functools.reduce(digits, ranks), "a")
    assert result["x"][0] is result["x"][1] is x
    assert_same(x, folded(digits, everyone(comm, 3)))

    best = np.array([(abs(comm.rank - 1), f"r{comm.rank}")], [("cost", "f8"), ("who", "U2")])
    cc.all_reduce(comm, best, lambda a, b: np.where(b["cost"] < a["cost"], b, a))
    assert best.tolist() == [(0, "r1") if comm.size > 1 else (1, "r0")]


def raises_a_falsy_error(a, b):
    raise type("Hollow", (Exception,), {"__len__": lambda self: 0})


def raises(a, b):
    raise KeyError("no such bin")


@pytest.mark.parametrize("length", [3, 30_000])
@pytest.mark.parametrize("call", [cc.all_reduce, cc.reduce, cc.scan, cc.reduce_scatter])
def test_a_function_that_fails_on_one_rank(comm, call, length):
    if comm.size == 1:
        pytest.skip("one rank has nothing to combine")
    faults = {
        "Hollow": raises_a_falsy_error,
        "KeyError: 'no such bin'": raises,
        "returned NoneType": lambda a, b: None,
        r"returned int64\[0\]": lambda a, b: a[:0],
        "Cannot cast": lambda a, b: a / 2,
    }
    for words, fault in faults.items():
        x, calls = counting(comm.rank, length, "int64"), []

        def function(a, b, fault=fault, calls=calls):
            calls.append(len(a))
            return a + b if comm.rank or len(calls) < 2 else fault(a, b)

        pair = [x, x.copy()] if comm.size == 2 else x  # the second call of the function fails
        with pytest.raises(cc.MismatchError if comm.rank else cc.UsageError, match=words) as caught:
            call(comm, pair, function)
        assert (
            "rank 0 could not reduce" in str(caught.value)
            if comm.rank
            else caught.value.__cause__ is not None
        )
        assert_same(x, counting(comm.rank, length, "int64"))
    assert cc.all_reduce(comm, 1) == comm.size


def test_ranks_must_agree_on_the_function(comm):
    if comm.size == 1:
        pytest.skip("one rank cannot disagree")
    for other in (np.add, functools.partial(raises), "sum"):
        with pytest.raises(cc.MismatchError, match=r"(?s)disagree on the op.*the function digits"):
            cc.all_reduce(comm, np.ones(2), other if comm.rank else digits)


@pytest.mark.parametrize("op", ["band", "bor", "bxor"])
def test_bitwise_ops(comm, lib, op):
    function = {"band": operator.and_, "bor": operator.or_, "bxor": operator.xor}[op]
    for dtype, shape in (("int64", 7), ("uint8", 50_001), ("bool", 9)):
        xs = [random(rank, shape, dtype) for rank in range(comm.size)]
        assert_same(lib.numpy(cc.all_reduce(comm, lib.tensor(xs[comm.rank]), op)), folded(function, xs))
        before = cc.scan(comm, lib.tensor(xs[comm.rank]), op, exclusive=True)
        assert_same(function(lib.numpy(before), xs[comm.rank]), folded(function, xs[: comm.rank + 1]))
    flags = [1 << 70 | 1 << rank for rank in range(comm.size)]
    assert cc.all_reduce(comm, flags[comm.rank], op) == functools.reduce(function, flags)


def test_a_scan_has_the_arithmetic_of_all_reduce(comm, lib):
    for dtype in DTYPES:
        for shape in [(3,), (9001, 2)]:
            xs = [random(rank, shape, dtype) for rank in range(comm.size)]
            for op in ops_for(dtype):
                result = cc.scan(comm, lib.tensor(xs[comm.rank]), op)
                assert_same(lib.numpy(result), reduced(xs[: comm.rank + 1], op))


def test_an_exclusive_scan_gives_rank_0_the_identity(comm, lib):
    for dtype in DTYPES:
        xs = [random(rank, 9001 if dtype == "int32" else 4, dtype) for rank in range(comm.size)]
        for op in sorted({*ops_for(dtype)} - {"mean"}):
            result = lib.numpy(cc.scan(comm, lib.tensor(xs[comm.rank]), op, exclusive=True))
            if comm.rank:
                assert_same(result, reduced(xs[: comm.rank], op))
            else:
                assert_same(reduced([result, xs[0]], op), xs[0])


def test_exclusive_scans_of_numbers(comm):
    cases = [
        (3, "sum", 0, 3 * comm.rank),
        (2.0, "prod", 1.0, 2.0**comm.rank),
        (True, "sum", 0, comm.rank),
        (5, "min", math.inf, 5),
        (np.int8(5), "max", np.int8(-128), np.int8(5)),
        (6, "band", -1, 6),
        (3, np.add, 0, 3 * comm.rank),
        (3.0, "mean", None, 3.0),
        (3, operator.add, None, 3 * comm.rank),
    ]
    for number, op, on_first, on_others in cases:
        got, want = cc.scan(comm, number, op, exclusive=True), on_others if comm.rank else on_first
        assert (type(got), got) == (type(want), want)
    assert (cc.scan(comm, np.ones(2), digits, exclusive=True) is None) == (comm.rank == 0)
    out = [np.zeros(2)]
    cc.scan(comm, [np.ones(2)], np.maximum, exclusive=True, out=out)
    assert out[0].tolist() == [min(comm.rank, 1)] * 2


@pytest.mark.parametrize("op", ["min", "max"])
def test_the_lowest_rank_that_held_each_element(comm, lib, op):
    for shape, dtype in [((), "int32"), ((40,), "bfloat16"), ((9001, 2), "float64")]:
        xs = [random(rank, shape, dtype, exact=True) for rank in range(comm.size)]
        if shape:
            xs[-1][1] = xs[len(xs) // 2][1:3] = np.nan
        x = lib.tensor(xs[comm.rank])
        result, ranks = cc.all_reduce(comm, x, op, return_ranks=True)
        assert result is x
        assert_same(lib.numpy(x), reduced(xs, op))
        assert_same(lib.numpy(ranks), getattr(np, f"arg{op}")(np.array(xs, float), 0))

    numbers = [min(rank, 1) + 0.5 for rank in range(comm.size)]
    best = {"min": min, "max": max}[op](numbers)
    assert cc.all_reduce(comm, numbers[comm.rank], op, return_ranks=True) == (best, numbers.index(best))
    both = cc.all_reduce(comm, {"a": numbers[comm.rank]}, op, return_ranks=True)
    assert both == ({"a": best}, {"a": numbers.index(best)})
