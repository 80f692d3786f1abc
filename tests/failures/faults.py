"""Faults that ranks catch and survive, so that one job can go through them all, on any back end.

Each takes a communicator of four ranks, which stays healthy, and breaks new ones.
"""

import gc
import sys
import time
import traceback
from contextlib import contextmanager

import numpy as np

import collectives as cc

FAULTS = {}
LARGE = 1 << 19  # float64s: 4 MiB
SHORT = 0.5  # seconds


def fault(function):
    FAULTS[function.__name__] = function
    return function


@contextmanager
def raises(kind, *phrases):
    caught = []
    try:
        yield caught
    except kind as error:
        text = "\n".join([str(error), *getattr(error, "__notes__", ())])
        assert all(phrase in text for phrase in phrases), f"{phrases} not in {text!r}"
        caught.append(error)
    else:
        raise AssertionError(f"no {kind.__name__}")


def data(comm, count=8):
    return np.arange(count) * 8.0 + comm.rank


def hasty(comm):
    """A communicator with a short deadline, which its start-up on a busy machine is spared."""
    new = cc.init()
    new._group.timeout = SHORT
    cc.barrier(comm)
    return new


COLLECTIVES = {
    "all_reduce": lambda comm: cc.all_reduce(comm, data(comm)),
    "all_reduce large": lambda comm: cc.all_reduce(comm, data(comm, LARGE)),
    "all_reduce ring": lambda comm: cc.all_reduce(comm, data(comm, 50_000), algorithm="ring"),
    "all_reduce native": lambda comm: cc.all_reduce(comm, data(comm), algorithm="native"),
    "all_reduce container": lambda comm: cc.all_reduce(comm, {"a": data(comm), "b": 1.5}),
    "all_reduce async": lambda comm: cc.all_reduce(comm, data(comm), async_op=True).wait(),
    "broadcast": lambda comm: cc.broadcast(comm, data(comm)),
    "reduce_scatter": lambda comm: cc.reduce_scatter(comm, data(comm)),
    "all_gather": lambda comm: cc.all_gather(comm, data(comm)),
    "all_to_all": lambda comm: cc.all_to_all(comm, data(comm)),
    "reduce": lambda comm: cc.reduce(comm, data(comm)),
    "gather": lambda comm: cc.gather(comm, data(comm)),
    "scatter": lambda comm: cc.scatter(comm, None if comm.rank else data(comm)),
    "barrier": cc.barrier,
    "broadcast_object": lambda comm: cc.broadcast_object(comm, "text"),
    "all_gather_object": lambda comm: cc.all_gather_object(comm, comm.rank),
    "shared_zeros": lambda comm: cc.shared_zeros(comm, 8, np.float32),
    "split": lambda comm: comm.split(0),
}


@fault
def every_collective_names_a_rank_that_closed(comm):
    for name, call in COLLECTIVES.items():
        with cc.init() as new:
            if comm.rank != 1:
                with raises(cc.PeerLostError, name.split()[0], "rank 1 has closed"):
                    call(new)


@fault
def messages_name_a_rank_that_closed(comm):
    calls = [
        lambda new: cc.recv(new, 1),
        lambda new: cc.probe(new, 1),
        lambda new: cc.send_recv(new, data(comm, LARGE), 1, 1),
        lambda new: [cc.send(new, data(comm, LARGE), 1) for _ in iter(int, 1)],
    ]
    for call in calls:
        with cc.init() as new:
            if comm.rank != 1:
                with raises(cc.PeerLostError, "rank 1 has closed"):
                    call(new)


@fault
def a_probe_of_any_rank_lasts_while_one_is_left(comm):
    with cc.init() as new:
        if comm.rank == 3:
            time.sleep(0.3)
            cc.send(new, data(comm), 0, tag=7)
        if comm.rank == 0:
            assert cc.probe(new) == (3, 7)
            cc.recv(new, 3, 7)
            with raises(cc.PeerLostError, "ranks 1-3 have closed"):
                cc.probe(new)


@fault
def deadlines_name_the_missing_ranks(comm):
    for name, absent in [("all_reduce", [1, 3]), ("all_gather_object", [0]), ("all_reduce async", [2, 3])]:
        with hasty(comm) as new:
            if comm.rank not in absent:
                with raises(cc.CollectiveTimeoutError, name.split()[0], "did not arrive") as caught:
                    COLLECTIVES[name](new)
                assert caught[0].missing_ranks == absent, caught
                assert isinstance(caught[0], TimeoutError)
            cc.barrier(comm)


@fault
def one_ranks_deadline_frees_the_others(comm):
    with cc.init(timeout=None) as new:
        cc.barrier(comm)
        if comm.rank != 3:
            with raises(cc.CollectiveTimeoutError) as caught:
                cc.barrier(new, timeout=2 * SHORT if comm.rank == 2 else None)
            assert caught[0].missing_ranks == [3], caught
        cc.barrier(comm)
        if comm.rank == 3:  # it comes too late, and can finish at most the call that the others had begun
            with raises(cc.PeerLostError, "gave up", "rank 3 did not arrive"):
                cc.barrier(new)
                cc.barrier(new)


@fault
def a_failed_communicator_fails_fast_and_leaves_tensors_alone(comm):
    with hasty(comm) as new:
        if comm.rank == 0:
            x = data(comm)
            with raises(cc.CollectiveTimeoutError):
                cc.all_reduce(new, x)
            assert (x == data(comm)).all()
            for call in [*COLLECTIVES.values(), lambda new: cc.send(new, x, 1), lambda new: cc.recv(new, 1)]:
                with raises(cc.CollectiveTimeoutError, "has failed", "all_reduce (collective #1)") as caught:
                    call(new)
                assert caught[0].missing_ranks == [1, 2, 3]
        cc.barrier(comm)


@fault
def a_deadlock_between_communicators_says_where_the_others_wait(comm):
    with hasty(comm) as new:
        if comm.rank == 0:
            with raises(cc.CollectiveTimeoutError, "Rank 1 is waiting in recv from rank 0 (tag 9)"):
                cc.barrier(new, timeout=2 * SHORT)
            cc.send(comm, data(comm), 1, tag=9)
        if comm.rank == 1:
            cc.recv(comm, 0, tag=9)
        cc.barrier(comm)


@fault
def a_failure_stays_inside_its_sub_communicator(comm):
    with comm.split(comm.rank // 2, key=-comm.rank) as pair:
        if comm.rank < 2:
            assert cc.all_reduce(pair, comm.rank + 1) == 3
        elif comm.rank == 2:
            with raises(cc.PeerLostError, "rank 0 has closed"):
                cc.barrier(pair)
    assert cc.all_reduce(comm, comm.rank) == 6


@fault
def leaving_a_with_block_by_an_exception_waits_for_nobody(comm):
    if comm.rank == 1:
        with raises(KeyError), cc.init(timeout=None) as new:
            handle = cc.all_reduce(new, data(comm), async_op=True)
            raise KeyError("the cause")
        with raises(cc.DistributedError):
            handle.wait()
        cc.barrier(comm)
    else:
        with cc.init(timeout=None) as new:
            cc.barrier(comm)
            with raises(cc.PeerLostError, "rank 1", "KeyError: 'the cause'"):
                cc.recv(new, 1)


@fault
def a_dropped_communicator_counts_as_closed(comm):
    new = cc.init()
    if comm.rank == 2:
        del new
        gc.collect()
    else:
        with raises(cc.PeerLostError, "rank 2 dropped"):
            cc.barrier(new)
    cc.barrier(comm)


@fault
def a_closed_communicator_refuses_calls(comm):
    new = cc.init()
    new.close()
    new.close()
    for call in [*COLLECTIVES.values(), lambda new: cc.send(new, data(comm), 0), lambda new: cc.recv(new, 0)]:
        with raises(cc.UsageError, "closed"):
            call(new)


@fault
def head_to_head_sends_both_arrive(comm):
    peer = comm.rank ^ 1
    for tag in (1, 2):
        cc.send(comm, data(comm, LARGE) * tag, peer, tag)
    for tag in (2, 1):
        assert (cc.recv(comm, peer, tag) == (np.arange(LARGE) * 8.0 + peer) * tag).all()


@fault
def messages_outlive_their_senders_close(comm):
    with cc.init() as new:
        if comm.rank == 1:
            for count in (3, LARGE):
                cc.send(new, data(comm, count), 0)
            new.close()
        cc.barrier(comm)
        if comm.rank == 0:
            for count in (3, LARGE):
                assert (cc.recv(new, 1) == np.arange(count) * 8.0 + 1).all()
            with raises(cc.PeerLostError, "rank 1 has closed"):
                cc.recv(new, 1)


@fault
def unreceived_messages_reach_no_later_communicator(comm):
    after, before = (comm.rank + 1) % 4, (comm.rank - 1) % 4
    for turn in range(6):
        with cc.init() as new:
            cc.send(new, np.array([turn, comm.rank]), after)
            assert cc.recv(new, before).tolist() == [turn, before]
            for count in (3, 2000, LARGE // 8):
                cc.send(new, data(comm, count), after)
            cc.barrier(new)


@fault
def a_send_that_failed_never_delivers_later_contents(comm):
    with hasty(comm) as new:
        x = data(comm, LARGE)
        if comm.rank == 1:
            try:
                cc.send(new, x, 0)
            except cc.CollectiveTimeoutError as error:
                assert error.missing_ranks == [0]
            x[:] = -1
        if comm.rank == 0:
            time.sleep(3 * SHORT)
            try:
                assert (cc.recv(new, 1, timeout=None) == np.arange(LARGE) * 8.0 + 1).all()
            except cc.PeerLostError as error:
                assert "rank 1 gave up" in str(error)
        cc.barrier(comm)


def main():
    comm = cc.init(timeout=60)
    for name in sys.argv[1:] or FAULTS:
        try:
            FAULTS[name](comm)
            verdict = "ok"
        except Exception:
            verdict = f"rank {comm.rank}: {traceback.format_exc()}"
        verdicts = set(cc.all_gather_object(comm, verdict))
        if comm.rank == 0:
            print(name, *verdicts, flush=True)
