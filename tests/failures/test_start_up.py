"""Launchers, MPI libraries, a user's own mpi4py, and what `init` does to the process."""

import os
import subprocess
from importlib.util import find_spec

import pytest
from scenes import BOTH, scene
from support import jobs

import collectives as cc
from collectives.comm._system import launchers

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
TORCHRUN = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=localhost:0"
TORCHRUN += " --local-addr=localhost"
SMALL_SHM = ("unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh")


@pytest.fixture
def launched_with(monkeypatch):
    def launch(variables):
        for name, value in (pair.split("=") for pair in variables.split()):
            monkeypatch.setenv(name, value)
        return launchers.detect()

    return launch


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ("", None),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0", None),
        ("RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 TORCHELASTIC_RUN_ID=a", None),
        ("PMI_RANK=x PMI_SIZE=", None),
        ("SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 PMI_RANK=5 PMI_SIZE=8", (5, 8, 1)),
        (
            "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0 PMI_RANK=6 PMI_SIZE=8 MPI_LOCALRANKID=2",
            (6, 8, 2),
        ),
        ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1", (3, 4, 1)),
        ("PMI_RANK=3 PMI_SIZE=4 RANK=0 WORLD_SIZE=2 LOCAL_RANK=0", (3, 4, 0)),
        ("PMI_ID=1 MPI_LOCALNRANKS=2 MPI_LOCALRANKID=1", (1, 2, 1)),
    ],
)
def test_launchers_are_known_by_their_variables(launched_with, variables, place):
    found = launched_with(variables)
    assert (found and found[1:]) == place


@pytest.mark.parametrize("backend", ["auto", "mpi", ["mpi", "noop"]], ids=["auto", "named", "list"])
def test_torchruns_variables_without_a_meeting_point_are_refused(launched_with, backend):
    launched_with(
        "RANK=1 WORLD_SIZE=4 LOCAL_RANK=1 TORCHELASTIC_RUN_ID=a SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"
    )
    with pytest.raises(cc.LaunchError, match="mpirun -n 4"):
        cc.init(backend)


@needs_torch
@scene(
    """
    for _ in range(2):
        with cc.init() as comm:
            say(comm.backend, comm.local_size, cc.all_reduce(comm, RANK + 1))
    if RANK == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
    cc.barrier(cc.init())
    say("restarts", os.environ["TORCHELASTIC_RESTART_COUNT"])
    """,
    None,
    command=(*TORCHRUN.split(), "--max-restarts=1", "job.py"),
    env={"MPI4PY_LIBMPI": "no-such-library"},
)
def test_torchrun_needs_no_mpi_and_may_restart_the_ranks(ran):
    ran.ended_well("tcp 2 3", "restarts 1")


@scene(
    """
    import socket
    from mpi4py import MPI
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = MPI.COMM_WORLD.bcast(probe.getsockname()[1])
    os.environ["COLLECTIVES_HOST_NAME"] = f"host{RANK}"
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(RANK), WORLD_SIZE="2")
    VARIANT
    say(default.backend, other.backend, cc.all_reduce(other, RANK + 1), cc.all_reduce(default, RANK + 2))
    time.sleep(RANK)
    """,
    variants={
        "MPI first": "default, other = cc.init(), cc.init('tcp')",
        "TCP first": "other, default = cc.init('tcp'), cc.init()",
    },
)
def test_under_mpirun_mpi_is_the_default_and_tcp_can_be_had(ran):
    ran.ended_well("mpi tcp 3 5")


@scene(
    """
    os.environ.update(SLURM_PROCID=str(RANK), SLURM_STEP_NUM_TASKS="2", SLURM_LOCALID=str(RANK))
    del os.environ["RANK"], os.environ["WORLD_SIZE"], os.environ["LOCAL_RANK"]
    comm = cc.init()
    say(comm.backend, cc.all_reduce(comm, comm.rank + 1))
    """,
    places=("tcp",),
)
def test_srun_without_mpi_meets_at_the_master_address_and_says_so(ran):
    ran.ended_well("tcp 3")
    assert ran.stderr.count("RuntimeWarning") == 1 and "mpi: no MPI library could be loaded" in ran.stderr


@scene(
    "VARIANT; cc.init()",
    None,
    variants={"we load MPI": "pass", "the user loads MPI": "from mpi4py import MPI"},
    env={"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "0"},
)
def test_a_launcher_that_the_library_cannot_see_is_refused(ran):
    if jobs.VENDOR == "openmpi" and "LaunchError" not in ran.stderr:
        pytest.skip("Open MPI refuses this launcher by itself")
    ran.ended_badly("LaunchError: srun started 2 processes", "own mpirun")


OTHER_MPIRUN = os.environ.get("COLLECTIVES_TEST_OTHER_MPIRUN", "")


@pytest.mark.skipif(not OTHER_MPIRUN, reason="COLLECTIVES_TEST_OTHER_MPIRUN names no mpirun of another MPI")
@scene("cc.init()", None, before=(OTHER_MPIRUN, "-n", "2"))
def test_another_mpis_launcher_is_refused(ran):
    ran.ended_badly("LaunchError", "started 2 processes", "own mpirun")


@scene(
    """
    import faults
    VARIANT
    for backend in ("auto", ["mpi", "noop"]):
        comm = cc.init(backend)
        say(comm.backend, cc.all_reduce(comm, np.arange(3)))
    with faults.raises(cc.BackendUnavailableError, "no MPI library could be loaded", "pip install"):
        cc.init("mpi")
    say(cc.testing.run(2, lambda comm: cc.all_reduce(comm, comm.rank + 1)))
    os.environ.update(PMI_RANK="0", PMI_SIZE="2")
    with faults.raises(cc.BackendUnavailableError):  # never two copies of rank 0
        cc.init()
    """,
    None,
    variants={
        "no mpi4py": "sys.modules['mpi4py'] = None",
        "no library": "os.environ['MPI4PY_LIBMPI'] = 'nowhere/libmpi.so'",
        "broken library": "os.environ['MPI4PY_LIBMPI'] = os.path.abspath('job.py')",
    },
)
def test_without_a_working_mpi_no_op_works(ran):
    ran.ended_well("noop [0 1 2]", "[3, 3]")
    assert ran.stdout.count("noop") == 2


@scene(
    """
    import atexit, mpi4py
    def last_words():
        from mpi4py import MPI
        say("atexit", MPI.COMM_WORLD.allreduce(RANK + 1), cc.all_reduce(comm, RANK + 2))
    atexit.register(last_words)
    settings = lambda: (mpi4py.rc.initialize, mpi4py.rc.finalize)
    before = settings()
    VARIANT
    comm = cc.init()
    from mpi4py import MPI
    import faults
    assert settings() == before
    assert MPI.Is_thread_main()
    say("level", MPI.Query_thread() == getattr(MPI, "THREAD_" + mpi4py.rc.thread_level.upper()))
    with faults.raises(MPI.Exception):
        MPI.COMM_WORLD.send(1, dest=99)
    waiting = MPI.COMM_WORLD.irecv(source=1 - RANK)
    say("async", cc.all_reduce(comm, np.array([RANK + 1]), async_op=True).wait())
    import threading
    has_thread = any(thread.name == "collectives-worker" for thread in threading.enumerate())
    assert has_thread == (MPI.Query_thread() == MPI.THREAD_MULTIPLE)
    cc.init().close()
    MPI.COMM_WORLD.send(f"from {RANK}", 1 - RANK)
    say(waiting.wait())
    class Holder:
        def __del__(self, world=MPI.COMM_WORLD, write=os.write):
            world.Barrier()
            write(1, b"destructor\\n")
    holder = Holder()
    """,
    variants={
        "imported later": "pass",
        "imported first": "from mpi4py import MPI",
        "funneled": "mpi4py.rc.thread_level = 'funneled'",
    },
)
def test_a_users_own_mpi4py_behaves_as_usual(ran):
    ran.ended_well("level True", "async [3]", "from 0", "from 1", "atexit 3 5")
    assert ran.stderr == ""


@scene(
    """
    import faults
    VARIANT
    comm = cc.init()
    from mpi4py import MPI
    with comm.split(0) as sub:
        cc.send(sub, np.ones(3), 1 - RANK)
        cc.barrier(sub)
        time.sleep(RANK / 2)
        MPI.Finalize()
    with faults.raises(cc.UsageError, "closed"):
        cc.barrier(comm)
    with faults.raises(cc.BackendUnavailableError, "finalised"):
        cc.init()
    say("done", RANK)
    """,
    variants={
        "imported later": "pass",
        "started by hand": "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; MPI.Init()",
    },
)
def test_a_user_may_finalise_mpi(ran):
    ran.ended_well("done 0", "done 1")
    assert ran.stderr == ""


@scene(
    """
    import faults, subprocess
    VARIANT
    comm = cc.init()
    cc.barrier(comm, async_op=True).wait()
    for ending, status in [("break", 0), ("sys.exit(3)", 3), ("1 / 0", 1)]:
        if not (child := os.fork()):
            for call in [*faults.COLLECTIVES.values(), lambda comm: cc.recv(comm, 0), lambda _: cc.init()]:
                with faults.raises(cc.UsageError, "child of a rank"):
                    call(comm)
            comm.close()
            if ending == "break":
                break
            eval(ending)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status
    else:
        code = "import collectives; collectives.init()"
        assert b"child of a rank" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr
        say("total", cc.all_reduce(comm, np.array([RANK + 1])))
    """,
    variants={"we load MPI": "pass", "the user loads MPI": "from mpi4py import MPI"},
)
def test_children_cannot_communicate_and_leave_mpi_alone(ran):
    ran.ended_well("total [3]")
    assert ran.stderr.count("ZeroDivisionError") == 2


@needs_torch
@scene(
    """
    import faults, torch
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 4
        def __getitem__(self, index):
            with faults.raises(cc.UsageError, "child of a rank"):
                cc.init()
            return torch.tensor([index * 10.0 + RANK])
    if __name__ == "__main__":
        comm = cc.init()
        say("threads", torch.get_num_threads() <= max(1, os.cpu_count() // 2))
        for method in ("fork", "spawn"):
            loader = torch.utils.data.DataLoader(Rows(), 2, num_workers=1, multiprocessing_context=method)
            say(method, [cc.all_reduce(comm, batch).flatten().tolist() for batch in loader])
    """
)
def test_dataloader_workers_train_and_leave_mpi_alone(ran):
    sums = [[1.0, 21.0], [41.0, 61.0]]
    ran.ended_well(f"fork {sums}", f"spawn {sums}", "threads True")


@pytest.mark.skipif(
    subprocess.run(["sh", "-c", '"$@"', "sh", *SMALL_SHM, "true"], capture_output=True).returncode != 0,
    reason="needs a private mount namespace",
)
@scene(
    """
    comm = cc.init()
    room = os.statvfs("/dev/shm")
    say("room", room.f_blocks * room.f_frsize >> 20)
    counting = np.arange(1 << 24, dtype=np.float64)
    for x in (np.empty(1 << 24), cc.shared_zeros(comm, 1 << 24, np.float64)):
        np.add(counting, comm.rank, out=x)
        assert (cc.all_reduce(comm, x) == 2 * counting + 1).all()
    """,
    2,
    BOTH,
    before=SMALL_SHM,
)
def test_a_small_dev_shm_is_no_limit(ran):
    ran.ended_well("room 64")


TWO_CORES = ("taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:2])))
COUNT_THREADS = """
    from threadpoolctl import threadpool_info
    count = lambda: {library["num_threads"] for library in threadpool_info()}
    before = count()
    comm = cc.init()
    say(count() == before, count(), os.environ.get("OMP_NUM_THREADS"))
"""


@scene(COUNT_THREADS, 4, before=TWO_CORES, env={"PRTE_MCA_hwloc_default_binding_policy": "none"})
def test_four_ranks_on_two_cores_get_one_compute_thread_each(ran):
    ran.ended_well()
    assert ran.stdout.count(" {1} 1\n") == 4


@scene(COUNT_THREADS, 2, before=TWO_CORES, env={"OPENBLAS_NUM_THREADS": "2"})
def test_a_users_thread_count_is_left_alone(ran):
    ran.ended_well()
    assert ran.stdout.count("True") == ran.stdout.count("None") == 2
