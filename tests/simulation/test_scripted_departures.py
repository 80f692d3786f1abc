"""What becomes of calls and messages when a rank closes, gives up or exits."""

import pytest
from simulated_job import Interrupt, Job, blank, contents, holds
from small_limits import PIECE

from collectives import PeerLostError

LONG = 3 * PIECE


def slow_job(size, seed, eager_share=0):
    """A piece takes a second."""
    job = Job(size, seed)
    job.network.bandwidth, job.network.eager_share = PIECE, eager_share
    return job


def post_receive(comm, source):
    return comm.messages.irecv(source, 0, lambda envelope: blank(envelope.nbytes), pytest.fail)


def test_a_peer_that_closes_after_doing_its_part_is_no_loss(seed):
    def root(process):
        parts = [(1, blank(LONG)), (2, blank(LONG))]
        process.comm.transfer(recvs=parts)
        assert set(process.comm.endpoint.close_notices) == {1, 2}
        assert all(holds(part, rank) for rank, part in parts)

    def contribute(process):
        process.comm.transfer(sends=[(0, contents(process.rank, LONG))])
        process.comm.close()

    slow_job(3, seed, eager_share=1).run(root, contribute, contribute)


@pytest.mark.parametrize("how", ["has closed the communicator", "has exited"])
def test_a_peer_that_leaves_before_doing_its_part_is_lost(seed, how):
    job = Job(3, seed)

    def stay(process):
        process.comm.barrier()
        with pytest.raises(PeerLostError, match=f"rank 1 {how}. Every rank must"):
            process.comm.barrier()
        assert 1 < job.clock.now < 2

    def leave(process):
        process.comm.barrier()
        process.compute(1)
        if "closed" in how:
            process.comm.close()
            process.compute(10)

    job.run(stay, leave, stay)


def test_messages_outlive_their_senders_close(seed):
    def receive(process):
        process.compute(1)
        assert [process.comm.recv(1), process.comm.recv(1)] == [1, 2]
        with pytest.raises(PeerLostError, match="rank 1 has closed"):
            process.comm.recv(1)

    def send(process):
        process.comm.send(1, 8, dest=0)
        process.comm.send(2, LONG, dest=0)
        process.comm.close()

    slow_job(2, seed, eager_share=1).run(receive, send)


def test_a_message_that_is_under_way_outlives_its_senders_exit(seed):
    results = slow_job(2, seed).run(
        lambda process: process.comm.recv(1), lambda process: process.comm.isend(7, LONG, dest=0)
    )
    assert results[0] == 7


def test_an_abandoned_send_never_delivers_later_contents(seed):
    """The receiver is away while the data is read, so it finds the data before the cancellation."""

    def receive(process):
        process.compute(0.1)
        process.comm.messages.peek(1, 0)
        request = post_receive(process.comm, 1)
        process.compute(10)
        with pytest.raises(PeerLostError, match="rank 1 gave up after Interrupt") as caught:
            process.comm.messages.wait(request, None)
        process.comm.messages.give_up(request, caught.value)

    def send(process):
        request, data = process.comm.isend(7, LONG, dest=0)
        process.compute(1.5)
        process.comm.messages.give_up(request, Interrupt())
        data.owner[:] = 0

    slow_job(2, seed).run(receive, send)


def test_a_rank_can_exit_with_an_open_receive_whose_message_was_cancelled(seed):
    def receive(process):
        request = post_receive(process.comm, 1)
        process.compute(0.1)
        process.progress.poll()
        assert request.begun

    def send(process):
        process.comm.isend(7, LONG, dest=0)
        process.compute(1.5)
        process.comm.close()

    job = slow_job(2, seed)
    job.run(receive, send)
    assert job.clock.now < 4


def test_closing_drops_buffered_messages_and_makes_room_for_others(seed):
    def receive(process):
        process.compute(0.1)
        for _ in range(2):
            process.progress.poll()
        assert process.progress.buffered_bytes == LONG
        process.comm.close()
        assert process.progress.buffered_bytes == 0

    slow_job(2, seed).run(receive, lambda process: process.comm.isend(7, LONG, dest=0))
