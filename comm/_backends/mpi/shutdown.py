"""What MPI and mpi4py add to the end of a rank's process."""

import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from mpi4py import MPI

from collectives.comm._base.last_words import OUTPUT_DELAY, announce, flush_output
from collectives.comm._runtime.endpoint import Endpoint, endpoints_of
from collectives.comm._runtime.progress import ProgressEngine
from collectives.comm._runtime.shutdown import TIMED_OUT_GRACE, Shutdown, uncaught_error
from collectives.comm._transport.mpi import has_completed, mpi_comm_of


class MPIShutdown(Shutdown):
    """`finalize` is None if finalising MPI is left to mpi4py or the user."""

    def __init__(self, progress: ProgressEngine, finalize: Callable[[], None] | None) -> None:
        self._finalize = finalize
        self._child_status: object = None
        self._abort_status = 0
        self._last_barrier: MPI.Request | None = None
        super().__init__(progress, MPI.COMM_WORLD.rank, has_peers=MPI.COMM_WORLD.size > 1)
        if self._has_peers:
            self._watch_abort_status()
        if finalize is None:
            os.register_at_fork(after_in_child=self._watch_child_status)
        on_finalize = MPI.Comm.Create_keyval(delete_fn=lambda *_: self._leave_for_good())
        MPI.COMM_SELF.Set_attr(on_finalize, True)

    def _end_all_ranks(self, status: int) -> NoReturn:
        try:
            with suppress(MPI.Exception):
                MPI.COMM_WORLD.Abort(status)
        finally:
            os._exit(status)  # MPICH's abort can return, before the launcher has acted on it

    def _may_exit(self, endpoints: Sequence[Endpoint]) -> bool:
        """MPI must not be finalised while a peer can still send something."""
        are_ours_done = all(each.transport.sees_exits for each in endpoints_of(self._progress))
        return are_ours_done and self._have_all_finished()

    def _have_all_finished(self) -> bool:
        """A peer's send may await an acknowledgement that MPICH has queued here, and MPI_Finalize would wait
        for that peer without sending it. So the ranks meet first, which keeps MPI moving. They do not use
        the world, where a collective may have been left open."""
        if not (transport := self._progress.control_transport):
            return True
        if self._last_barrier is None:
            self._last_barrier = mpi_comm_of(transport).Ibarrier()
        if not has_completed(self._last_barrier):
            return False
        self._progress.control_transport = None
        transport.free()
        return True

    def _leave_for_good(self) -> None:
        # A rank that missed a deadline and then closed the communicator may still never exit.
        if os.getpid() == self._pid and self._leave() - self._progress.exited:
            signal.alarm(2 * TIMED_OUT_GRACE)

    def _is_in_job(self) -> bool:
        return super()._is_in_job() and not MPI.Is_finalized()

    def on_exit(self, really: bool) -> None:
        if really and os.getpid() != self._pid and self._finalize is None and not MPI.Is_finalized():
            self._end_child()
        super().on_exit(really)

    def _end_well(self) -> None:
        if self._abort_status:  # mpi4py aborts the job after Python's last destructor
            announce(self.rank, f"exits with status {self._abort_status}; ending the job")
            time.sleep(OUTPUT_DELAY)
            return
        self._leave_for_good()
        if self._finalize:
            self._finalize()

    def _watch_abort_status(self) -> None:
        """Under `python -m mpi4py`, a non-zero exit status ends the job, so the rank must wait for nobody.
        mpi4py has no way to read that status back, so this listens as it is set."""
        usual = MPI._set_abort_status

        def set_abort_status(status: int) -> None:
            if os.getpid() != self._pid:  # a forked child must not end its parent's job
                return
            self._abort_status = status
            usual(status)
            if status and not MPI.Is_finalized():
                for comm in list(self._progress.communicators):
                    comm.drop_background_calls(SystemExit(status))

        MPI._set_abort_status = set_abort_status

    def _watch_child_status(self) -> None:
        usual_exit = sys.exit

        def exit(status: str | int | None = None, /) -> NoReturn:
            self._child_status = status
            usual_exit(status)

        sys.exit = exit

    def _end_child(self) -> NoReturn:
        """mpi4py is about to finalise the parent's MPI from this forked child, which breaks the job."""
        status = 1 if uncaught_error() else self._child_status
        flush_output()
        os._exit(status if isinstance(status, int) else int(status is not None))
