import threading
import time

import numpy as np
import pytest
from support.values import assert_same, counting, reduced

import collectives as cc


def test_collectives_run_in_call_order(comm, lib):
    for length in (3, 50_000):
        x = lib.tensor(counting(comm.rank, length))
        handles = [cc.broadcast(comm, x, async_op=True), cc.all_reduce(comm, x, async_op=True)]
        gathered = cc.all_gather(comm, x, async_op=True)
        cc.all_reduce(comm, x)
        assert all(handle.done() and handle.wait() is x for handle in handles)
        assert_same(lib.numpy(gathered.wait()), np.tile(counting(0, length) * comm.size, comm.size))
        assert_same(lib.numpy(x), counting(0, length) * comm.size**2)


def test_every_collective_has_a_handle(comm, lib):
    x = lib.tensor(counting(comm.rank, 12))
    for call in (cc.reduce_scatter, cc.all_gather, cc.all_to_all, cc.reduce, cc.gather, cc.scatter):
        later, now = call(comm, x, async_op=True), call(comm, x)
        if now is None:
            assert later.wait() is None
        else:
            assert_same(lib.numpy(later.wait()), lib.numpy(now))
    assert cc.barrier(comm, async_op=True).wait() is None
    assert cc.all_reduce(comm, {"n": 2}, async_op=True).wait() == {"n": 2 * comm.size}


def test_it_returns_before_the_others_call_and_ends_without_wait(comm):
    x = counting(comm.rank, 40_000)
    if comm.rank == 0:
        handle = cc.all_reduce(comm, x, async_op=True)
        assert comm.size == 1 or not handle.done()
        for peer in range(1, comm.size):
            cc.send(comm, np.zeros(1), peer)
        for peer in range(1, comm.size):
            cc.recv(comm, peer)  # sent only once the all-reduce has ended there
        handle.wait()
    else:
        cc.recv(comm, 0)
        cc.all_reduce(comm, x)
        cc.send(comm, np.zeros(1), 0)
    assert_same(x, reduced([counting(rank, 40_000) for rank in range(comm.size)], "sum"))


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("call", [cc.broadcast_object, cc.all_gather_object])
def test_an_object_holds_the_result_of_a_queued_collective(comm, lib, call, async_op):
    x = lib.tensor(counting(comm.rank, 5))
    comm._group.queue.submit(time.sleep, 0.01)
    cc.all_reduce(comm, x, async_op=True)
    got = call(comm, [{"x": x}], async_op=async_op)
    got = got.wait() if async_op else got
    held = got[0] if call is cc.broadcast_object else got[-1][0]
    assert_same(lib.numpy(held["x"]), reduced([counting(rank, 5) for rank in range(comm.size)], "sum"))


def test_an_object_without_tensors_is_copied_at_the_call(comm):
    release, names = threading.Event(), ["first"]
    comm._group.queue.submit(release.wait, 0.1)
    handle = cc.all_gather_object(comm, names, async_op=True)
    names.clear()
    release.set()
    assert handle.wait() == [["first"]] * comm.size


def test_a_dropped_handle_still_runs(comm):
    out = np.zeros(30_000)
    cc.all_reduce(comm, np.ones(30_000), out=out, async_op=True)
    comm.sync()
    assert (out == comm.size).all()


def test_threads_may_share_a_communicator(comm):
    """They take turns. Which calls meet is then up to chance, so all make the same one."""
    results = []

    def work():
        results.extend(cc.all_reduce(comm, np.arange(20_000.0) + comm.rank)[-1] for _ in range(10))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [19_999 * comm.size + sum(range(comm.size))] * 30


def test_objects_in_the_background(comm):
    handles = [
        cc.broadcast_object(comm, "ab" * 20_000 + str(comm.rank), comm.size - 1, async_op=True),
        cc.all_gather_object(comm, {"rank": comm.rank}, async_op=True),
    ]
    assert handles[1].wait() == [{"rank": rank} for rank in range(comm.size)]
    assert handles[0].done() and handles[0].wait() == "ab" * 20_000 + str(comm.size - 1)


def test_a_conjugate_view_is_read_when_its_turn_comes(comm):
    torch = pytest.importorskip("torch")
    x = torch.tensor([1 + 2j, 3 - 4j]).conj()
    cc.all_reduce(comm, x, async_op=True)
    cc.all_reduce(comm, x.imag, async_op=True)
    cc.all_reduce(comm, x)
    assert x.tolist() == [comm.size**2 * complex(a, comm.size * b) for a, b in [(1, -2), (3, 4)]]


def test_the_barrier_method_takes_its_turn_too(comm):
    comm._group.queue.submit(time.sleep, 0.01)
    handle = cc.all_reduce(comm, counting(comm.rank, 5).copy(), async_op=True)
    comm.barrier()
    assert handle.done()
    assert_same(handle.wait(), reduced([counting(rank, 5) for rank in range(comm.size)], "sum"))
