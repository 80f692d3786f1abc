"""Results. Every dtype and op costs CuPy a compilation, so this takes one of each kind."""

import numpy as np
from support.values import DTYPES, assert_same, counting, random, reduced

import collectives as cc

REDUCTIONS = [
    *[("float32", op) for op in ("sum", "mean", "max")],
    *[(dtype, "mean") for dtype in ("float16", "bfloat16", "complex64")],
    *[(dtype, "sum") for dtype in ("int64", "int16", "float8_e5m2")],
    ("bool", "max"),
]


def test_reductions(comm, kit):
    for dtype, op in REDUCTIONS:
        inputs = [random(rank, (1001,), dtype, exact=True) for rank in range(comm.size)]
        x, out, want = kit.array(inputs[comm.rank]), kit.zeros(1001, dtype), reduced(inputs, op)
        for got in cc.all_reduce(comm, x, op, out=out), cc.all_reduce(comm, x, op):
            wide = [array.astype(np.complex128) for array in (kit.numpy(got), want)]
            np.testing.assert_allclose(*wide, rtol=1e-6, err_msg=f"{op} of {dtype}")


def test_every_dtype_moves(comm, kit):
    for dtype in DTYPES:
        inputs = [random(rank, (3, 5), dtype) for rank in range(comm.size)]
        assert_same(kit.numpy(cc.all_gather(comm, kit.array(inputs[comm.rank]))), np.concatenate(inputs))


def test_each_collective_when_short_and_long(comm, kit):
    rank, size = comm.rank, comm.size
    for rows in (3, 500_001):
        inputs = [counting(peer, (rows, 2)) for peer in range(size)]
        x, total = kit.array(inputs[rank]), reduced(inputs, "sum")
        mine = [np.array_split(each, size)[rank] for each in (total, *inputs)]
        assert_same(kit.numpy(cc.reduce_scatter(comm, x)), mine[0])
        assert_same(kit.numpy(cc.all_to_all(comm, x)), np.concatenate(mine[1:]))
        assert_same(kit.numpy(cc.scatter(comm, None if rank else x)), mine[1])
        assert_same(kit.numpy(cc.all_gather(comm, x)), np.concatenate(inputs))
        assert_same(kit.numpy(cc.send_recv(comm, x, (rank + 1) % size, (rank - 1) % size)), inputs[rank - 1])
        assert_same(kit.numpy(cc.all_reduce(comm, kit.array(inputs[rank]), algorithm="ring")), total)
        assert_same(kit.numpy(cc.broadcast(comm, x, size - 1)), inputs[-1])


def test_strided_tensors_and_containers(comm, kit):
    inputs = [counting(rank, (7, 3)) for rank in range(comm.size)]
    x, y, total = kit.array(inputs[comm.rank]), kit.array(inputs[comm.rank]), reduced(inputs, "sum")
    cc.all_reduce(comm, {"column": x[:, 1], "whole": y})
    assert_same(kit.numpy(x), np.where([False, True, False], total, inputs[comm.rank]))
    assert_same(kit.numpy(y), total)
