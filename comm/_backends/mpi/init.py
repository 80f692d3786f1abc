"""MPI_Init, with a watch on it: it waits for every rank, and for ever if one has already exited."""

import ctypes
import os
import signal
import socket
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any

from collectives.comm._base.clock import WARN_AFTER
from collectives.comm._base.errors import name_ranks
from collectives.comm._base.last_words import OUTPUT_DELAY, announce
from collectives.comm._system.launchers import HYDRA, OPEN_MPI, Launcher

_LOOK_EVERY = 1.0  # seconds
_LEAST_TIMEOUT = 60  # processes start at very different speeds

# The programs that start a host's ranks, and their variables for the local rank and the local size.
_STARTERS = {
    HYDRA: (("hydra_pmi_proxy",), "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    OPEN_MPI: (("prterun", "prted", "orted"), "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
}


def initialize(launcher: Launcher | None, timeout: float | None) -> None:
    """What importing mpi4py does, but without the GIL, so that a thread can end a hopeless wait."""
    import mpi4py
    from mpi4py import MPI

    with ExitStack() as stack:
        if launcher and launcher.size != 1:
            over = threading.Event()
            stack.callback(over.set)
            threading.Thread(target=_watch, args=(launcher, timeout, over), daemon=True).start()
        in_main = threading.current_thread() is threading.main_thread()
        if in_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_DFL))
        if mpi4py.rc.threads:
            level = getattr(MPI, f"THREAD_{mpi4py.rc.thread_level.upper()}")
            status = _function("MPI_Init_thread")(None, None, level, ctypes.byref(ctypes.c_int()))
        else:
            status = _function("MPI_Init")(None, None)
        if status:
            raise RuntimeError(f"MPI could not start: error {status}")
    handlers = {"exception": MPI.ERRORS_RETURN, "abort": MPI.ERRORS_ABORT, "fatal": MPI.ERRORS_ARE_FATAL}
    if handler := handlers.get(mpi4py.rc.errors):
        MPI.COMM_WORLD.Set_errhandler(handler)
        MPI.COMM_SELF.Set_errhandler(handler)


def finalize_last() -> None:
    """Have MPI finalised when mpi4py would do it: after Python's last destructor."""
    ctypes.pythonapi.Py_AtExit(_function("MPI_Finalize"))


def would_abort(launcher: Launcher) -> bool:
    """Whether MPI_Init is sure to end the process, because the library cannot talk to this launcher."""
    from mpi4py import MPI

    if launcher.name == OPEN_MPI:
        return MPI.get_vendor()[0] in ("MPICH", "Intel MPI")
    only_pmix = "PMIX_RANK" in os.environ and not {"PMI_FD", "PMI_PORT"} & os.environ.keys()
    build = MPI.Get_library_version()  # MPICH's includes its configure options
    plain_mpich = build.startswith("MPICH Version") and "pmi" not in build.lower()
    return only_pmix and plain_mpich and _function("PMIx_Init") is None


def _function(name: str) -> Any:
    """The C function that mpi4py would call, or None. A preloaded profiler's comes before the library's."""
    from mpi4py import MPI

    return getattr(ctypes.CDLL(None), name, None) or getattr(ctypes.CDLL(MPI.__file__), name, None)


def _watch(launcher: Launcher, timeout: float | None, over: threading.Event) -> None:
    start, gone, warned = time.monotonic(), "", False
    while not over.wait(_LOOK_EVERY):
        waited = time.monotonic() - start
        gone, gone_before = _exited_neighbours(launcher), gone  # at first, some may be yet to start
        if gone and gone == gone_before:
            error = f"PeerLostError: init: {gone} exited without calling it"
        elif timeout is not None and waited > max(timeout, _LEAST_TIMEOUT):
            ranks = f"{launcher.size} ranks" if launcher.size else "ranks"
            error = f"CollectiveTimeoutError: init: not all {ranks} called it within {waited:.0f} s"
        else:
            if waited > WARN_AFTER and not warned:
                warned = True
                announce(launcher.rank, f"init: has waited {waited:.0f} s for the other ranks to call it")
            continue
        if not over.is_set():  # nothing can be raised inside MPI_Init
            announce(launcher.rank, f"collectives.{error}; ending the job")
            time.sleep(OUTPUT_DELAY)
            os._exit(1)


def _exited_neighbours(launcher: Launcher) -> str:
    """Name this host's ranks that have no process, if the launcher shows that."""
    import psutil

    with suppress(psutil.Error, LookupError, ValueError):
        names, local_rank, local_size = _STARTERS[launcher.name]
        starter = [process for process in psutil.Process().parents() if process.name() in names][0]  # noqa: RUF015
        alive = [process for process in starter.children() if process.status() != psutil.STATUS_ZOMBIE]
        expected = int(os.environ[local_size])
        if len(alive) < expected:
            seen = {process.environ().get(local_rank) for process in alive}
            ranks = name_ranks(rank for rank in range(expected) if str(rank) not in seen)
            return ranks if expected == launcher.size else f"local {ranks} of {socket.gethostname()}"
    return ""
