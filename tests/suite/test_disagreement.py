"""Ranks that disagree all get an error, with their tensors untouched and the communicator usable."""

import re

import numpy as np
import pytest
from support.values import assert_same, counting

import collectives as cc


@pytest.fixture(autouse=True)
def several_ranks(comm, threads):
    if max(comm.size, threads) == 1:
        pytest.skip("one rank cannot disagree")


def check_usable(comm):
    assert cc.all_reduce(comm, np.array([comm.rank + 1]))[0] == sum(range(comm.size + 1))


def disagree(comm, lib, call, usual, odd, *words):
    """The last rank gets the `odd` tensor, and `call` learns whether it is that one."""
    is_odd = comm.rank == comm.size - 1
    before = counting(comm.rank, *(odd if is_odd else usual))
    x = lib.tensor(before)
    with pytest.raises(cc.MismatchError) as caught:
        call(x, is_odd)
    for word in (*words, f"rank {comm.size - 1}:", "test_disagreement.py:"):
        assert word in str(caught.value)
    assert_same(lib.numpy(x), before)
    check_usable(comm)


@pytest.mark.parametrize(
    "call", [cc.all_reduce, cc.broadcast, cc.reduce_scatter, cc.reduce], ids=lambda f: f.__name__
)
@pytest.mark.parametrize(
    ("usual", "odd", "words"),
    [
        ((4, "float32"), (5, "float32"), ["the shape", "float32[4]", "float32[5]"]),
        ((4, "float32"), (4, "int32"), ["the dtype", "float32[4]", "int32[4]"]),
        (((2, 3),), ((3, 2),), ["float64[2, 3]", "float64[3, 2]"]),
        ((1,), ((1, 1),), ["float64[1]", "float64[1, 1]"]),
        ((0,), (300_000,), ["float64[0]", "float64[300000]"]),
        ((300_000,), (300_001,), ["float64[300001]"]),
    ],
)
def test_tensors(comm, lib, call, usual, odd, words):
    disagree(comm, lib, lambda x, _: call(comm, x), usual, odd, call.__name__, *words)


@pytest.mark.parametrize("call", [cc.all_gather, cc.gather, cc.all_to_all], ids=lambda f: f.__name__)
def test_rows(comm, lib, call):
    disagree(comm, lib, lambda x, _: call(comm, x), ((4, 3),), ((6, 2),), "float64[*, 3]", "float64[*, 2]")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda comm, x, odd: cc.all_reduce(comm, x, "max" if odd else "sum"), ["the op", "sum", "max"]),
        (lambda comm, x, odd: cc.reduce_scatter(comm, x, "mean" if odd else "sum"), ["the op", "mean"]),
        (lambda comm, x, odd: cc.broadcast(comm, x, comm.rank), ["the root"]),
        (lambda comm, x, odd: cc.scatter(comm, x, comm.rank), ["the root"]),
        (lambda comm, x, odd: cc.broadcast_object(comm, 1, comm.rank), ["the root"]),
        (
            lambda comm, x, odd: cc.all_reduce(comm, x, algorithm="ring" if odd else None),
            ["the algorithm", "ring"],
        ),
        (lambda comm, x, odd: (cc.broadcast if odd else cc.all_reduce)(comm, x), ["the call", "broadcast"]),
        (lambda comm, x, odd: cc.barrier(comm) if odd else cc.all_gather(comm, x), ["barrier", "all_gather"]),
        (lambda comm, x, odd: comm.split(0) if odd else cc.barrier(comm), ["barrier", "split"]),
        (lambda comm, x, odd: cc.all_reduce(comm, [x] if odd else x), ["(none)"]),
        (lambda comm, x, odd: cc.all_reduce(comm, [x[:2], x[2 : 4 + odd]]), ["x[1]", "float64[3]"]),
        (lambda comm, x, odd: cc.all_reduce(comm, {"b" if odd else "a": x}), ["x['a']", "(none)"]),
        (lambda comm, x, odd: cc.all_reduce(comm, x[odd:], async_op=True).wait(), ["the shape"]),
        (lambda comm, x, odd: cc.shared_zeros(comm, 3 + odd, "int8"), ["int8[4]"]),
        (
            lambda comm, x, odd: cc.reduce_scatter(
                comm, x, counts=np.roll([12] + [0] * (comm.size - 1), odd)
            ),
            ["the counts"],
        ),
    ],
)
def test_arguments(comm, lib, call, words):
    disagree(comm, lib, lambda x, odd: call(comm, x, odd), (12,), (12,), *words)


def test_the_message(comm):
    cc.barrier(comm)
    with pytest.raises(cc.MismatchError) as caught:
        cc.all_reduce(comm, np.zeros(5 if comm.rank == comm.size - 1 else 4, np.float32))
    others = {2: "rank 0", 3: "ranks 0, 1", 4: "ranks 0-2"}[comm.size]
    site = f"test_disagreement.py:{caught.tb.tb_lineno}"
    assert re.sub(" +", " ", str(caught.value)).splitlines() == [
        "all_reduce (collective #2): ranks disagree on the shape.",
        f" {others}: float32[4] {site}",
        f" rank {comm.size - 1}: float32[5] {site}",
    ]


@pytest.mark.parametrize("async_op", [False, True])
def test_one_ranks_usage_error_reaches_the_others(comm, lib, async_op):
    x = lib.tensor(counting(comm.rank, 3))
    with pytest.raises(cc.MismatchError if comm.rank != 1 else cc.UsageError, match="not 'total'") as caught:
        cc.all_reduce(comm, x, "total" if comm.rank == 1 else "sum", async_op=async_op).wait()
    assert comm.rank == 1 or "rank 1 passed invalid arguments" in str(caught.value)
    assert_same(lib.numpy(x), counting(comm.rank, 3))
    check_usable(comm)


def test_an_all_gather_out_that_is_too_short_on_one_rank(comm, lib):
    out = lib.tensor(np.zeros(2 * comm.size - (comm.rank == 1)))
    with pytest.raises(cc.UsageError if comm.rank == 1 else cc.MismatchError, match=f"gave {2 * comm.size}"):
        cc.all_gather(comm, lib.tensor(counting(comm.rank, 2)), out=out)
    assert not lib.numpy(out).any()
    check_usable(comm)
