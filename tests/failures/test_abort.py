"""One rank's abort ends the job with its status, from wherever it is called."""

import threading
import time

import pytest
from scenes import EVERYWHERE, scene
from support import own_backend

import collectives as cc

MPI_AND_TCP = ("one host", "tcp")


def ended_with(ran, status, rank=1):
    assert ran.status == status, repr(ran)
    assert ran.stderr.count(f"[rank {rank}] called abort with status {status} at job.py:") == 1, repr(ran)
    assert "Traceback" not in ran.stderr, repr(ran)


@scene(
    """
    comm = cc.init(timeout=None)
    part = comm.split(comm.rank)
    cc.barrier(comm)
    try:
        if comm.rank == 1:
            print("unflushed", end="")
            cc.abort(part, 42)
        if comm.rank == 2:
            time.sleep(FOR_EVER)
        while comm.rank == 3:
            pass
        cc.barrier(comm)
    finally:
        say("went on")
    """,
    4,
    EVERYWHERE,
)
def test_it_ends_ranks_that_wait_sleep_and_compute(ran):
    ended_with(ran, 42)
    assert "unflushed" in ran.stdout and "went on" not in ran.stdout


@pytest.mark.slow
@scene(
    """
    import subprocess
    if len(sys.argv) == 1:  # the launcher tells only of the first rank to fail
        say(RANK, subprocess.call([sys.executable, "job.py", "rank"]))
        sys.exit()
    comm = cc.init(timeout=None)
    if comm.rank == 1:
        cc.abort(comm, 42)
    if comm.rank == 2:
        comm.close()
        print("unflushed")
        time.sleep(FOR_EVER)
    cc.recv(comm, 1) if comm.rank else sum(1 for _ in iter(int, 1))
    """,
    4,
    ("tcp", "tcp, two hosts"),
)
def test_without_mpi_every_rank_exits_with_the_status(ran):
    ran.ended_well("0 42", "1 42", "2 42", "3 42")
    assert "unflushed" in ran.stdout and len(ran.stderr.splitlines()) == 1, repr(ran)


@pytest.mark.slow
@scene(
    """
    import atexit, threading
    comm = cc.init(timeout=None)
    abort = lambda *_: cc.abort(comm, 7)

    def closed():
        comm.close()
        abort()
    def failed():
        try:
            cc.barrier(comm, timeout=0.1)
        except cc.CollectiveTimeoutError:
            abort()
    def thread():
        threading.Timer(0.2, abort).start()
        cc.barrier(comm)
    def thread_as_main_ends():
        threading.Thread(target=abort, daemon=True).start()
        time.sleep(0.1)
    def handler():
        signal.signal(signal.SIGALRM, abort)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        cc.barrier(comm)
    def at_exit():
        atexit.register(abort)

    VARIANT() if comm.rank == 1 else time.sleep(FOR_EVER)
    """,
    places=MPI_AND_TCP,
    variants={
        name: name for name in ["closed", "failed", "thread", "thread_as_main_ends", "handler", "at_exit"]
    },
)
def test_from_any_state(ran):
    ended_with(ran, 7)


@pytest.mark.slow
@scene(
    """
    comm = cc.init()
    cc.abort(comm, 0) if comm.rank == 1 else time.sleep(FOR_EVER)
    """,
    places=MPI_AND_TCP,
)
def test_status_0_ends_the_job_too(ran):
    ended_with(ran, 0)


@pytest.mark.slow
@scene("cc.abort(cc.init(), 9)", 3, MPI_AND_TCP)
def test_all_ranks_may_call_it(ran):
    assert ran.status == 9, repr(ran)


@pytest.mark.slow
@scene(
    """
    import atexit, threading
    VARIANT
    """,
    None,
    variants={
        "no-op": "cc.abort(cc.init(), 5)",
        "thread": "threading.Thread(target=cc.abort, args=(cc.init(), 5)).start(); time.sleep(FOR_EVER)",
        "at exit": "atexit.register(cc.abort, cc.init(), 5)",
        "mpi": "cc.abort(cc.init('mpi'), 5)",
    },
)
def test_a_rank_that_is_alone(ran):
    assert ran.status == 5 and "[rank 0] called abort with status 5" in ran.stderr, repr(ran)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "status"), [(1, 3), (3, 3), (2, 0)])
def test_spawn_names_the_rank_and_the_status(size, status):
    def fn(comm):
        if comm.rank == size - 1:
            cc.abort(comm, status)
        time.sleep(10_000) if comm.rank else cc.barrier(comm)

    with pytest.raises(
        cc.DistributedError, match=f"spawn: rank {size - 1} called abort with status {status} at"
    ):
        cc.spawn(size, fn)


def test_the_no_op_communicator_raises_system_exit(capsys):
    with pytest.raises(SystemExit) as caught:
        cc.abort(cc.NoOpCommunicator())
    assert caught.value.code == 1
    assert capsys.readouterr().err.startswith("[rank 0] called abort with status 1 at test_abort.py:")


def test_testing_run_ends_its_threads_and_raises():
    threads = []

    def fn(comm):
        threads.append(threading.current_thread())
        part = comm.split(comm.rank)
        cc.barrier(comm)
        if comm.rank == 1:
            part.close()
            cc.abort(part, 3)
        while comm.rank == 2:
            pass
        cc.barrier(comm)

    with pytest.raises(
        cc.DistributedError, match=r"testing\.run: rank 1 called abort with status 3 at test_abort"
    ):
        cc.testing.run(3, fn, timeout=None)
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()


def test_the_error_that_led_to_an_abort_comes_first():
    def fn(comm):
        if comm.rank == 0:
            raise ValueError("the cause")
        try:
            cc.barrier(comm)
        finally:
            cc.abort(comm)

    with pytest.raises(ValueError, match="the cause"):
        cc.testing.run(2, fn)


@pytest.mark.parametrize("status", [-1, 256, 1.0, "1", None, True])
def test_a_bad_status_is_refused(status):
    with pytest.raises(cc.UsageError, match="abort: status must be an integer from 0 to 255"):
        cc.abort(cc.NoOpCommunicator(), status)


def test_it_needs_a_communicator_that_can_end_its_ranks():
    def fn(comm):
        with pytest.raises(cc.UsageError, match="abort: this needs a built-in communicator"):
            cc.abort(comm)

    own_backend.run(2, fn)
    with pytest.raises(cc.UsageError, match="abort: the first argument must be a communicator"):
        cc.abort(3)
