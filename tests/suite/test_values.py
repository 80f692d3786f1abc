"""The arithmetic that users trip over elsewhere."""

import numpy as np
import pytest
from support.values import ALGORITHMS, NARROW, assert_same, counting, random, reduced

import collectives as cc


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0), (1,), (2, 1, 3), (70001,)])
def test_shapes_are_kept(comm, lib, shape, algorithm):
    inputs = [counting(rank, shape, "int32") for rank in range(comm.size)]
    want = reduced(inputs, "sum")

    def mine():
        return lib.tensor(inputs[comm.rank])

    assert_same(lib.numpy(cc.all_reduce(comm, mine(), algorithm=algorithm)), want)
    assert_same(
        lib.numpy(cc.broadcast(comm, mine(), comm.size // 2, algorithm=algorithm)), inputs[comm.size // 2]
    )
    gathered = cc.all_gather(comm, mine(), algorithm=algorithm)
    assert_same(lib.numpy(gathered), np.concatenate([np.atleast_1d(x) for x in inputs]))
    if shape:
        part = cc.reduce_scatter(comm, mine(), algorithm=algorithm)
        assert_same(lib.numpy(part), np.array_split(want, comm.size)[comm.rank])


def test_bfloat16_sum(comm, lib):
    x = lib.tensor(np.array([1.5 + comm.rank], "bfloat16"))
    assert_same(lib.numpy(cc.all_reduce(comm, x)), np.array([[1.5, 4, 7.5, 12][comm.size - 1]], "bfloat16"))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("repeats", [1, 30000])
def test_float16_mean_neither_overflows_nor_flushes(comm, lib, algorithm, repeats):
    values = np.tile(np.array([60000, 2.0**-24], np.float16), repeats)
    assert_same(lib.numpy(cc.all_reduce(comm, lib.tensor(values), "mean", algorithm=algorithm)), values)


@pytest.mark.parametrize("algorithm", ALGORITHMS[:4])
@pytest.mark.parametrize("dtype", NARROW)
def test_narrow_floats_round_once(comm, lib, dtype, algorithm):
    """Each small term alone is lost against the large one; two of them together are not."""
    if comm.backend == "nccl" and algorithm is None:
        pytest.skip("NCCL promises only its own arithmetic")
    large = {"float16": 2048, "bfloat16": 256, "float8_e4m3fn": 16, "float8_e5m2": 8}[dtype]
    inputs = [
        np.where(np.arange(40000) % comm.size == rank, large, 1).astype(dtype) for rank in range(comm.size)
    ]
    got = cc.all_reduce(comm, lib.tensor(inputs[comm.rank]), algorithm=algorithm)
    assert_same(lib.numpy(got), reduced(inputs, "sum"))


@pytest.mark.parametrize("algorithm", ALGORITHMS[:4])
@pytest.mark.parametrize("dtype", ["float64", "float32", *NARROW])
def test_min_and_max_keep_nan(comm, lib, dtype, algorithm):
    for op, length in [("max", comm.size), ("min", 20000)]:
        x = lib.tensor(
            np.where(np.arange(length) % comm.size == comm.rank, np.nan, comm.rank + 1).astype(dtype)
        )
        assert_same(
            lib.numpy(cc.all_reduce(comm, x, op, algorithm=algorithm)), np.full(length, np.nan, dtype)
        )


@pytest.mark.parametrize("length", [1, 1_000_003])
def test_one_host_combines_in_rank_order(comm, lib, length):
    if comm.local_size < comm.size or comm.backend == "nccl":
        pytest.skip("promised for host tensors on one host")
    terms = [1e8, 1, -1e8, 0]
    x = cc.all_reduce(comm, lib.tensor(np.full(length, terms[comm.rank], np.float32)))
    assert_same(lib.numpy(x), np.full(length, 1e8 if comm.size < 3 else 0, np.float32))


@pytest.mark.parametrize("algorithm", ALGORITHMS[:4])
def test_all_ranks_and_reruns_get_the_same_bits(comm, lib, algorithm):
    for length in (5, 50021):
        mine = random(comm.rank, length, "float32")
        runs = [
            lib.numpy(cc.all_reduce(comm, lib.tensor(mine), algorithm=algorithm)).tobytes() for _ in range(2)
        ]
        assert len({bits for pair in cc.all_gather_object(comm, runs) for bits in pair}) == 1


def test_integers_wrap(comm, lib):
    x = lib.tensor(np.array([127, -128, 100], np.int8))
    want = (np.array([127, -128, 100]) * comm.size).astype(np.int8)
    assert_same(lib.numpy(cc.all_reduce(comm, x)), want)


def test_ops_may_be_enums(comm, lib):
    x = cc.all_reduce(comm, lib.tensor(counting(comm.rank, 3)), cc.ReduceOp.MAX if comm.rank else "max")
    assert_same(lib.numpy(x), counting(comm.size - 1, 3))
