"""How a rank's process ends, in a way that leaves no other rank waiting."""

import atexit
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import NoReturn

from collectives.comm._base.errors import CollectiveTimeoutError, MismatchError, PeerLostError, name_ranks
from collectives.comm._runtime.endpoint import Endpoint
from collectives.comm._runtime.progress import ProgressEngine
from collectives.comm._runtime.waiting import sleep_after

#: What one rank's fault causes on the others, from the most telling to the least.
ECHOES = (MismatchError, CollectiveTimeoutError, PeerLostError)

_OUTPUT_DELAY = 0.2  # seconds for the launcher to forward a rank's last words before the job ends
_TIMED_OUT_GRACE = 5  # seconds that an exiting rank gives the ranks that missed a deadline
_HEALTHY_GRACE = 60  # and the least that it gives the others, which may be saving their work


class _AfterAtexit:
    """Calls a function once all `atexit` handlers have run, which is when Python drops their arguments.
    Users' handlers may communicate, whenever they were registered."""

    def __init__(self, function: Callable[[bool], None]) -> None:
        self._function = function
        atexit.register(id, self)

    def __del__(self) -> None:
        self._function(sys._getframe().f_back is None)  # multiprocessing drops them too, from Python code


class Ending:
    """Hooks into every way out of the process. `finalize` is None if that is left to mpi4py or the user."""

    def __init__(self, progress: ProgressEngine, finalize: Callable[[], None] | None) -> None:
        from mpi4py import MPI

        self._progress, self._finalize, self._mpi = progress, finalize, MPI
        self._pid, self._rank, self._size = os.getpid(), MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        self._previous_hook = sys.excepthook
        self._child_status: object = None
        self._abort_status = 0
        if self._size > 1:
            sys.excepthook = self._on_exception
            self._watch_abort_status()
        if finalize is None:
            os.register_at_fork(after_in_child=self._watch_child_status)
        _AfterAtexit(self._on_exit)
        on_finalize = MPI.Comm.Create_keyval(delete_fn=lambda *_: self._leave())
        MPI.COMM_SELF.Set_attr(on_finalize, True)

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if os.getpid() != self._pid or self._mpi.Is_finalized():
            self._previous_hook(kind, error, traceback)
        elif self._previous_hook is sys.__excepthook__ or isinstance(error, KeyboardInterrupt):
            self._end_job(error, _report(error))
        else:
            try:
                self._previous_hook(kind, error, traceback)
            except BaseException:
                self._end_job(error, _report(error))
            self._end_job(error)

    def _on_exit(self, really: bool) -> None:
        if self._mpi.Is_finalized():
            return
        if os.getpid() != self._pid:
            if really and self._finalize is None:
                self._end_child()
            return
        if self._size > 1 and (error := _uncaught()):  # a later hook has replaced ours
            self._end_job(error)
        if self._abort_status:  # mpi4py aborts the job after Python's last destructor
            announce(self._rank, f"exits with status {self._abort_status}; ending the job")
            time.sleep(_OUTPUT_DELAY)
            return
        self._leave()
        if self._finalize:
            self._finalize()

    def _end_job(self, error: BaseException, report: str = "") -> NoReturn:
        # An error that another rank caused waits, so that the cause gets printed before the job ends.
        self._abort(
            report or f"uncaught {type(error).__name__}; ending the job",
            128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1,
            delay=0.7 if isinstance(error, ECHOES) else _OUTPUT_DELAY,
        )

    def _abort(self, text: str, status: int = 1, delay: float = _OUTPUT_DELAY) -> NoReturn:
        """Print `text` and end every rank."""
        try:
            announce(self._rank, text)
            time.sleep(delay)
        finally:
            with suppress(self._mpi.Exception):
                self._mpi.COMM_WORLD.Abort(status)
            os._exit(status)  # MPICH's abort can return, before the launcher has acted on it

    def _leave(self) -> None:
        """Send close notices, and wait for the others': without limit, unless a communicator has failed."""
        progress = self._progress
        if os.getpid() != self._pid:
            return
        _flush()  # another rank may end the job while this one waits
        endpoints = [each for each in progress.endpoints if isinstance(each, Endpoint)]
        start = time.monotonic()
        try:
            progress.leave("has exited")
            failed = [each for each in endpoints if each.failure and not each.outlived]
            timed_out_ranks = {each.ids[peer] for each in failed for peer in each.timed_out_ranks}
            limit = max([_HEALTHY_GRACE, *(each.timeout or 0 for each in failed)])
            while progress.endpoints:
                waited = time.monotonic() - start
                with progress.lock:
                    awaited = {each.ids[peer] for each in endpoints for peer in each.still_open}
                if failed and waited > (
                    _TIMED_OUT_GRACE if awaited and awaited <= timed_out_ranks else limit
                ):
                    still = f", and {name_ranks(awaited)} did not exit" if awaited else ""
                    self._abort(f"ending the job, as a communicator failed{still}. {failed[0].failure}")
                time.sleep(5 * sleep_after(waited, len(progress.endpoints)))
                progress.poll()
        except BaseException as error:  # from a signal handler, say; the others must not wait for us
            self._end_job(error, _report(error))
        if (
            timed_out_ranks - progress.exited
        ):  # they closed the communicator, but may never reach MPI_Finalize
            signal.alarm(2 * _TIMED_OUT_GRACE)

    def _watch_abort_status(self) -> None:
        """Under `python -m mpi4py`, a non-zero exit status ends the job, so the rank must wait for nobody.
        mpi4py has no way to read that status back, so this listens as it is set."""
        usual = self._mpi._set_abort_status

        def set_abort_status(status: int) -> None:
            if os.getpid() != self._pid:  # a forked child must not end its parent's job
                return
            self._abort_status = status
            usual(status)
            if status and not self._mpi.Is_finalized():
                for comm in list(self._progress.communicators):
                    comm._drop_background_calls(SystemExit(status))

        self._mpi._set_abort_status = set_abort_status

    def _watch_child_status(self) -> None:
        usual_exit = sys.exit

        def exit(status: str | int | None = None, /) -> NoReturn:
            self._child_status = status
            usual_exit(status)

        sys.exit = exit

    def _end_child(self) -> NoReturn:
        """mpi4py is about to finalise the parent's MPI from this forked child, which breaks the job."""
        status = 1 if _uncaught() else self._child_status
        _flush()
        os._exit(status if isinstance(status, int) else int(status is not None))


def _uncaught() -> BaseException | None:
    """The exception that is ending the program. Shells and pytest also record ones that they survive."""
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None or traceback.tb_frame.f_back or hasattr(sys, "ps1"):
        return None
    return sys.last_value


def _report(error: BaseException) -> str:
    from traceback import format_exception, walk_tb

    if not isinstance(error, KeyboardInterrupt):
        return "".join(format_exception(error))
    places = [
        f" at {os.path.basename(frame.f_code.co_filename)}:{line}"
        for frame, line in walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0]
        not in ("collectives", "concurrent", "threading")
    ]
    return f"KeyboardInterrupt{places[-1] if places else ''}"


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def announce(rank: int, text: str) -> None:
    """Last words, in one write, which keeps the ranks' apart. They also go to the real stderr, because
    some hooks (torch.distributed's) collect `sys.stderr` to print it later, and there is no later."""
    _flush()
    text = "".join(f"[rank {rank}] {line}\n" for line in text.splitlines())
    for stream in {sys.stderr, sys.__stderr__}:
        with suppress(Exception):
            if stream:
                stream.write(text)
                stream.flush()
