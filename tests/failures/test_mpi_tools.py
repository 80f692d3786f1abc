"""`python -m mpi4py` and MPI profilers work as they do without this package."""

import shutil

import pytest
from scenes import scene

UNDER_MPI4PY = ("-m", "mpi4py", "job.py")


@scene(
    """
    import atexit
    def main():
        comm = cc.init(timeout=None)
        from mpi4py import MPI
        if RANK == 0:
            atexit.register(say, "handler ran")
            VARIANT
        MPI.COMM_WORLD.Barrier()
    def leave_block(comm):
        with comm:
            sys.exit("bad input")
    main()
    """,
    command=UNDER_MPI4PY,
    variants={
        "message": "sys.exit('bad input')",
        "status": "print('bad input', file=sys.stderr); raise SystemExit(3)",
        "with block": "leave_block(comm)",
        "background call": "cc.barrier(comm, async_op=True); sys.exit('bad input')",
    },
)
def test_a_failing_exit_ends_the_job_while_a_peer_is_in_raw_mpi(ran):
    ran.ended_badly("bad input", "[rank 0] exits with status")
    ran.said("handler ran")


@scene(
    """
    import mpi4py.run
    from mpi4py import MPI
    comm = cc.init(timeout=None)
    if RANK == 0:
        mpi4py.run.set_abort_status(5)
    else:
        MPI.COMM_WORLD.Barrier()
    """
)
def test_a_script_may_set_the_abort_status_itself(ran):
    ran.ended_badly("[rank 0] exits with status 5")


@scene(
    """
    comm = cc.init(timeout=None)
    if not (child := os.fork()):
        sys.exit(3)
    say("child", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    cc.barrier(comm)
    if RANK == 0:
        sys.exit(0)
    time.sleep(1)
    say("saved")
    """,
    command=UNDER_MPI4PY,
)
def test_a_good_exit_or_a_childs_ends_nothing(ran):
    ran.ended_well("child 3", "saved")


PROFILER = r"""
    #define _GNU_SOURCE
    #include <dlfcn.h>
    #include <stdio.h>
    #include <stdlib.h>

    /* Says that it has seen the call, and gives the library's own function. */
    static void *seen(const char *name) {
        dprintf(1, "saw %s\n", name + 1);
        return dlsym(dlopen(getenv("MPI_MODULE"), RTLD_LAZY), name);
    }
    int MPI_Init(int *c, char ***v) { return ((int (*)(int *, char ***))seen("PMPI_Init"))(c, v); }
    int MPI_Init_thread(int *c, char ***v, int level, int *given) {
        return ((int (*)(int *, char ***, int, int *))seen("PMPI_Init_thread"))(c, v, level, given);
    }
    int MPI_Finalize(void) { return ((int (*)(void))seen("PMPI_Finalize"))(); }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@scene(
    """
    import subprocess
    if "MPI_MODULE" not in os.environ:
        import mpi4py
        mpi4py.rc(initialize=False)
        from mpi4py import MPI
        library = os.path.abspath(f"profiler{RANK}.so")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, "profiler.c", "-ldl"], check=True)
        os.environ.update(LD_PRELOAD=library, MPI_MODULE=MPI.__file__)
        os.execv(sys.executable, sys.orig_argv)
    import mpi4py
    mpi4py.rc.threads = RANK == 0
    say("sum", cc.all_reduce(cc.init(), RANK + 1))
    """,
    files={"profiler.c": PROFILER},
)
def test_a_preloaded_profiler_sees_init_and_finalize(ran):
    ran.ended_well()
    assert sorted(ran.stdout.splitlines()) == [
        *("saw MPI_Finalize", "saw MPI_Finalize", "saw MPI_Init", "saw MPI_Init_thread", "sum 3", "sum 3")
    ]
