"""Signal handlers and destructors that call into the package on real ranks. See also tests/interrupts."""

import pytest
from scenes import scene


@pytest.mark.slow
@scene(
    """
    comm = cc.init()
    other, count, worked = comm.split(0), 30_000, []
    def handler(number, frame):
        try:
            cc.send(other, np.array(len(worked)), 0)
            worked.append(True)
        except cc.UsageError:
            pass
        signal.setitimer(signal.ITIMER_REAL, 2e-4)
    if comm.rank == 0:
        for number in range(count):
            cc.send(comm, np.array(number), 1)
    else:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 2e-4)
        got = [int(cc.recv(comm, 0)) for _ in range(count)]
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        say("in order", got == list(range(count)))
    sent = cc.broadcast_object(comm, len(worked), 1)
    if comm.rank == 0:
        got = [int(cc.recv(other, 1)) for _ in range(sent)]
        say("the handler's too", sent > 0, got == list(range(sent)), cc.poll(other))
    """
)
def test_a_handler_uses_another_communicator_while_messages_stream_in(ran):
    ran.ended_well("in order True", "the handler's too True True None")


@scene(
    """
    comm = cc.init()
    def handler(number, frame):
        for async_op in (False, True):
            try:
                cc.all_reduce(comm, np.full(2, 1000.0), async_op=async_op)
            except cc.UsageError as error:
                say(async_op, str(error).partition("see ")[2])
        open("handled", "w").close()
    if comm.rank == 0:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 1)
    while comm.rank == 1 and not os.path.exists("handled"):
        time.sleep(0.01)
    VARIANT
    say("sum", cc.all_reduce(comm, np.ones(2)))
    """,
    variants={"running": "", "awaiting its turn": "cc.barrier(comm, async_op=True)"},
)
def test_a_handlers_collective_is_refused_during_another(ran):
    advice = '"Saving a checkpoint on SIGTERM" in docs/errors.md'
    ran.ended_well(f"False {advice}", f"True {advice}", "sum [2. 2.]")


@scene(
    """
    import gc
    class Owner:
        def __init__(self, comm):
            self.comm, self.cycle = comm, self
        def __del__(self):
            self.comm.close()
    comm = cc.init()
    peer = 1 - comm.rank
    for number in range(150):
        gc.set_threshold(1 + number % 37, 1, 1)  # so that the collector runs at another place each time
        Owner(comm.split(0))
        x = np.full(1 + 1000 * (number % 2), number + comm.rank)
        assert cc.send_recv(comm, x, peer, peer)[-1] == number + peer
        assert cc.all_reduce(comm, {"x": x})["x"][-1] == 2 * number + 1
    say("went on")
    """
)
def test_closing_from_a_destructor_leaves_the_others_alone(ran):
    ran.ended_well("went on")


@scene(
    """
    from contextlib import suppress
    from itertools import count
    from mpi4py import MPI
    from collectives.comm._transport.mpi import MPITransport
    transport, taken = MPITransport(MPI.COMM_WORLD.Dup()), []
    def interrupt(frame, event, argument):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return interrupt
    for line in range(4):
        if RANK == 1:
            send, deadline = transport.isend(np.ones(1 << 17), 0, 16), time.monotonic() + 30
            while not send.Test() and time.monotonic() < deadline:
                time.sleep(1e-3)
            taken.append(send.Test())
        else:
            transport.comm.Probe()
            lines = count()
            with suppress(KeyboardInterrupt):
                sys.settrace(interrupt)
                transport.discard()
            sys.settrace(None)
            transport.discard()
        MPI.COMM_WORLD.Barrier()
    say("taken", taken)
    """
)
def test_discarding_can_be_interrupted_at_each_line_and_repeated(ran):
    ran.ended_well("taken [True, True, True, True]")


@scene(
    """
    from collectives.comm._runtime.payloads import Payloads
    def interrupt(*arguments):
        time.sleep(0.5)  # the receiver begins to buffer the payload
        raise KeyboardInterrupt
    comm = cc.init()
    other = comm.split(0)
    if comm.rank == 0:
        Payloads.send = interrupt
        try:
            cc.send(other, np.ones(1 << 19), 1, async_op=True)
        except KeyboardInterrupt:
            say("interrupted")
    cc.barrier(comm)
    """,
    places=["python path"],
    env={"COLLECTIVES_SHARED_MEMORY": "0"},
)
def test_a_job_ends_though_a_payload_never_followed_its_packet(ran):
    ran.ended_well("interrupted")
