"""Without MPI, the ranks that are left learn who has died or gone silent. A busy rank is not lost."""

from scenes import ON_TCP, scene

CATCH = """
    def report(call):
        try:
            while True:
                call()
        except cc.PeerLostError as error:
            say(RANK, error.lost_ranks, str(error).rpartition(": ")[2])
"""
HAS_EXITED = """
    import psutil
    def has_exited(pid):
        try:
            return psutil.Process(pid).status() == "zombie"
        except psutil.NoSuchProcess:
            return True
"""
KILLED = "was killed or cut off"


def lost_by(ran, rank):
    (line,) = (line for line in ran.stdout.splitlines() if line.startswith(f"{rank} ["))
    return line.partition(" ")[2]


@scene(
    CATCH
    + """
    import threading
    comm, x = cc.init(timeout=None), np.ones(1 << 19)
    half = comm.split(RANK % 2)
    def from_any(comm):
        handles = [cc.recv(comm, None, async_op=True)]
        handles[cc.wait_any(handles)].wait()
    cc.barrier(comm)
    if RANK == 3:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGKILL)).start()
    report(lambda: VARIANT)
    report(lambda: cc.barrier(comm) if RANK == 1 else sys.exit(say(RANK, "half", cc.all_reduce(half, RANK))))
    """,
    4,
    ON_TCP,
    {
        "collective": "cc.all_reduce(comm, x, 'max')",
        "background": "cc.barrier(comm, async_op=True).wait()",
        "ring": "cc.send_recv(comm, x, (RANK + 1) % 4, (RANK - 1) % 4)",
        "from it": "time.sleep(9) if RANK == 3 else cc.recv(comm, 3)",
        "from any": "time.sleep(9) if RANK == 3 else from_any(comm)",
        "to it": "time.sleep(9) if RANK == 3 else cc.send(comm, x[:100], 3)",
    },
)
def test_a_killed_rank_is_named_and_other_communicators_go_on(ran):
    lines = [line.split(" ", 2) for line in ran.stdout.splitlines()]
    assert sorted(rank for rank, lost, _ in lines if lost == "[3]") == ["0", "1", "1", "2"], ran
    assert all(text.startswith("rank 3 ") for _, lost, text in lines if lost == "[3]"), ran
    ran.said("0 half 2", "2 half 2")
    assert ran.stderr == ""


@scene(
    CATCH
    + """
    import psutil
    comm = cc.init(timeout=None)
    cc.all_reduce(comm, np.ones(1 << 16))
    say("connections", sum(each.status == "ESTABLISHED" for each in psutil.Process().net_connections()))
    cc.barrier(comm)
    if RANK == 0:
        if not os.fork():  # as a DataLoader's worker, which outlives its parent for a while
            while not os.path.exists("heard"):
                time.sleep(0.05)
            os._exit(0)
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    while RANK != 7 and not os.path.exists("heard"):
        time.sleep(0.05)
    report(lambda: cc.barrier(comm))
    open("heard", "w").close()
    """,
    8,
    ("tcp",),
)
def test_a_rank_hears_of_a_death_without_a_connection_to_it_while_the_others_are_away(ran):
    assert ran.stdout.count("connections 3\n") == 8, ran
    assert lost_by(ran, 7) == f"[0] rank 0 {KILLED}"


@scene(
    CATCH
    + """
    comm = cc.init(timeout=None)
    if RANK == 3:
        time.sleep(1.5)
        os.kill(os.getpid(), signal.SIGKILL)
    if RANK == 0:
        report(lambda: cc.recv(comm, 3))
    """,
    4,
    ("tcp",),
)
def test_a_death_is_noticed_after_the_ranks_in_between_have_exited(ran):
    assert lost_by(ran, 0) in (f"[3] rank 3 {KILLED}", "[3] rank 3 has exited or died")


@scene(
    CATCH
    + """
    comm = cc.init(timeout=None, heartbeat_timeout=2)
    pids = cc.all_gather_object(comm, os.getpid())
    if RANK == 0:
        os.kill(pids[1], signal.SIGSTOP), os.kill(pids[3], signal.SIGSTOP)
    report(lambda: cc.barrier(comm))
    if RANK == 0:
        time.sleep(1)
        os.kill(pids[1], signal.SIGCONT), os.kill(pids[3], signal.SIGCONT)
    """,
    4,
    ON_TCP,
)
def test_silent_ranks_are_named_together_and_get_an_error_when_they_wake(ran):
    ran.ended_well()
    for rank in (0, 2):
        assert lost_by(ran, rank) == "[1, 3] ranks 1, 3 have been silent for 2 s (init's heartbeat_timeout)"
    assert lost_by(ran, 1) and lost_by(ran, 3)


@scene(
    CATCH
    + """
    comm = cc.init(timeout=None, heartbeat_timeout=2)
    pids = cc.all_gather_object(comm, os.getpid())
    if RANK == 1:
        os.kill(pids[1], signal.SIGSTOP)
    report(lambda: cc.recv(comm, 1 - RANK))
    if RANK == 0:
        os.kill(pids[1], signal.SIGCONT)
    """,
    2,
    ("tcp, two hosts",),
)
def test_a_rank_that_wakes_too_late_does_not_take_its_peer_for_killed(ran):
    assert lost_by(ran, 1) == "[0] rank 0 has given this rank up for lost"


@scene(
    CATCH
    + HAS_EXITED
    + """
    comm = cc.init(timeout=None, heartbeat_timeout=2)
    pids = cc.all_gather_object(comm, os.getpid())
    while RANK == 1 and psutil.Process(pids[2]).status() != "stopped":
        time.sleep(0.05)
    if RANK == 1:  # it has had no need of a connection to rank 2
        VARIANT
    if RANK == 2:
        while not (has_exited(pids[0]) and has_exited(pids[3])):
            time.sleep(0.05)
        if not os.fork():
            while not has_exited(pids[1]):
                time.sleep(0.05)
            os.kill(pids[2], signal.SIGCONT)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGSTOP)
    """,
    4,
    ("tcp, two hosts",),
    {"exit": "say(RANK, [], 'exits')", "recv": "report(lambda: cc.recv(comm, 2))"},
)
def test_a_stopped_rank_holds_nobody_up_after_the_ranks_in_between_have_exited(ran):
    ran.ended_well()
    assert lost_by(ran, 1) in ("[] exits", "[2] rank 2 has been silent for 2 s (init's heartbeat_timeout)")


@scene(
    """
    import ctypes
    comm, x = cc.init(heartbeat_timeout=4), np.arange(4_000_000.0)
    cc.barrier(comm)
    if RANK == 3:
        sends = [cc.send(comm, x, 2, async_op=True)]
        ctypes.PyDLL(None).sleep(8)  # it keeps the GIL
        say("got", cc.recv(comm, 0)[-1], sum(cc.recv(comm, 2)[0] for _ in range(200)))
    elif RANK == 2:
        for number in range(200):
            cc.send(comm, x[number : number + 12_000], 3)
        say("got", cc.recv(comm, 3)[-1])
    elif RANK == 0:
        time.sleep(0.5)
        cc.send(comm, x[:5], 3)
    say(cc.all_reduce(comm, RANK))
    """,
    4,
    ("tcp, two hosts",),
)
def test_a_rank_that_holds_the_gil_is_not_lost(ran):
    ran.ended_well("6", "got 4.0 19900.0", "got 3999999.0")


@scene(
    """
    comm = cc.init(heartbeat_timeout=1)
    pids = cc.all_gather_object(comm, os.getpid())
    if RANK == 0:
        os.system("kill -STOP {0} {1}; sleep 3; kill -CONT {0} {1}".format(*pids))
    time.sleep(0.5)
    say(cc.all_reduce(comm, RANK + 1))
    """,
    2,
    ("tcp",),
)
def test_a_job_that_is_stopped_as_a_whole_goes_on(ran):
    ran.ended_well("3")


@scene(
    """
    import atexit
    comm = cc.init(timeout=None)
    atexit.register(say, "atexit", RANK)
    if RANK == 1:
        raise ValueError("the cause")
    if RANK == 2:
        comm.close()
        time.sleep(4)
        say("it has left the job")
    if RANK == 3:
        time.sleep(FOR_EVER)
    if RANK == 0:
        try:
            cc.recv(comm, 1)
        except cc.PeerLostError as error:
            say(error, error.lost_ranks)
    """,
    4,
    ("tcp",),
)
def test_an_uncaught_error_reaches_the_ranks_that_wait_and_ends_those_that_do_not(ran):
    ran.ended_badly("[rank 1] ValueError: the cause", "[rank 3] rank 1 has ended the job")
    ran.said("recv from rank 1 (tag 0): rank 1 has exited after ValueError: the cause [1]")
    ran.said("atexit 0", "atexit 1", "it has left the job")


@scene(
    HAS_EXITED
    + """
    comm = cc.init()
    pids = cc.all_gather_object(comm, os.getpid())
    if RANK == 1:
        cc.send(comm, np.arange(3), 0)
        cc.send(comm, np.arange(2_000_000), 0, async_op=True)
        sys.exit()
    time.sleep(0.5)
    say(cc.recv(comm, 1, 0), cc.recv(comm, 1)[-1])
    while not has_exited(pids[1]):
        time.sleep(0.05)
    try:
        cc.init()
    except cc.PeerLostError as error:
        say(error, error.lost_ranks)
    """,
    2,
    ON_TCP,
)
def test_a_rank_exits_once_its_messages_have_gone_and_is_missed_by_the_next_init(ran):
    ran.ended_well("[0 1 2] 1999999", "init: rank 1 has exited [1]")


@scene(
    """
    import multiprocessing, socket
    def work(rank):
        comm = cc.init("tcp", address=f"127.0.0.1:{port}", rank=rank, size=2)
        if rank == 0:
            try:
                cc.barrier(comm)
            except cc.PeerLostError as error:
                say(error)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    child = multiprocessing.get_context("fork").Process(target=work, args=(1,))
    child.start()
    work(0)
    child.join()
    """,
    None,
)
def test_a_forked_rank_that_returns_is_not_taken_for_killed(ran):
    ran.ended_well(
        "barrier (collective #1): rank 1 has exited. Every rank must make the same collective calls"
    )


@scene(
    """
    import subprocess
    comm = cc.init()
    refused = "import collectives as cc\\ntry: cc.init()\\nexcept cc.UsageError as e: print(e, flush=True)"
    if not (child := os.fork()):
        exec(refused)
        sys.exit()
    os.waitpid(child, 0)
    subprocess.run([sys.executable, "-c", refused])
    say(cc.all_reduce(comm, RANK + 1))
    """,
    2,
    ("tcp, two hosts",),
)
def test_a_ranks_child_cannot_take_its_place_and_does_it_no_harm(ran):
    ran.ended_well("3")
    assert ran.stdout.count("init: this process is a child of a rank") == 4


@scene(
    CATCH
    + HAS_EXITED
    + """
    import threading
    comm = cc.init(timeout=None)
    pids = cc.all_gather_object(comm, os.getpid())
    if RANK == 1:
        cc.send(comm, np.ones(4_000_000), 0, async_op=True)
        killer = threading.Timer(3, os.kill, (os.getpid(), signal.SIGKILL))
        killer.daemon = True
        killer.start()
    else:
        while not has_exited(pids[1]):
            time.sleep(0.05)
        report(lambda: cc.recv(comm, 1))
    """,
    2,
    ON_TCP,
)
def test_a_message_whose_sender_is_killed_while_it_exits_is_not_waited_for(ran):
    assert lost_by(ran, 0) == "[1] rank 1 has exited"


@scene(
    """
    import socket
    from support.paths import takes
    comm, x = cc.init(), np.ones(1)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = cc.broadcast_object(comm, probe.getsockname()[1])
    cc.barrier(comm)
    if not (child := os.fork()):
        own = cc.init("tcp", address=f"127.0.0.1:{port}", rank=1 - RANK, size=2)
        cc.all_reduce(own, x)
        with takes(fast=True):
            cc.all_reduce(own, x)
        sys.exit(say("child", x))
    os.waitpid(child, 0)
    time.sleep(0.5 * RANK)
    say("parent", cc.all_reduce(comm, x))
    """,
    2,
    ON_TCP,
)
def test_a_ranks_child_may_join_another_job_at_full_speed(ran):
    ran.ended_well("child [4.]", "parent [2.]")


@scene(
    """
    from collectives.comm._group.communicator import RankGroup, group_of
    comm = cc.init()
    if RANK == 1:
        RankGroup._start_fast_path = lambda self: os.kill(os.getpid(), signal.SIGKILL)
    try:
        VARIANT
    except cc.PeerLostError as error:
        say(RANK, error.lost_ranks, error)
    """,
    2,
    ("tcp",),
    {"init": "cc.init()", "split": "comm.split(0)", "new_group": "group_of(comm).subgroup([0, 1], None)"},
)
def test_a_death_while_a_communicator_is_made_names_the_call_that_makes_it(ran, request):
    call = request.node.callspec.id.removesuffix("-tcp")
    assert lost_by(ran, 0) == f"[1] {call}: rank 1 {KILLED}"
