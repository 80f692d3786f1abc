"""Messages and collectives of Python objects, and messages to nobody."""

import tracemalloc

import numpy as np
import pytest
from support.paths import assert_expected_path, first_call, on_processes
from support.values import assert_same, counting

import collectives as cc

SLOW_THREADS = 2, 4


def ring(comm):
    return (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


def payload(rank, length):
    """One array has a transposed layout, and one is a strided view."""
    x = counting(rank, (length, 2))
    return {"rank": rank, "arrays": [x, (x + 1).T, (x + 2)[::2], np.arange(3)], "text": "é" * length}


def assert_payload(got, rank, length):
    want = payload(rank, length)
    for array, wanted in zip(got.pop("arrays"), want.pop("arrays"), strict=True):
        assert_same(array, wanted)
        assert array.flags.writeable
    assert got == want


def explode():
    raise ImportError("no module named their_model")


class Unloadable:
    def __reduce__(self):
        return explode, ()


@pytest.mark.parametrize("length", [0, 3, 100_000])
def test_objects_round_a_ring(comm, length):
    dest, source = ring(comm)
    for _ in range(2):
        cc.send_object(comm, payload(comm.rank, length), dest, 7)
        got, status = cc.recv_object(comm, None, None, return_status=True)
        assert_payload(got, source, length)
        assert status == (source, 7)
    cc.barrier(comm)


@pytest.mark.parametrize("receives_first", [False, True])
def test_background_objects_in_any_order(comm, receives_first):
    (dest, source), lengths = ring(comm), [2, 70_000, 90_000]

    def post():
        return [cc.recv_object(comm, source, tag, async_op=True) for tag in (2, 1, 0)]

    receives = post() if receives_first else []
    sends = [
        cc.send_object(comm, payload(comm.rank, n), dest, tag, async_op=True) for tag, n in enumerate(lengths)
    ]
    receives = receives or post()
    waiting = receives + sends
    while waiting:
        assert waiting.pop(cc.wait_any(waiting)).done()
    for got, length in zip(cc.wait_all(receives), reversed(lengths), strict=True):
        assert_payload(got, source, length)
    assert cc.wait_all(sends) == [None] * 3


def test_long_arrays_are_not_copied_into_the_pickle(comm):
    if not on_processes(comm) or comm.size == 1:
        pytest.skip("the ranks must not share a heap")
    arrays = [counting(0, 1 << 20), counting(1, 1 << 20)]
    if comm.rank == 0:
        tracemalloc.start()
        cc.send_object(comm, arrays, 1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < arrays[0].nbytes / 4
    elif comm.rank == 1:
        assert_same(np.array(cc.recv_object(comm, 0)), arrays)


def test_the_wrong_kind_of_receive_leaves_the_message(comm):
    dest, source = ring(comm)
    for options in ({}, {"async_op": True}):

        def call(receive, options=options, **more):
            result = receive(comm, source, **options, **more)
            return result.wait() if options else result

        for obj in ("text", np.zeros(100_000)):
            sent = cc.send_object(comm, obj, dest, async_op=True)
            for out in (None, np.zeros(19, np.uint8), [np.zeros(1)]):
                with pytest.raises(cc.MismatchError, match=r"sent an object.*still there: use recv_object"):
                    call(cc.recv, out=out)
            assert np.array_equal(call(cc.recv_object), obj)
            sent.wait()
        for x in (np.arange(3, dtype=np.uint8), [1.5]):
            cc.send(comm, x, dest)
            with pytest.raises(cc.MismatchError, match=r"recv_object: .*expects an object.*use recv$"):
                call(cc.recv_object)
            with pytest.raises(cc.MismatchError, match="other leaves"):
                call(cc.recv, out=[np.zeros(3)])
            assert np.array_equal(call(cc.recv), x)


def test_tensors_in_a_container_are_not_pickled(comm):
    class Unpicklable(np.ndarray):
        def __reduce_ex__(self, protocol):
            raise AssertionError("a tensor was pickled")

    dest, source = ring(comm)
    x = {"a": counting(comm.rank, 12).view(Unpicklable)}
    assert_same(cc.send_recv(comm, x, dest, source)["a"], counting(source, 12))
    assert_same(cc.scatter(comm, x)["a"], np.array_split(counting(0, 12), comm.size)[comm.rank])


def test_an_object_that_cannot_be_unpickled(comm):
    dest, source = ring(comm)
    calls = {
        "blocking": lambda: cc.recv_object(comm, source),
        "with a deadline": lambda: cc.recv_object(comm, source, timeout=60),
        "in the background": lambda: cc.recv_object(comm, source, async_op=True).wait(),
    }
    for call in calls.values():
        for rest in (None, np.zeros(100_000)):
            cc.send_object(comm, [Unloadable(), rest], dest)
            with pytest.raises(ImportError, match=rf"(?s)their_model.*from rank {source}"):
                call()
    items = [Unloadable(), *range(1, comm.size)]
    for call, on_others in ((cc.scatter_object, comm.rank), (cc.gather_object, None)):
        if comm.rank == 0:
            with pytest.raises(ImportError, match="from rank 0"):
                call(comm, items)
        else:
            assert call(comm, items) == on_others
    comm.sync()
    assert cc.all_reduce(comm, 1) == comm.size


def interrupt():
    raise KeyboardInterrupt


class Interrupting:
    def __reduce__(self):
        return interrupt, ()


def test_an_interrupt_while_unpickling_fails_the_communicator(comm):
    def exchange(comm):
        dest, source = ring(comm)
        cc.send_object(comm, Interrupting(), dest)
        cc.recv_object(comm, source)

    for call in (exchange, lambda comm: cc.all_gather_object(comm, Interrupting())):
        other = comm.split(0)
        cc.barrier(comm)
        with pytest.raises((KeyboardInterrupt, cc.PeerLostError)):
            call(other)
        with pytest.raises(cc.DistributedError, match="KeyboardInterrupt"):
            cc.barrier(other)


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("length", [1, 50_000])
def test_gather_and_scatter(comm, length, async_op):
    def call(function, obj):
        result = function(comm, obj, root, async_op=async_op)
        return result.wait() if async_op else result

    root = comm.size - 1
    gathered = call(cc.gather_object, payload(comm.rank, length * comm.rank))
    assert (gathered is None) == (comm.rank != root)
    assert_payload(call(cc.scatter_object, gathered), comm.rank, length * comm.rank)
    assert call(cc.scatter_object, range(comm.size)) == comm.rank


def test_bad_objects_on_one_rank_stop_all(comm):
    mistakes = {
        "obj cannot be pickled": lambda: cc.gather_object(comm, comm.rank or (lambda: 0), comm.size - 1),
        r"objs\[0\] cannot be pickled": lambda: cc.scatter_object(comm, [lambda: 0] * comm.size),
        f"not {comm.size + 1} items": lambda: cc.scatter_object(comm, [0] * (comm.size + 1)),
        "not NoneType": lambda: cc.scatter_object(comm, None),
        "use scatter_object": lambda: cc.scatter(comm, list(range(comm.size))),
    }
    for words, mistake in mistakes.items():
        with pytest.raises(cc.MismatchError if comm.rank else cc.UsageError, match=words):
            mistake()
    assert cc.all_reduce(comm, 1) == comm.size


def test_nobody(comm):
    out, nobody = np.ones(2), cc.NO_RANK
    assert cc.send(comm, out, nobody) is cc.send_object(comm, 1, nobody) is None
    assert cc.recv(comm, nobody) is cc.recv_object(comm, nobody) is cc.poll(comm, nobody) is None
    assert cc.recv(comm, nobody, out=out) is cc.send_recv(comm, out, nobody, nobody, out=out) is out
    assert cc.recv(comm, nobody, 3, return_status=True) == (None, (nobody, 3))
    assert cc.probe(comm, nobody, 3) == (nobody, 3)
    handles = [cc.send(comm, out, nobody, async_op=True), cc.recv(comm, nobody, out=out, async_op=True)]
    assert cc.wait_any(handles) == 0 and cc.wait_all(handles)[1] is out
    with pytest.raises(cc.UsageError, match=r"root must be .*not NO_RANK"):
        cc.broadcast(comm, out, nobody)

    dest = comm.rank + 1 if comm.rank + 1 < comm.size else nobody
    shifted = cc.send_recv(comm, out * comm.rank, dest, comm.rank - 1 if comm.rank else nobody, out=out)
    assert shifted.tolist() == [comm.rank - 1 if comm.rank else 1] * 2


def test_short_objects_take_the_fast_path(comm):
    if comm.size == 1:
        pytest.skip("a rank's messages to itself are always Python's")
    dest, source = ring(comm)

    def calls():
        cc.send_object(comm, {"task": comm.rank}, dest)
        assert cc.recv_object(comm, source) == {"task": source}
        assert cc.scatter_object(comm, cc.gather_object(comm, str(comm.rank))) == str(comm.rank)

    general = {"send_pieces", "receive", "_gather_object", "_scatter_object"}
    assert_expected_path(comm, calls, watch=lambda: first_call(lambda frame: frame.f_code.co_name in general))
