"""`testing.run`: results, the choice of the error to raise, and its deadline."""

import threading
import time

import numpy as np
import pytest

import collectives as cc


@pytest.fixture
def never():
    """Blocks threads until the test is over."""
    event = threading.Event()
    yield event
    event.set()


def test_results_come_in_rank_order_and_init_gives_the_threads_rank():
    def main(comm):
        with cc.init() as own:
            return comm.rank, own.rank, cc.all_reduce(own, 10**comm.rank)

    assert cc.testing.run(3, main) == [(0, 0, 111), (1, 1, 111), (2, 2, 111)]
    assert cc.init().size == 1


@pytest.mark.parametrize("error", [KeyError("cause"), SystemExit(3), AssertionError("cause")])
def test_the_cause_is_raised_rather_than_its_echoes(error):
    def main(comm):
        if comm.rank == 2:
            raise error
        cc.barrier(comm)

    with pytest.raises(type(error)) as caught:
        cc.testing.run(4, main)
    assert caught.value is error
    assert error.__notes__ == ["(raised on rank 2 of 4)"]


def test_a_usage_error_is_raised_rather_than_the_mismatch():
    with pytest.raises(cc.UsageError, match="total"):
        cc.testing.run(3, lambda comm: cc.all_reduce(comm, np.ones(2), "total" if comm.rank == 1 else "sum"))


@pytest.mark.parametrize("again", [False, True])
def test_a_rank_that_returns_early_is_named(again):
    def main(comm):
        if again:
            comm.close()
        if comm.rank != 1:
            cc.barrier(cc.init() if again else comm)

    with pytest.raises(cc.PeerLostError, match="rank 1 has exited"):
        cc.testing.run(3, main)


def test_the_deadline_holds_for_communicators_made_inside():
    with pytest.raises(cc.CollectiveTimeoutError, match=r"recv from rank .*within 0\.5 s"):
        cc.testing.run(2, lambda comm: cc.recv(cc.init(), 1 - comm.rank), timeout=0.5)


@pytest.mark.parametrize("stuck", [[0, 1, 2], [1]])
def test_ranks_stuck_outside_any_call_are_named(never, stuck):
    with pytest.raises(cc.CollectiveTimeoutError, match=r"testing\.run") as caught:
        cc.testing.run(3, lambda comm: comm.rank in stuck and never.wait(), timeout=0.5)
    assert caught.value.missing_ranks == stuck


def test_ranks_that_keep_communicating_may_outlast_the_deadline():
    def main(comm):
        for _ in range(200 * (comm.rank > 0)):
            time.sleep(0.01)
            cc.send_recv(comm, np.ones(1), 3 - comm.rank, 3 - comm.rank)
        return comm.rank

    assert cc.testing.run(3, main, timeout=0.7) == [0, 1, 2]


def test_threads_that_still_wait_end_with_the_run():
    threads = []

    def main(comm):
        threads.append(threading.current_thread())
        cc.barrier(comm)
        if comm.rank == 0:
            raise KeyError("cause")
        cc.recv(comm, 3 - comm.rank)

    with pytest.raises(KeyError):
        cc.testing.run(3, main, timeout=None)
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()


@pytest.mark.parametrize("arguments", [(0, print), (2.0, print), (2, None), (2, print, -1)])
def test_bad_arguments(arguments):
    with pytest.raises(cc.UsageError, match=r"testing\.run: \w+ must be"):
        cc.testing.run(*arguments)
