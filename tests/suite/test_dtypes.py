import numpy as np
import pytest
from support.values import ALGORITHMS, DTYPES, assert_same, ops_for, random, reduced

import collectives as cc


def everyone(comm, shape, dtype, exact):
    return [random(rank, shape, dtype, exact=exact) for rank in range(comm.size)]


def in_rank_order(comm):
    return comm.local_size == comm.size and comm.backend != "nccl"


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_op_reduces(comm, lib, dtype):
    for shape in [(3,), (20011, 3)]:
        inputs = everyone(comm, shape, dtype, exact=not in_rank_order(comm))
        for op in ops_for(dtype):
            want = reduced(inputs, op)
            x = lib.tensor(inputs[comm.rank])
            assert_same(lib.numpy(cc.reduce_scatter(comm, x, op)), np.array_split(want, comm.size)[comm.rank])
            assert cc.all_reduce(comm, x, op) is x
            assert_same(lib.numpy(x), want)


@pytest.mark.parametrize("algorithm", ALGORITHMS[1:])
def test_every_algorithm_reduces_every_dtype(comm, lib, algorithm):
    for dtype in DTYPES:
        inputs = everyone(comm, (1031,), dtype, exact=True)
        for op in ops_for(dtype):
            want = reduced(inputs, op)
            x = lib.tensor(inputs[comm.rank])
            part = cc.reduce_scatter(comm, x, op, algorithm=algorithm)
            assert_same(lib.numpy(part), np.array_split(want, comm.size)[comm.rank])
            assert_same(lib.numpy(cc.all_reduce(comm, x, op, algorithm=algorithm)), want)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_moves_bit_for_bit(comm, lib, dtype):
    def noise(rank):
        raw = np.random.default_rng(rank).integers(0, 2 if dtype == "bool" else 256, 4800, np.uint8)
        return raw.view(dtype).reshape(-1, 3)

    def same_bits(tensor, want):
        got = lib.numpy(tensor)
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())

    rank, size = comm.rank, comm.size
    mine, inputs = lib.tensor(noise(rank)), [noise(peer) for peer in range(size)]
    same_bits(cc.all_gather(comm, mine), np.concatenate(inputs))
    same_bits(cc.all_to_all(comm, mine), np.concatenate([np.array_split(x, size)[rank] for x in inputs]))
    same_bits(cc.scatter(comm, None if rank else mine), np.array_split(inputs[0], size)[rank])
    same_bits(cc.send_recv(comm, mine, (rank + 1) % size, (rank - 1) % size), inputs[rank - 1])
    same_bits(cc.broadcast(comm, mine, size - 1), inputs[-1])


def test_equal_dtypes_that_numpy_numbers_differently(comm):
    """`long` and `longlong` compare equal, so one must not hide the other in a cache."""
    for dtype in (np.int64, np.longlong, np.uint64, np.ulonglong):
        x = np.arange(20_000, dtype=dtype) + comm.rank
        want = comm.size * np.arange(20_000, dtype=dtype) + sum(range(comm.size))
        assert_same(cc.all_reduce(comm, x), want)
