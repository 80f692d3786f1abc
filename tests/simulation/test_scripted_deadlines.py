"""When a wait gives up or warns, and whom it names. The seconds are scripted, so nothing sleeps."""

import pytest
from simulated_job import OVERSLEEP, Job
from small_limits import PIECE

from collectives import CollectiveTimeoutError, PeerLostError
from collectives.comm._runtime import waiting

DEADLINE = 5
LATE = 4 * OVERSLEEP  # how long after its time a wait may notice


def is_at(job, seconds):
    return seconds <= job.clock.now < seconds + LATE


def away(process):
    process.compute(3 * DEADLINE)


@pytest.mark.parametrize("absent", [[0], [3], [1, 3]], ids=str)
def test_a_deadline_fires_at_its_time_and_names_the_missing_ranks(seed, absent):
    job = Job(4, seed, DEADLINE)

    def arrive(process):
        with pytest.raises(CollectiveTimeoutError, match="did not arrive") as caught:
            process.comm.barrier()
        assert is_at(job, DEADLINE)
        assert caught.value.missing_ranks == absent

    job.run(*(away if rank in absent else arrive for rank in range(4)))


def test_one_ranks_deadline_frees_the_others(seed):
    job = Job(4, seed, timeout=None)

    def arrive(process):
        if process.rank == 2:
            process.comm.control.timeout = DEADLINE
        with pytest.raises(CollectiveTimeoutError, match="rank 3 did not arrive") as caught:
            process.comm.barrier()
        assert DEADLINE <= job.clock.now < DEADLINE + 2
        assert caught.value.missing_ranks == [3]

    def come_too_late(process):
        away(process)
        with pytest.raises(PeerLostError, match=r"gave up after .* rank 3 did not arrive"):
            process.comm.barrier()
            process.comm.barrier()

    job.run(arrive, arrive, arrive, come_too_late)


def test_a_deadlock_between_communicators_says_where_the_other_rank_waits(seed):
    def in_barrier(process):
        with pytest.raises(CollectiveTimeoutError, match=r"Rank 1 is waiting in recv from rank 0 \(tag 9\)"):
            process.comms[0].barrier()
        process.comms[1].send(7, 8, dest=1, tag=9)

    def in_recv(process):
        assert process.comms[1].recv(0, tag=9) == 7

    Job(2, seed, DEADLINE, groups=[range(2), range(2)]).run(in_barrier, in_recv)


def test_a_job_that_is_stopped_for_longer_than_the_deadline_goes_on(seed):
    job = Job(3, seed, DEADLINE)
    job.clock.at(1, lambda: job.clock.suspend(100 * DEADLINE))

    def come_late(process):
        process.compute(DEADLINE - 1)
        process.comm.send(7, 8, dest=1)
        return process.comm.control.all_gather(b"a")

    def in_recv(process):
        assert process.comm.recv(0, timeout=DEADLINE) == 7
        return process.comm.control.all_gather(b"b")

    def in_collective(process):
        return process.comm.control.all_gather(b"c")

    assert job.run(come_late, in_recv, in_collective) == [[b"a", b"b", b"c"]] * 3


def test_a_recv_that_times_out_before_its_message_began_can_be_repeated(seed):
    job = Job(2, seed, DEADLINE)

    def receive(process):
        with pytest.raises(
            CollectiveTimeoutError, match=r"recv from rank 1 \(tag 6\).* within 2 s"
        ) as caught:
            process.comm.recv(1, tag=6, timeout=2)
        assert is_at(job, 2)
        assert caught.value.missing_ranks == [1]
        assert caught.value.__notes__ == ["Messages not yet received from there have tags [5]."]
        assert [process.comm.recv(1, tag) for tag in (6, 5)] == [6, 5]
        process.comm.barrier()

    def send(process):
        process.comm.send(5, 8, dest=0, tag=5)
        process.compute(3)
        process.comm.send(6, 2 * PIECE, dest=0, tag=6)
        process.comm.barrier()

    job.run(receive, send)


def test_a_recv_that_stalls_midway_fails_the_endpoint(seed):
    job = Job(2, seed, DEADLINE)
    job.network.bandwidth = PIECE
    job.clock.at(2.5, lambda: setattr(job.network, "stalled_until", 4 * DEADLINE))

    def receive(process):
        with pytest.raises(CollectiveTimeoutError, match="rank 1 did not arrive within 5 s"):
            process.comm.recv(1, timeout=1)  # once it has begun, the communicator's deadline counts
        assert is_at(job, 2 + DEADLINE)
        with pytest.raises(CollectiveTimeoutError, match="has failed"):
            process.comm.barrier()

    def send(process):
        process.comm.isend(7, 5 * PIECE, dest=0)
        away(process)
        with pytest.raises(PeerLostError, match="rank 0 gave up"):
            process.comm.recv(0)

    job.run(receive, send)


@pytest.mark.parametrize("timeout", [None, 1800])
def test_a_long_wait_warns_once_after_a_minute_and_goes_on(seed, timeout, monkeypatch):
    job, warned = Job(3, seed, timeout), []
    monkeypatch.setattr(waiting, "WARN_AFTER", 60.0)
    monkeypatch.setattr(
        waiting.warnings, "warn", lambda text, kind, stacklevel: warned.append((text, kind, is_at(job, 60)))
    )

    def main(process):
        if process.rank == 1:
            process.compute(125)
            process.comm.send(7, 8, dest=2, tag=4)
        if process.rank == 2:
            process.comm.recv(1, tag=4, timeout=timeout)
        process.comm.barrier()

    job.run(main)
    texts = [
        "a collective: rank 0 has waited 60 s for ranks 1, 2. Rank 2 is waiting in recv from rank 1 (tag 4).",
        "recv from rank 1 (tag 4): rank 2 has waited 60 s for rank 1.",
    ]
    assert sorted(warned) == [(text, RuntimeWarning, True) for text in texts]
