"""How a rank's process ends, in a way that leaves no other rank waiting."""

import os
import signal
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import TracebackType
from typing import ClassVar, NoReturn

from collectives.comm._base import untaken
from collectives.comm._base.errors import ECHOES, name_ranks
from collectives.comm._base.last_words import OUTPUT_DELAY, AfterAtexit, announce, flush_output

from .endpoint import Endpoint, endpoints_of
from .progress import ProgressEngine
from .waiting import poll_until

_ECHO_DELAY = 0.7  # an error that another rank caused waits longer, so that the cause gets printed
_LEISURE = 5  # an exiting rank sleeps this many times longer than one that waits in a call
TIMED_OUT_GRACE = 5  # seconds that an exiting rank gives the ranks that missed a deadline
_HEALTHY_GRACE = 60  # and the least that it gives the others, which may be saving their work


class Shutdown(ABC):
    """Hooks into the ways out of a rank's process.

    An uncaught exception, or a background call's error that nobody took, ends the whole job. Any other exit
    sends close notices, and waits for as long as the back end needs. In a forked child the hooks do nothing.
    """

    _all: ClassVar[list["Shutdown"]] = []  # one for each network that the process has used

    def __init__(self, progress: ProgressEngine, rank: int, has_peers: bool) -> None:
        self._progress, self._has_peers, self._pid = progress, has_peers, os.getpid()
        self.rank = rank  # for its last words
        self._chosen_status: int | None = None  # set once the user has called `abort`
        self._previous_hook = sys.excepthook
        if has_peers:
            sys.excepthook = self._on_exception
        AfterAtexit(self.on_exit)
        self._all.append(self)

    @classmethod
    def of_job(cls) -> "Shutdown | None":
        """The one that can end this process's job, if it is still in one."""
        in_job = [each for each in cls._all if each._is_in_job()]
        return max(in_job, key=lambda each: each._has_peers, default=None)

    def abort(self, text: str, status: int) -> NoReturn:
        """End every rank with the user's status, whatever the other threads do meanwhile."""
        self._chosen_status = status
        self._abort(text, status)

    @abstractmethod
    def _end_all_ranks(self, status: int) -> NoReturn: ...

    @abstractmethod
    def _may_exit(self, endpoints: Sequence[Endpoint]) -> bool:
        """Once `endpoints` have sent their close notices."""

    @abstractmethod
    def _end_well(self) -> None:
        """The process is ending well. This calls `_leave`."""

    def _is_in_job(self) -> bool:
        return os.getpid() == self._pid

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if not self._is_in_job():
            self._previous_hook(kind, error, traceback)
        elif self._previous_hook is sys.__excepthook__ or isinstance(error, KeyboardInterrupt):
            self._end_job(error, _report(error))
        else:
            try:
                self._previous_hook(kind, error, traceback)
            except BaseException:
                self._end_job(error, _report(error))
            else:
                self._end_job(error)

    def on_exit(self, really: bool) -> None:
        if not self._is_in_job():
            return
        if self._chosen_status is not None:
            self._end_all_ranks(self._chosen_status)
        if self._has_peers and (error := uncaught_error()):  # a later hook has replaced ours
            self._end_job(error)
        if self._has_peers and (report := untaken.report()):
            self._abort(report)
        self._end_well()

    def _end_job(self, error: BaseException, report: str = "") -> None:
        """After an uncaught exception. If it returns, Python goes on to exit with that error."""
        self._abort_after(error, report)

    def _abort_after(self, error: BaseException, report: str) -> NoReturn:
        self._abort(
            report or f"uncaught {type(error).__name__}; ending the job",
            status_after(error),
            _ECHO_DELAY if isinstance(error, ECHOES) else OUTPUT_DELAY,
        )

    def _abort(self, text: str, status: int = 1, delay: float = OUTPUT_DELAY) -> NoReturn:
        """Print `text` and end every rank."""
        try:
            announce(self.rank, text)
            time.sleep(delay)
        finally:
            self._end_all_ranks(status if self._chosen_status is None else self._chosen_status)

    def _leave(self) -> set[int]:
        """Send close notices, and wait until it may exit: without limit, unless a communicator has failed.
        Returns the ids of the ranks that have missed a deadline."""
        progress, timed_out_ranks = self._progress, set[int]()
        flush_output()  # another rank may end the job while this one waits
        endpoints = endpoints_of(progress)

        def watch(waited: float) -> None:
            with progress.lock:
                awaited = {each.ids[peer] for each in endpoints for peer in each.still_open}
            if waited > (TIMED_OUT_GRACE if awaited and awaited <= timed_out_ranks else limit):
                still = f", and {name_ranks(awaited)} did not exit" if awaited else ""
                self._abort(f"ending the job, as a communicator failed{still}. {failed[0].failure}")

        def may_exit() -> bool:
            is_gpu_busy = not all(isinstance(each, Endpoint) for each in list(progress.endpoints))
            return not is_gpu_busy and self._may_exit(endpoints)

        try:
            progress.leave("has exited")
            failed = [each for each in endpoints if each.failure and not each.outlived]
            timed_out_ranks = {each.ids[peer] for each in failed for peer in each.timed_out_ranks}
            limit = max([_HEALTHY_GRACE, *(each.timeout or 0 for each in failed)])
            poll_until(progress, may_exit, watch if failed else None, _LEISURE)
        except BaseException as error:  # from a signal handler, say; the others must not wait for us
            self._abort_after(error, _report(error))
        return timed_out_ranks


def status_after(error: BaseException) -> int:
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def uncaught_error() -> BaseException | None:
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
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("collectives", "threading")
    ]
    return f"KeyboardInterrupt{places[-1] if places else ''}"
