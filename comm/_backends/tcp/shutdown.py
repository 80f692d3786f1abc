"""How the process of a rank without MPI ends.

It need not wait for the other ranks, only until they have what it has sent. An uncaught exception ends the
other ranks, and leaves this one to Python, which runs its `atexit` handlers.
"""

import os
import sys
import time
from collections.abc import Sequence
from functools import cache
from typing import NoReturn

from collectives.comm._base.errors import format_error
from collectives.comm._base.last_words import announce, flush_output
from collectives.comm._bootstrap.launcher_link import Event, LauncherLink
from collectives.comm._runtime.endpoint import Endpoint, endpoints_of
from collectives.comm._runtime.progress import PROGRESS
from collectives.comm._runtime.shutdown import Shutdown, status_after
from collectives.comm._runtime.waiting import poll_until
from collectives.comm._system import launchers

from .connector import Connector
from .job import JOBS

_LAST_WORDS_SECONDS = 1.0  # for the peers to hear that the job has ended
_ORDER_SECONDS = 5.0  # and to take the order to exit, which one that holds the GIL cannot


class TCPShutdown(Shutdown):
    _has_ended_the_job = False

    def on_exit(self, really: bool) -> None:
        self._tell_launcher()
        super().on_exit(really)

    def _tell_launcher(self) -> None:
        if os.getpid() == self._pid and (link := LauncherLink.of_this_process()):
            link.report(Event.ENDING)

    def _is_in_job(self) -> bool:
        return super()._is_in_job() and bool(JOBS)

    def _end_job(self, error: BaseException, report: str = "") -> None:
        if report and sys.stderr is not sys.__stderr__:  # torch's hook collects it, and adds the rank itself
            print(report.rstrip("\n"), file=sys.stderr)
        elif report:
            announce(self.rank, report)
        # An interactive interpreter outlives its exceptions.
        if self._chosen_status is None and not hasattr(sys, "ps1"):
            for group in list(PROGRESS.communicators):
                group.drop_background_calls(error)
            self._tell_peers(f"has exited after {format_error(error)}", status_after(error))

    def _end_all_ranks(self, status: int) -> NoReturn:
        try:
            self._tell_launcher()
            if self._chosen_status is None:
                self._tell_peers("has ended the job", status)
            else:
                self._order_exit(status)
        finally:
            os._exit(status)

    def _order_exit(self, status: int) -> None:
        """It sends no close notices, which would give the peers errors, and so statuses, of their own."""
        connectors = [job.connector for job in JOBS if job.connector]
        for connector in connectors:
            connector.order_exit(status)
        _wait_for_calls(connectors, _ORDER_SECONDS)

    def _tell_peers(self, reason: str, status: int) -> None:
        if self._has_ended_the_job:
            return
        self._has_ended_the_job = True
        connectors = [job.connector for job in JOBS if job.connector]
        for connector in connectors:
            connector.abort(status)
        PROGRESS.leave(reason)
        endpoints, deadline = endpoints_of(PROGRESS), time.monotonic() + _LAST_WORDS_SECONDS

        def have_heard() -> bool:
            return self._may_exit(endpoints) and not any(each.calls_open for each in connectors)

        poll_until(PROGRESS, lambda: have_heard() or time.monotonic() > deadline)

    def _may_exit(self, endpoints: Sequence[Endpoint]) -> bool:
        """It stays for ranks that have missed a deadline, in order to end them if they hang."""
        with PROGRESS.lock:
            for each in endpoints:
                if each.point_to_point.owes(each.still_open):
                    return False
                if each.timed_out_ranks & each.still_open and not each.outlived:
                    return False
        return all(job.network.is_drained() for job in JOBS)

    def _end_well(self) -> None:
        if not self._has_ended_the_job:
            self._leave()
            connectors = [job.connector for job in JOBS if job.connector and job.has_failed_here]
            for connector in connectors:
                connector.abort(0)
            _wait_for_calls(connectors, _LAST_WORDS_SECONDS)
        flush_output()
        for job in list(JOBS):
            job.close_now()


def _wait_for_calls(connectors: Sequence[Connector], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(each.calls_open for each in connectors) and time.monotonic() < deadline:
        time.sleep(0.01)


@cache
def watch_exit(pid: int) -> Shutdown:
    shutdown = TCPShutdown(PROGRESS, JOBS[-1].rank, has_peers=True)
    multiprocessing = sys.modules.get("multiprocessing")
    if (
        multiprocessing
        and launchers.in_multiprocessing_child()
        and multiprocessing.get_start_method() != "spawn"
    ):
        from multiprocessing.util import Finalize

        Finalize(None, shutdown.on_exit, (True,), exitpriority=-1)  # a forked child runs no atexit handlers
    return shutdown
