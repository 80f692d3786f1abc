"""Stream order, waiting and buffer lifetime. test_gpu_jobs.py runs these on the ranks of a job."""

import time
import weakref
from functools import cache
from types import SimpleNamespace

import cupy
import numpy as np
import pytest
import standin
from stream_tools import eventually, new_stream
from support.paths import NETWORK
from support.values import ALGORITHMS, assert_same, counting, reduced

import collectives as cc
from collectives._arrays import wrap
from collectives.comm._cuda.buffer import GpuBuffer
from collectives.comm._cuda.streams import foreign_stream


def total(comm, shape, dtype="float64", op="sum"):
    return reduced([counting(rank, shape, dtype) for rank in range(comm.size)], op)


@cache
def lasting_streams():
    """torch never destroys its streams."""
    return new_stream(), new_stream()


def ready(array):
    result = cupy.asarray(array)
    cupy.cuda.runtime.deviceSynchronize()
    return result


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_collectives_return_while_the_stream_stands_still(comm, algorithm):
    shape, rank = (comm.size * 5 + 1, 4), comm.rank
    given = ready(counting(rank, shape))
    short, tree = ready(counting(rank, shape, "int16")), [ready(counting(rank, n)) for n in (3, 5)]
    with new_stream() as stream:
        with standin.hold(stream):
            x = given.copy()  # it has not happened yet, so work on any other stream would miss it
            part = cc.reduce_scatter(comm, x, "max", algorithm=algorithm)
            joined = cc.all_gather(comm, part, algorithm=algorithm)
            swapped = cc.all_to_all(comm, x)
            cc.all_reduce(comm, x[:, 1], "mean", algorithm=algorithm)
            cc.broadcast(comm, x[:, 2], algorithm=algorithm)
            cc.all_reduce(comm, [short, *tree], algorithm=algorithm, async_op=True).wait()
            assert not stream.done
        assert_same(joined.get(), total(comm, shape, op="max"))
        rows = [np.array_split(counting(peer, shape), comm.size)[rank] for peer in range(comm.size)]
        assert_same(swapped.get(), np.concatenate(rows))
        assert_same(x.get()[:, 1], total(comm, shape, op="mean")[:, 1])
        assert_same(x.get()[:, 2], counting(0, shape)[:, 2])
        assert_same(short.get(), total(comm, shape, "int16"))
        assert_same(tree[1].get(), total(comm, 5))
    assert comm.stats()["paths"]["staged"] == 0


def test_background_work_uses_the_stream_of_the_call(comm):
    x = ready(counting(comm.rank, (comm.size, 3)))
    with new_stream() as stream:
        with standin.hold(cupy.cuda.Stream.null):
            row = cc.scatter(comm, None if comm.rank else x, async_op=True).wait()
            assert_same(row.get()[0], counting(0, (comm.size, 3))[comm.rank])
            assert_same(cc.all_reduce(comm, x, async_op=True).wait().get(), total(comm, x.shape))
        stream.synchronize()


def test_a_stream_that_was_chosen_with_use_stays_current(comm):
    x, stream = ready(counting(comm.rank, 4)), new_stream()
    stream.use()
    try:
        joined = cc.all_gather(comm, cc.all_reduce(comm, x, "mean"), async_op=True).wait()
        assert cupy.cuda.get_current_stream().ptr == stream.ptr
        assert_same(joined.get(), np.tile(total(comm, 4, op="mean"), comm.size))
    finally:
        cupy.cuda.Stream.null.use()


def test_results_reach_a_given_out_without_the_host(comm):
    x, outs = ready(counting(comm.rank, 4)), [ready(np.zeros(4)) for _ in range(2)]
    with standin.hold(cupy.cuda.get_current_stream(), 10):
        cc.all_reduce(comm, {"a": x}, out={"a": outs[0]})
        cc.broadcast(comm, x, out=outs[1])
    assert_same(outs[0].get(), total(comm, 4))
    assert_same(outs[1].get(), counting(0, 4))
    assert comm.stats()["paths"]["staged"] == 0


def test_the_per_thread_stream_is_followed_from_the_background(comm):
    given = ready(counting(comm.rank, 9))
    with cupy.cuda.Stream.ptds as stream:
        with standin.hold(stream):
            x = given.copy()
            cc.all_reduce(comm, x, async_op=True).wait()
            time.sleep(0.02)
        assert_same(x.get(), total(comm, 9))


def test_buffers_on_two_libraries_streams_take_turns(comm):
    """As when x is a torch tensor and out a CuPy array."""
    streams, given = lasting_streams(), ready(counting(comm.rank, 9))
    arrays = [ready(np.zeros(9)), ready(np.zeros(9))]
    ours = [foreign_stream(given.device.id, stream.ptr) for stream in streams]
    dtype = cc.comm._base.dtypes.DTYPES["float64"]
    source, target = (GpuBuffer(a, a.data.ptr, 9, dtype, on) for a, on in zip(arrays, ours, strict=True))
    assert (source.device, source.stream) == (comm.device, streams[0].ptr)
    for algorithm in (None, "ring"):
        with streams[0], standin.hold(streams[0]):
            cupy.copyto(arrays[0], given)
            comm.all_reduce(source, target, cc.ReduceOp.SUM, algorithm)
            arrays[0].fill(0)
            time.sleep(0.02)
        assert_same(arrays[1].get(stream=streams[1]), total(comm, 9))


def test_an_array_of_the_calls_stream_may_be_dropped_at_once(comm):
    with new_stream() as stream:
        x, out = ready(counting(comm.rank, (50, 2))), ready(np.zeros(50))
        y = ready(counting(comm.rank, 50))
        with standin.hold(stream):
            cc.all_reduce(comm, x[:, 0], out=out)
            joined = cc.all_gather(comm, y)
            alive = [weakref.ref(x), weakref.ref(y)]
            del x, y
            assert [ref() for ref in alive] == [None, None]
        assert_same(out.get(), total(comm, (50, 2))[:, 0])
        assert_same(joined.get(), np.concatenate([counting(rank, 50) for rank in range(comm.size)]))


def test_communicators_enqueue_in_call_order(comm):
    """Left to their threads, even ranks would enqueue on `comm` first, and odd ranks on `other`."""

    def all_reduce_after(delay, each, buffer):
        time.sleep(delay)
        each.all_reduce(buffer, buffer, cc.ReduceOp.SUM)

    with comm.split(0) as other:
        x, y = ready(counting(comm.rank, 7)), ready(counting(comm.rank, 9))
        jobs = [
            each._group.queue.submit(all_reduce_after, delay, each, wrap(array).read(True))
            for each, array, delay in [(comm, x, comm.rank % 2 / 10), (other, y, (1 - comm.rank % 2) / 10)]
        ]
        for job in jobs:
            job.result()
        other.sync()
        assert_same(x.get(), total(comm, 7))
        assert_same(y.get(), total(comm, 9))


def test_communicators_on_two_streams_run_in_one_order(comm):
    x, y = ready(counting(comm.rank, 7)), ready(counting(comm.rank, 9))
    first, second = new_stream(), new_stream()
    with comm.split(0) as other:
        with standin.hold(first):
            with first:
                cc.all_reduce(comm, x)
            with second:
                cc.all_reduce(other, y)
            time.sleep(0.05)
            assert not second.done
        other.sync()
        assert first.done
        assert_same(y.get(), total(comm, 9))


def test_a_tensor_on_another_gpu_is_refused(comm):
    x = ready(counting(comm.rank, 4))
    with cupy.cuda.Device(7):
        stray = ready(counting(comm.rank, 4))
    words = f"on cuda:7, but this rank's communicator is on {'cuda:0' if comm.rank else comm.device}"
    with pytest.raises(cc.MismatchError if comm.rank else cc.UsageError, match=words):
        cc.all_reduce(comm, x if comm.rank else stray)
    for call in (lambda: cc.send(comm, stray, 0), lambda: cc.recv(comm, 0, out=stray)):
        with pytest.raises(cc.UsageError, match="on cuda:7"):
            call()
    with cupy.cuda.Device(7):  # the current GPU does not matter
        cc.all_reduce(comm, x, "mean")
        assert cupy.cuda.Device().id == 7
    assert_same(x.get(), total(comm, 4, op="mean"))


@pytest.mark.parametrize("count", [5, 50_000])
def test_ranks_may_mix_host_and_gpu_tensors(comm, count):
    for on_gpu in (comm.rank == 0, comm.rank != 0):
        make = cupy.asarray if on_gpu else np.array
        x = make(counting(comm.rank, count))
        joined = cc.all_gather(comm, x)
        assert type(joined) is type(x)
        assert_same(cupy.asnumpy(joined), np.concatenate([counting(r, count) for r in range(comm.size)]))
        assert_same(cupy.asnumpy(cc.all_reduce(comm, x)), total(comm, count))
        assert_same(cupy.asnumpy(cc.broadcast(comm, make(counting(comm.rank, count)))), counting(0, count))
    assert comm.stats()["paths"]["nccl"] == 0 < comm.stats()["paths"]["staged"]


def test_staging_reuses_pinned_memory(comm):
    def pool():
        return SimpleNamespace(**comm.stats()["pool"])

    with cc.init(NETWORK) as staged:
        x = ready(counting(comm.rank, 30_001))
        for repeat in range(3):
            eventually(lambda: pool().in_use_by_kind["pinned"] == 0)
            before = pool()
            cc.all_reduce(staged, x, "max")
            assert repeat == 0 or (pool().misses, pool().hits) == (before.misses, before.hits + 1)
        assert_same(x.get(), total(comm, 30_001, op="max"))
        assert staged.stats()["paths"]["staged"] == 3


def test_the_host_communicator_starts_nccl_when_it_first_needs_it(comm):
    x = ready(counting(comm.rank, (1, 3)))  # so that most ranks have nothing to move
    assert comm.host._group.engines._watchdog is None
    joined = cc.gather(comm.host, x if comm.local_rank == 1 else x[:0])
    if comm.local_rank == 0 < comm.local_size - 1:
        assert_same(joined.get(), counting(comm._group.ranks.neighbours[1], (1, 3)))
        assert comm.host.stats()["paths"]["nccl"] == 1


def test_nan_and_large_halves_survive_by_default(comm):
    x = ready(np.where(np.arange(comm.size + 1) == comm.rank, np.nan, comm.rank))
    assert_same(cc.all_reduce(comm, x, "max").get(), [np.nan] * comm.size + [comm.size - 1])
    halves = np.array([60000, 2**-24], np.float16)
    assert_same(cc.all_reduce(comm, ready(halves), "mean").get(), halves)
