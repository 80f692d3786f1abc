"""A rank's process: starting MPI, and ending in a way that leaves no other rank waiting."""

import atexit
import os
import signal
import sys
import time
from contextlib import suppress
from functools import cache
from types import TracebackType
from typing import TYPE_CHECKING

from . import _launcher
from ._errors import (
    BackendUnavailableError,
    CollectiveTimeoutError,
    LaunchError,
    MismatchError,
    PeerLostError,
    UsageError,
    name_ranks,
)
from ._presence import IN_CHILD, Presence
from ._station import Station
from ._waiting import nap_after

if TYPE_CHECKING:
    from mpi4py import MPI

STATION = Station()

_RANK_PID = "COLLECTIVES_RANK_PID"  # children inherit it along with the launcher's variables
_SUSPECT_GRACE = 5  # seconds that an exiting rank gives the ranks that broke a communicator
_BYSTANDER_GRACE = 60  # and the least that it gives the others, which may be saving their work


def refuse_in_child(call: str) -> None:
    if _launcher.detect() is None:
        return
    multiprocessing = sys.modules.get("multiprocessing")
    is_worker = multiprocessing and (
        multiprocessing.parent_process() or getattr(multiprocessing.current_process(), "_inheriting", False)
    )
    if is_worker or os.environ.get(_RANK_PID, str(os.getpid())) != str(os.getpid()):
        raise UsageError(f"{call}: {IN_CHILD}")


def refuse_torchrun(launcher: _launcher.Launcher | None) -> None:
    if launcher and launcher.name == _launcher.TORCHRUN:
        raise LaunchError(
            f"torchrun started {launcher.size} processes, but it starts no MPI job, so each would be rank 0 "
            f"of 1. Use `mpirun -n {launcher.size} python ...` instead"
        )


def start_mpi() -> "MPI.Intracomm":
    """Start MPI if need be, and return its world."""
    refuse_in_child("init")
    launcher = _launcher.detect()
    refuse_torchrun(launcher)
    _load_mpi(launcher)
    from mpi4py import MPI

    if MPI.Is_finalized():
        raise BackendUnavailableError("MPI has been finalised, and cannot start again in this process")
    if not MPI.Is_initialized():
        MPI.Init_thread()
    if launcher and launcher.size > 1 and MPI.COMM_WORLD.size == 1:
        raise _wrong_launcher(launcher, MPI.get_vendor()[0])
    if launcher:
        os.environ[_RANK_PID] = str(os.getpid())
    _guard_process()
    return MPI.COMM_WORLD


def _wrong_launcher(launcher: _launcher.Launcher, library: str) -> LaunchError:
    return LaunchError(
        f"{launcher.name} started {launcher.size} processes, but {library} cannot see them. "
        f"Use that library's own mpirun (look in {os.path.dirname(sys.executable)}), or point "
        "MPI4PY_LIBMPI at the launcher's library. Under Slurm, try `srun --mpi=pmix` or `--mpi=pmi2`"
    )


def _load_mpi(launcher: _launcher.Launcher | None) -> None:
    if "mpi4py.MPI" in sys.modules:
        return
    try:
        import mpi4py

        # mpi4py would finalise in forked children too, and MPICH aborts inside MPI_Init when Open MPI's
        # launcher started it. So we do both ourselves.
        level = mpi4py.rc.thread_level
        mpi4py.rc(initialize=False, finalize=False)
        from mpi4py import MPI
    except (ImportError, RuntimeError, OSError) as error:
        raise BackendUnavailableError(
            f"no MPI library could be loaded ({str(error).splitlines()[0]}). Load your site's MPI, or "
            "`pip install 'tensor-collectives[mpich]'`"
        ) from error
    library = MPI.get_vendor()[0]
    if launcher and launcher.name == _launcher.OPEN_MPI and library in ("MPICH", "Intel MPI"):
        raise _wrong_launcher(launcher, library)
    if not MPI.Is_initialized():
        MPI.Init_thread(getattr(MPI, f"THREAD_{level.upper()}"))
        MPI.COMM_WORLD.Set_errhandler(MPI.ERRORS_RETURN)
        MPI.COMM_SELF.Set_errhandler(MPI.ERRORS_RETURN)
        atexit.register(_finalize, os.getpid())


def _finalize(pid: int) -> None:
    from mpi4py import MPI

    if os.getpid() == pid and not MPI.Is_finalized():
        MPI.Finalize()


@cache
def _guard_process() -> None:
    from mpi4py import MPI

    pid, rank, previous_hook = os.getpid(), MPI.COMM_WORLD.rank, sys.excepthook

    def leave(*_: object) -> None:
        if os.getpid() == pid and STATION.lines:
            _leave(rank)

    def end_job(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if os.getpid() != pid or MPI.Is_finalized():
            previous_hook(kind, error, traceback)
            return
        if isinstance(error, KeyboardInterrupt):
            return abort(f"rank {rank}: interrupted\n", 128 + signal.SIGINT)
        if previous_hook is not sys.__excepthook__:
            previous_hook(kind, error, traceback)
            return abort(f"rank {rank} raised {kind.__name__}; ending the job\n", 1)
        from traceback import format_exception

        # One write keeps the ranks' tracebacks apart. An error that another rank caused waits, so
        # that the cause gets printed before the job ends.
        echo = isinstance(error, PeerLostError | MismatchError | CollectiveTimeoutError)
        text = "".join(f"[rank {rank}] {line}\n" for line in "".join(format_exception(error)).splitlines())
        abort(text, 1, delay=0.7 if echo else 0.2)

    if MPI.COMM_WORLD.size > 1:
        sys.excepthook = end_job
    atexit.register(leave)
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=leave), True)  # if the user finalises MPI


def abort(text: str, status: int, delay: float = 0.2) -> None:
    """Print `text` and end every rank. The delay lets the launcher forward the output."""
    from mpi4py import MPI

    with suppress(OSError, ValueError, KeyboardInterrupt):
        sys.stdout.flush()
        sys.stderr.write(text)
        sys.stderr.flush()
        time.sleep(delay)
    MPI.COMM_WORLD.Abort(status)


def _leave(rank: int) -> None:
    """Say goodbye, and wait for everyone else's: without limit, unless a communicator has failed."""
    lines = [line for line in STATION.lines if isinstance(line, Presence)]
    failed = [line for line in lines if line.failure]
    suspects = {line.ids[peer] for line in failed for peer in line.suspects}
    patience = max([_BYSTANDER_GRACE, *(line.timeout or 0 for line in failed)])
    start = time.monotonic()
    try:
        STATION.leave("has exited")
        while STATION.lines:
            waited = time.monotonic() - start
            awaited = {line.ids[peer] for line in lines for peer in line.still_open}
            if failed and waited > (_SUSPECT_GRACE if awaited <= suspects else patience):
                still = f", and {name_ranks(awaited)} did not exit" if awaited else ""
                abort(
                    f"rank {rank}: ending the job, as a communicator failed{still}. {failed[0].failure}\n",
                    1,
                )
            time.sleep(5 * nap_after(waited))
            STATION.progress()
    except KeyboardInterrupt:
        abort(f"rank {rank}: interrupted\n", 128 + signal.SIGINT)
    if suspects - STATION.exited:  # they closed the communicator, but may never reach MPI_Finalize
        sys.stdout.flush()
        signal.alarm(2 * _SUSPECT_GRACE)
