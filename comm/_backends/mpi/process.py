"""A rank's process: who may start MPI, and starting it."""

import os
import sys
from functools import cache
from typing import TYPE_CHECKING

from collectives.comm._base.arguments import DEFAULT_TIMEOUT
from collectives.comm._base.errors import BackendUnavailableError, LaunchError, UsageError
from collectives.comm._runtime.endpoint import IN_CHILD
from collectives.comm._runtime.progress import PROGRESS
from collectives.comm._system import launchers

if TYPE_CHECKING:
    from mpi4py import MPI

_RANK_PID = "COLLECTIVES_RANK_PID"  # children inherit it along with the launcher's variables


def refuse_in_child(call: str) -> None:
    launcher = launchers.detect()
    if launcher is None or not launcher.starts_mpi:
        return
    pid = str(os.getpid())
    if launchers.in_multiprocessing_child() or os.environ.get(_RANK_PID, pid) != pid:
        raise UsageError(f"{call}: {IN_CHILD}")


def no_mpi_job(launcher: launchers.Launcher) -> LaunchError:
    return LaunchError(
        f"{launcher.describe()}, but it starts no MPI job, so each would be rank 0 of 1. "
        f'Use the "tcp" back end, or `mpirun -n {launcher.size} python ...`'
    )


def start_mpi(timeout: float | None = DEFAULT_TIMEOUT) -> "MPI.Intracomm":
    """Start MPI if need be, and return its world."""
    refuse_in_child("init")
    launcher = launchers.detect()
    if launcher and launcher.name == launchers.TORCHRUN:
        raise no_mpi_job(launcher)
    finalizes = load_mpi()
    from mpi4py import MPI

    if MPI.Is_finalized():
        raise BackendUnavailableError("MPI has been finalised, and cannot start again in this process")
    library = MPI.get_vendor()[0]
    if not MPI.Is_initialized():
        from .init import initialize, would_abort

        if launcher and would_abort(launcher):
            raise _wrong_launcher(launcher, library)
        initialize(launcher, timeout)
    if _guard_process(finalizes) != os.getpid():
        raise UsageError(f"init: {IN_CHILD}")
    if launcher and launcher.started_several and MPI.COMM_WORLD.size == 1:
        raise _wrong_launcher(launcher, library) if launcher.starts_mpi else no_mpi_job(launcher)
    if launcher:
        os.environ[_RANK_PID] = str(os.getpid())
    return MPI.COMM_WORLD


def _wrong_launcher(launcher: launchers.Launcher, library: str) -> LaunchError:
    return LaunchError(
        f"{launcher.describe()}, but {library} cannot see {'them' if launcher.size else 'the job'}. "
        f"Use that library's own mpirun (look in {os.path.dirname(sys.executable)}), or point "
        "MPI4PY_LIBMPI at the launcher's library. Under Slurm, try `srun --mpi=pmix` or `--mpi=pmi2`"
    )


@cache
def load_mpi() -> bool:
    """Import mpi4py without starting MPI. Returns whether finalising it falls to us."""
    if "mpi4py.MPI" in sys.modules:
        return False
    try:
        import mpi4py

        # Its start cannot be watched, and it would finalise in forked children too. It reads these
        # settings once, on import.
        usual = {"initialize": mpi4py.rc.initialize, "finalize": mpi4py.rc.finalize}
        mpi4py.rc(initialize=False, finalize=False)
        try:
            from mpi4py import MPI  # noqa: F401
        finally:
            overruled = mpi4py.rc.finalize  # by MPI4PY_RC_FINALIZE
            mpi4py.rc(**usual)
    except (ImportError, RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise BackendUnavailableError(
            f"no MPI library could be loaded ({reason}). "
            "Load your site's MPI, or `pip install 'tensor-collectives[mpich]'`"
        ) from error
    return usual["finalize"] is not False and not overruled


@cache
def _guard_process(finalizes: bool) -> int:
    """Returns the id of the process that MPI belongs to."""
    from mpi4py import MPI

    from .init import finalize_last
    from .shutdown import MPIShutdown

    PROGRESS.job_size = MPI.COMM_WORLD.size
    MPIShutdown(PROGRESS, finalize_last if finalizes else None)
    return os.getpid()
