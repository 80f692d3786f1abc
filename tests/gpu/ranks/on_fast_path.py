"""Which calls on GPU tensors take the fast path. test_gpu_jobs.py runs these on the ranks of a job."""

import gc
import weakref

import cupy
import numpy as np
import pytest
from support.paths import takes
from support.values import assert_same, counting, reduced

import collectives as cc


def on_each_rank(comm, shape, dtype="float64"):
    return [counting(rank, shape, dtype) for rank in range(comm.size)]


@pytest.mark.parametrize("op", ["sum", "mean", "max"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("shape", [(), (0, 2), (7, 2)])
def test_all_reduce(comm, shape, dtype, op):
    inputs = on_each_rank(comm, shape, dtype)
    x, out = cupy.asarray(inputs[comm.rank]), cupy.zeros(shape, dtype)
    with takes(True):
        assert cc.all_reduce(comm, x, op, out=out) is out
        assert cc.all_reduce(comm, x, op) is x
    for result in (x, out):
        assert_same(result.get(), reduced(inputs, op))
    assert comm.stats()["operations"]["all_reduce"]["bytes"] == 2 * x.nbytes


def test_calls_with_equal_parts(comm):
    inputs = on_each_rank(comm, (2 * comm.size, 3))
    x, mine = cupy.asarray(inputs[comm.rank]), slice(2 * comm.rank, 2 * comm.rank + 2)
    with takes(True):
        joined, part, swapped = cc.all_gather(comm, x), cc.reduce_scatter(comm, x), cc.all_to_all(comm, x)
        cc.broadcast(comm, x[:, 1], comm.size - 1)
    assert_same(joined.get(), np.concatenate(inputs))
    assert_same(part.get(), reduced(inputs, "sum")[mine])
    assert_same(swapped.get(), np.concatenate([each[mine] for each in inputs]))
    assert_same(x.get()[:, 1], inputs[-1][:, 1])
    assert_same(x.get()[:, ::2], inputs[comm.rank][:, ::2])
    assert comm.stats()["operations"]["all_gather"]["bytes"] == joined.nbytes
    assert comm.stats()["paths"]["nccl"] == 4


@pytest.mark.parametrize("shift", [0, 1], ids=["in its place", "elsewhere"])
def test_a_share_that_lies_in_the_whole(comm, shift):
    inputs, place = on_each_rank(comm, (comm.size, 4)), (comm.rank + shift) % comm.size
    whole, total = cupy.asarray(inputs[comm.rank]), reduced(inputs, "sum")
    with takes(True):
        share = cc.reduce_scatter(comm, whole, out=whole[place : place + 1])
        cc.all_gather(comm, share, out=whole)
        cc.all_to_all(comm, whole, out=whole)
    assert_same(whole.get(), np.stack([total[comm.rank]] * comm.size))


def test_unequal_parts_take_the_general_path(comm):
    inputs = [counting(rank, rank + 1) for rank in range(comm.size)]
    with takes(False):
        joined = cc.all_gather(comm, cupy.asarray(inputs[comm.rank]))
    assert_same(joined.get(), np.concatenate(inputs))
    inputs = on_each_rank(comm, comm.size + 1)
    with takes(False):
        part = cc.reduce_scatter(comm, cupy.asarray(inputs[comm.rank]))
    assert_same(part.get(), np.array_split(reduced(inputs, "sum"), comm.size)[comm.rank])


@pytest.mark.parametrize(
    ("shape", "dtype", "op", "words"),
    [
        ((3, 2), "float64", "sum", "shape"),
        ((2, 3), "int64", "sum", "dtype"),
        ((2, 3), "float64", "prod", "op"),
    ],
)
def test_ranks_that_differ_in_a_known_kind_of_call_are_named(comm, shape, dtype, op, words):
    usual, odd = counting(0, (2, 3)), counting(0, shape, dtype)
    cc.all_reduce(comm, cupy.asarray(usual))
    cc.all_reduce(comm, cupy.asarray(odd), op)
    mine = odd if comm.rank == 1 else usual
    x = cupy.asarray(mine)
    with pytest.raises(cc.MismatchError, match=f"disagree on the {words}"):
        cc.all_reduce(comm, x, op if comm.rank == 1 else "sum")
    assert_same(x.get(), mine)


def test_a_wrong_out_of_a_known_kind_of_call_is_refused(comm):
    x = cupy.asarray(counting(comm.rank, 4))
    cc.all_gather(comm, x, out=cupy.zeros(4 * comm.size))
    for out in (cupy.zeros(4 * comm.size + 1), cupy.zeros(4 * comm.size, "int64")):
        with pytest.raises(cc.UsageError, match="out "):
            cc.all_gather(comm, x, out=out)
    on_host = cc.all_gather(comm, x, out=np.zeros(4 * comm.size))
    assert_same(on_host, np.concatenate(on_each_rank(comm, 4)))


def test_recipes_do_not_keep_their_communicator(comm):
    with comm.split(0) as other:
        cc.all_reduce(other, cupy.zeros(3))
        queue = weakref.ref(other._group.queue)
    del other
    for _ in range(1000):
        cc.init("nccl").close()  # which lets go of what earlier communicators have finished with
        gc.collect()
        if cc.all_reduce(comm, queue() is None, "min"):
            return
    pytest.fail("the communicator is still alive")


def test_a_container_is_not_asked_for_a_dtype(comm):
    class ByAttribute(dict):
        __getattr__ = dict.__getitem__

    assert_same(cc.all_reduce(comm, ByAttribute(a=np.ones(2))).a, np.full(2, float(comm.size)))
