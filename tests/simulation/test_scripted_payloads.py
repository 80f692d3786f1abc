"""Long and unexpected messages: tags that wrap round, buffering, and the work that they take."""

import sys

import pytest
from simulated_job import Interrupt, Job
from small_limits import EAGER, PIECE, shrink

from collectives import CollectiveTimeoutError, PeerLostError

LONG = 3 * PIECE


def rendezvous_job(seed, **options):
    job = Job(2, seed, **options)
    job.network.eager_share = 0
    return job


@pytest.mark.parametrize("buffer_limit", [1, None])
def test_payload_tags_that_wrap_round_do_not_swap_contents(seed, buffer_limit, monkeypatch):
    shrink(monkeypatch, payload_tags=2, buffer_limit=buffer_limit)
    newest_first = list(reversed(range(7)))

    def send(process):
        for request, _ in [process.comm.isend(number, LONG, dest=1, tag=number) for number in range(7)]:
            process.comm.messages.wait(request, None)

    def receive(process):
        process.compute(1)
        assert [process.comm.recv(0, tag=number) for number in newest_first] == newest_first

    rendezvous_job(seed).run(send, receive)


def test_a_cancellation_finds_its_own_payload_among_those_with_the_same_tag(seed, monkeypatch):
    shrink(monkeypatch, payload_tags=1)
    job = rendezvous_job(seed)

    def send(process):
        abandoned, data = process.comm.isend(1, LONG, dest=1, tag=1)
        job.network.eager_share = 1
        process.comm.send(2, LONG, dest=1, tag=2)
        process.comm.messages.give_up(abandoned, Interrupt())
        data.owner[:] = 0

    def receive(process):
        process.compute(1)
        assert process.comm.recv(0, tag=2) == 2
        with pytest.raises(PeerLostError, match="rank 0 gave up"):
            process.comm.recv(0, tag=1)

    job.run(send, receive)


@pytest.mark.parametrize("pattern", [(0, 0), (None, 0), (0, None)])
@pytest.mark.parametrize("closes", [False, True])
def test_a_later_message_does_not_take_the_place_of_a_cancelled_one(seed, closes, pattern):
    def send(process):
        abandoned, _ = process.comm.isend(1, LONG, dest=1)
        process.comm.isend(2, 8, dest=1)
        if closes:
            process.comm.close()
        else:
            process.comm.messages.give_up(abandoned, Interrupt())

    def receive(process):
        process.compute(1)
        process.comm.messages.peek(0, 9)  # it takes in both messages and the cancellation
        with pytest.raises(PeerLostError, match="rank 0 "):
            process.comm.recv(*pattern)

    rendezvous_job(seed).run(send, receive)


def test_a_waiting_rank_buffers_up_to_the_limit_and_again_once_there_is_room(seed, monkeypatch):
    shrink(monkeypatch, buffer_limit=LONG + 1)

    def send(process):
        for number in range(5):
            process.comm.isend(number, LONG, dest=1)
        process.comm.barrier()

    def receive(process):
        held = []
        for number in range(5):
            with pytest.raises(CollectiveTimeoutError):
                process.comm.recv(0, tag=9, timeout=0.5)
            held.append(process.progress.buffered_bytes // LONG)
            assert process.comm.recv(0) == number
        assert held == [2, 2, 2, 2, 1]
        process.comm.barrier()

    rendezvous_job(seed).run(send, receive)


def test_ranks_that_both_send_first_do_not_sleep(seed):
    job = rendezvous_job(seed)
    job.network.latency, job.network.bandwidth = 1e-5, 100 * PIECE  # a message takes 30 ms

    def main(process):
        process.comm.send(process.rank, LONG, dest=1 - process.rank)
        return process.comm.recv(1 - process.rank), process.slept

    assert job.run(main) == [(1, 0), (0, 0)]
    assert job.clock.now < 0.05


def test_a_rank_that_waits_for_long_sleeps(seed):
    job = Job(2, seed)
    job.drowsiness = 0

    def wait(process):
        process.comm.recv(1)
        return process.slept

    def send_late(process):
        process.compute(1)
        process.comm.send(7, 8, dest=0)

    assert job.run(wait, send_late)[0] > 0.85


def lines_run(action):
    """How many lines of Python the action runs on this thread."""
    lines, usual = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal lines
        lines += 1
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(usual)
    return lines


def work_for_each_message(total, nbytes):
    """All the messages arrive, on two tags by turns, before the first is received."""
    job = Job(2)
    job.preemption, job.network.eager_share = 0, 1

    def send(process):
        for number in range(total):
            process.comm.isend(number, nbytes, dest=1, tag=number % 2)

    def receive_by_tag(comm):
        for tag in (1, 0):
            for number in range(tag, total, 2):
                assert comm.recv(0, tag) == number

    def receive(process):
        process.compute(1)
        return lines_run(lambda: receive_by_tag(process.comm))

    return job.run(send, receive)[1] / total


@pytest.mark.parametrize(("total", "nbytes"), [(16_000, 4), (2_000, EAGER + 4)])
def test_unexpected_messages_take_linear_work(total, nbytes, monkeypatch):
    shrink(monkeypatch)
    assert work_for_each_message(total, nbytes) < 1.2 * work_for_each_message(total // 16, nbytes)
