"""A deadline counts only the time in which no data moves, here or between the ranks that we wait for."""

import pytest
from simulated_job import Job, blank, contents, holds
from small_limits import PIECE

from collectives import CollectiveTimeoutError, PeerLostError

DEADLINE = 2
LONG = 10 * PIECE  # bytes, which take five deadlines


def slow_job(size, seed):
    """A piece takes a second."""
    job = Job(size, seed, DEADLINE)
    job.network.bandwidth, job.network.eager_share = PIECE, 0
    job.network.latency = job.preemption = 0  # so that transfers take the link in the order of the ranks
    return job


def gather(process):
    """Only the last rank has much to send. Those between it and the root go on, and wait in the next step."""
    comm = process.comm
    lengths = dict.fromkeys(range(1, comm.size), 4) | {comm.size - 1: LONG}
    if comm.rank == 0:
        parts = [(rank, blank(nbytes)) for rank, nbytes in lengths.items()]
        comm.transfer(recvs=parts)
        assert all(holds(part, rank) for rank, part in parts)
    else:
        comm.transfer(sends=[(0, contents(comm.rank, lengths[comm.rank]))])
    comm.barrier()


def missing_in_gather(process):
    with pytest.raises(CollectiveTimeoutError) as caught:
        gather(process)
    return caught.value.missing_ranks


def test_a_message_that_keeps_moving_outlasts_many_deadlines(seed):
    job = slow_job(2, seed)
    results = job.run(lambda process: process.comm.send(7, LONG, 1), lambda process: process.comm.recv(0))
    assert results == [None, 7]
    assert job.clock.now > 5 * DEADLINE


def test_a_message_waits_behind_another_that_keeps_moving(seed):
    def sender(process):
        first, _ = process.comm.isend(7, LONG, 1)
        process.comm.send(8, PIECE, 1)
        return first.ended

    def receiver(process):
        return [process.comm.recv(0), process.comm.recv(0)]

    assert slow_job(2, seed).run(sender, receiver) == [True, [7, 8]]


def test_a_step_goes_on_while_any_of_its_transfers_moves(seed):
    """The first transfer that the root waits for is the last to start."""
    job = slow_job(3, seed)
    job.network.eager_share = 1  # so the sender has gone, and no status reply tells of the moving data

    def root(process):
        parts = [(1, blank(4)), (2, blank(LONG))]
        process.comm.transfer(recvs=parts)
        assert all(holds(part, rank) for rank, part in parts)

    def late(process):
        process.compute(5 * DEADLINE)
        process.comm.transfer(sends=[(0, contents(1, 4))])

    job.run(root, late, lambda process: process.comm.transfer(sends=[(0, contents(2, LONG))]))


def test_ranks_wait_for_a_root_that_is_busy_gathering(seed):
    job = slow_job(4, seed)
    job.run(gather)
    assert job.clock.now > 5 * DEADLINE


@pytest.mark.parametrize("stopped_at", [0.5, 1.6, 2.5, 3.4])
def test_they_also_wait_if_the_job_is_stopped_meanwhile(seed, stopped_at):
    job = slow_job(4, seed)
    job.clock.at(stopped_at, lambda: job.clock.suspend(100 * DEADLINE))
    job.run(gather)
    assert job.clock.now > 5 * DEADLINE


def test_they_time_out_once_the_gather_stalls_and_do_not_blame_each_other(seed):
    job = slow_job(4, seed)
    job.clock.at(6.5, lambda: setattr(job.network, "stalled_until", 20))

    def wait(process):
        assert missing_in_gather(process) == [0, 3]
        assert job.clock.now == pytest.approx(6 + DEADLINE, abs=0.4)

    def stall(process):
        process.comm.control.timeout = None  # so the others must find out for themselves
        with pytest.raises(PeerLostError, match="ranks 0, 3 did not arrive"):
            gather(process)

    job.run(stall, wait, wait, stall)


def test_they_time_out_if_the_root_stops_answering(seed):
    job = slow_job(3, seed)

    def root(process):
        parts = [(1, blank(4)), (2, blank(LONG))]
        control = process.comm.control
        control.step(control.transfer, [], parts, lambda: process.compute(100))

    def wait(process):
        assert missing_in_gather(process) == [0]
        assert 5 * DEADLINE < job.clock.now < 7 * DEADLINE

    job.run(root, wait, wait)
