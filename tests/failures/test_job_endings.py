"""However one rank ends, the job does: soon and non-zero after a fault, and in its own time otherwise."""

import pytest
from scenes import EVERYWHERE, press_ctrl_c, scene
from support import jobs


@scene(
    """
    comm = cc.init(timeout=None)
    if comm.rank == 1:
        print("before the end")
        raise ValueError("the cause")
    if comm.rank == 2:
        time.sleep(FOR_EVER)
    cc.all_reduce(comm, np.arange(4.0))
    """,
    3,
    EVERYWHERE,
)
def test_a_rank_that_raises_ends_the_job_with_its_traceback(ran):
    ran.ended_badly("[rank 1] Traceback", "[rank 1] ValueError: the cause", "job.py")
    ran.said("before the end")


@scene(
    """
    import contextlib, io
    def collecting(hook):  # as torch.distributed's does
        def wrapped(*error):
            with contextlib.redirect_stderr(io.StringIO()) as text:
                hook(*error)
            print(text.getvalue(), file=sys.stderr)
        return wrapped
    def start(before=None, after=lambda hook: hook):
        sys.excepthook = before or sys.excepthook
        comm = cc.init()
        sys.excepthook = after(sys.excepthook)
        return comm
    plain = lambda *error: sys.__excepthook__(*error)
    with VARIANT as comm:
        if comm.rank == 0:
            time.sleep(FOR_EVER)
        cc.barrier(comm, async_op=True)
        raise ValueError("the cause")
    """,
    variants={
        "earlier hook": "start(before=plain)",
        "broken hook": "start(before=lambda *error: 1 / 0)",
        "later hook": "start(after=lambda ours: plain)",
        "collecting hook": "start(after=collecting)",
    },
)
def test_users_exception_hooks_change_nothing(ran):
    ran.ended_badly("ValueError: the cause", "[rank 1]")


@scene(
    """
    def main():
        comm = cc.init(timeout=None)
        cc.barrier(comm)
        if comm.rank == 1:
            VARIANT
        cc.all_reduce(comm, np.arange(4.0))
    main()
    """,
    3,
    EVERYWHERE,
    {"returns": "return", "exits": "sys.exit(1)"},
)
def test_a_rank_that_leaves_early_is_named(ran):
    ran.ended_badly("PeerLostError: all_reduce (collective #2): rank 1 has exited")


@scene(
    """
    with cc.init(timeout=None) as comm:
        cc.barrier(comm)
    if comm.rank == 0:
        try:
            cc.init(timeout=None)
        except cc.PeerLostError as error:
            say(error)
    """
)
def test_a_rank_that_closed_and_left_is_missed_by_the_next_init(ran):
    ran.ended_well("init: rank 1 exited without calling it")


@pytest.mark.skipif(jobs.VENDOR == "openmpi", reason="its launcher may hang if a rank ends before MPI_Init")
@scene(
    """
    if RANK == 1:
        VARIANT
    cc.init()
    """,
    variants={"quietly": "sys.exit()", "raising": "raise OSError('no data')"},
)
def test_a_rank_that_ends_before_init_ends_the_job(ran):
    ran.ended_badly()
    if jobs.VENDOR == "mpich":  # other launchers may notice first
        assert "PeerLostError: init: rank 1 exited without calling it" in ran.stderr


@scene(
    """
    time.sleep(3 * RANK)
    say(cc.all_reduce(cc.init(timeout=2), RANK + 1))
    """
)
def test_a_rank_that_starts_late_is_waited_for(ran):
    ran.ended_well("3")


@scene(
    """
    import threading
    comm = cc.init(timeout=None)
    x, shared = np.ones(1 << 22), cc.shared_zeros(comm, 1 << 20, np.float32)
    for line in open("/proc/self/maps"):
        if "collectives" in line and " rw-s " in line:
            say("maps", line.split(maxsplit=5)[5].strip())
    cc.barrier(comm)
    if comm.rank == 1:
        threading.Timer(0.1, lambda: VARIANT).start()
    while True:
        cc.all_reduce(comm, x, "max")
    """,
    3,
    EVERYWHERE,
    {"killed": "os.kill(os.getpid(), signal.SIGKILL)", "os._exit": "os._exit(3)"},
)
def test_a_rank_that_dies_in_a_transfer_ends_the_job_and_leaves_no_memory(ran):
    ran.ended_badly()
    blocks = {line for line in ran.stdout.splitlines() if line.startswith("maps ")}
    assert blocks == {"maps /memfd:collectives (deleted)"}  # nameless, so it goes with the processes


@scene(
    """
    comm = cc.init(timeout=2)
    if comm.rank in (1, 3):
        time.sleep(FOR_EVER)
    try:
        cc.all_reduce(comm, np.arange(4.0))
    except cc.CollectiveTimeoutError as error:
        say(comm.rank, error.missing_ranks)
        VARIANT
    """,
    4,
    EVERYWHERE,
    {"uncaught": "raise", "caught": "comm.close()"},
)
def test_a_job_with_sleeping_ranks_names_them_and_ends(ran):
    ran.ended_badly("ranks 1, 3 did not arrive")
    ran.said("0 [1, 3]", "2 [1, 3]")


@scene(
    """
    import threading
    comm = cc.init(timeout=3)
    x = np.ones(1 << 22)
    cc.barrier(comm, timeout=None)
    if comm.rank == 1:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGSTOP)).start()
    while True:
        VARIANT
    """,
    2,
    EVERYWHERE,
    {
        "all_reduce": "cc.all_reduce(comm, x, 'max')",
        "messages": "cc.send_recv(comm, x, 1 - comm.rank, 1 - comm.rank, out=x)",
    },
)
def test_a_rank_stopped_in_a_transfer_is_named(ran):
    ran.ended_badly("CollectiveTimeoutError", "rank 1 did not arrive within 3 s")


@scene(
    """
    comm = cc.init(timeout=2)
    cc.barrier(comm, timeout=None)
    VARIANT
    if comm.rank == 0:
        time.sleep(6)
        say("saved")
    """,
    variants={
        "open": "pass",
        "closed": "comm.close()",
        "after a failure that all outlived": (
            "import faults\n"
            "with cc.init() as lost:\n"
            "    if comm.rank == 1:\n"
            "        with faults.raises(cc.CollectiveTimeoutError):\n"
            "            cc.recv(lost, 0, timeout=0.1)\n"
            "    cc.barrier(comm, timeout=None)"
        ),
        "after its close was noticed": (
            "import faults\n"
            "if comm.rank == 1:\n"
            "    with faults.raises(cc.PeerLostError):\n"
            "        cc.recv(comm, 0, timeout=None)\n"
            "comm.close()"
        ),
    },
)
def test_ranks_that_end_well_wait_for_one_that_saves(ran):
    ran.ended_well("saved")


@scene(
    """
    comm = cc.init()
    for count in (3, 2000, 1 << 20):
        cc.send(comm, np.ones(count), (comm.rank + 1) % 3, tag=1)
    cc.barrier(comm, async_op=True).wait()
    handle = cc.all_reduce(comm, np.ones(1 << 20), async_op=True)
    if comm.rank == 1:
        cc.send(comm, np.arange(3), 0)
    if comm.rank == 0:
        handle.wait()
        time.sleep(1)
        say(cc.recv(comm, 1))
    """,
    3,
    EVERYWHERE,
)
def test_exit_finishes_background_calls_and_keeps_or_drops_messages_quietly(ran):
    ran.ended_well("[0 1 2]")
    assert ran.stderr == ""


@scene(
    """
    comm = cc.init(timeout=None)
    open(f"ready-{comm.rank}", "w").close()
    if comm.rank == 0:
        cc.barrier(comm)
    if comm.rank == 1:
        cc.recv(comm, 0)
    """,
    2,
    EVERYWHERE,
    meddle=press_ctrl_c,
)
def test_ctrl_c_at_the_launcher_ends_the_job(ran):
    ran.ended_badly(*["KeyboardInterrupt at job.py:"] * (jobs.VENDOR == "mpich"))  # others send SIGTERM
    assert "Traceback" not in ran.stderr


@scene(
    """
    import threading
    comm = cc.init(timeout=None)
    if comm.rank == 0:
        time.sleep(FOR_EVER)
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
    timer.daemon = True
    timer.start()
    VARIANT
    """,
    variants={"at exit": "pass", "in a handle": "with comm: cc.barrier(comm, async_op=True).wait()"},
)
def test_ctrl_c_on_one_rank_ends_the_job(ran):
    ran.ended_badly("[rank 1] KeyboardInterrupt")


@pytest.mark.parametrize("name", ["all_reduce", "all_gather_object", "send", "recv", "send_recv"])
@scene(
    """
    import faults, threading
    comm, x = cc.init(), np.ones(1 << 20)
    waits = dict(all_reduce=[x], all_gather_object=[1], send=[x, 0], recv=[0], send_recv=[x, 0, 0])
    for name, arguments in waits.items():
        with cc.init(timeout=None) as new:
            if comm.rank == 1:  # the timer runs only if waiting releases the GIL
                with faults.raises(KeyboardInterrupt):
                    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
                    getattr(cc, name)(new, *arguments)
                if name == "recv":  # no message had begun, so the call has had no effect
                    cc.send(new, np.ones(1), 0, tag=1)
                else:
                    with faults.raises(cc.DistributedError, "interrupted by KeyboardInterrupt"):
                        cc.barrier(new)
                open(name, "w").close()
            else:
                while not os.path.exists(name):
                    time.sleep(0.01)
                if name == "recv":
                    assert cc.recv(new, 1, tag=1) == 1
                else:
                    with faults.raises(cc.PeerLostError, "rank 1 gave up after KeyboardInterrupt"):
                        cc.recv(new, 1, tag=1)
                say(name)
    """,
    2,
    EVERYWHERE,
)
def test_every_wait_answers_ctrl_c_and_tells_the_peers(ran, name):
    ran.ended_well(name)


@scene(
    """
    comm = cc.init()
    if comm.rank == 0:
        cc.send(comm, np.ones(1 << 24), 1, async_op=True)
    else:
        time.sleep(0.3)
        cc.probe(comm, 0)
        cc.poll(comm), cc.poll(comm)  # it starts to take the message in
    say("done")
    """
)
def test_a_message_that_is_half_taken_in_does_not_hold_up_the_exit(ran):
    ran.ended_well("done")


@scene(
    """
    comm = cc.init()
    other = comm.split(0)
    if comm.rank == 1:
        for _ in range(200):
            cc.send(other, np.ones(1 << 15), 0, async_op=True)
        open("sent", "w").close()
    while not os.path.exists("sent"):
        time.sleep(0.01)
    try:
        other.close()
    except cc.PeerLostError:
        say("not received")
    """,
    places=["no shared memory"],
)
def test_a_job_ends_though_many_long_messages_are_dropped_at_exit(ran):
    ran.ended_well("not received")
