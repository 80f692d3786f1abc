"""All the communicators of one rank, so that a wait on any of them keeps the others moving."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol
from weakref import WeakSet

from collectives.comm._base.errors import refuse_reentry
from collectives.comm._base.threads import start_thread
from collectives.comm._transport.interface import Transport

_THREAD_SLEEP = 1e-3  # seconds
_THREAD_POLLS = 16  # for each waking; MPI moves only a little data in one
_THREAD_LINGERS = 500  # wakings with nothing to do


class Polled(Protocol):
    """One communicator's end, which stays here after `close` until its peers have closed too."""

    @property
    def has_open_requests(self) -> bool: ...
    def poll(self) -> bool: ...
    def close(self, reason: str, exiting: bool = False) -> None: ...


class HasBackgroundCalls(Protocol):
    def finish_background_calls(self) -> None: ...
    def drop_background_calls(self, error: BaseException) -> None: ...


class ProgressEngine:
    """Polls a rank's endpoints. Whoever waits calls `poll`, and a thread does so while requests are open.

    Its one lock guards every endpoint, and is never held across a wait for another rank. A thread that holds
    it is in the middle of an update, so a signal handler's call is refused there.
    """

    def __init__(self, job_size: int = 0, clock: Callable[[], float] = time.monotonic) -> None:
        self.job_size, self.clock = job_size, clock
        self.control_transport: Transport | None = None  # the control connection's, even after that has gone
        self.lock = threading.RLock()
        self.endpoints: list[Polled] = []
        self.communicators: WeakSet[HasBackgroundCalls] = WeakSet()
        #: What destructors and signal handlers could not do at once. Each is tried until it returns True.
        self.deferred: list[Callable[[], bool]] = []
        self.exited: set[int] = set()  # the job-wide ids of the ranks that said they are exiting
        self.activity = "a collective"  # the latest long wait, for status replies
        self.buffered_bytes = 0
        self.packets = 0  # how many have been taken in
        self._has_thread = False
        self._inherited: list[object] = []

    def leave_to_parent(self) -> None:
        """A forked child may join a job of its own. It must never poll or close what it has inherited."""
        self._inherited += self.endpoints, self.deferred
        self.endpoints, self.deferred, self.communicators = [], [], WeakSet()
        self.lock, self._has_thread, self.buffered_bytes = threading.RLock(), False, 0

    def check_entry(self, call: str) -> None:
        if self.lock._is_owned():  # type: ignore[attr-defined]
            raise refuse_reentry(call)

    def poll(self) -> bool:
        """Take in packets on every endpoint. True while a transfer needs us to keep calling."""
        with self.lock:
            for action in list(self.deferred):
                if action():
                    self.deferred.remove(action)
            busy = False
            for endpoint in list(self.endpoints):
                busy |= endpoint.poll()
            return busy

    def poll_in_background(self) -> None:
        """Keep open requests moving while the user's code runs. Call it with the lock held."""
        if not self._has_thread:
            with suppress(RuntimeError):  # Python is exiting, and requests move only when waited for
                start_thread("progress", self._poll_while_needed)
                self._has_thread = True

    def _poll_while_needed(self) -> None:
        idle = 0
        while True:
            time.sleep(_THREAD_SLEEP)
            with self.lock:
                idle = 0 if any(endpoint.has_open_requests for endpoint in self.endpoints) else idle + 1
                if idle > _THREAD_LINGERS:
                    self._has_thread = False
                    return
                with suppress(Exception):  # it has failed its endpoint, whose next call raises it
                    for _ in range(0 if idle else _THREAD_POLLS):
                        if not self.poll():
                            break

    def leave(self, reason: str) -> None:
        with self.lock:
            for endpoint in list(self.endpoints):
                endpoint.close(reason, exiting=True)


#: That of the rank that is this process. Each rank of `testing.run` has one of its own.
PROGRESS = ProgressEngine()
os.register_at_fork(after_in_child=PROGRESS.leave_to_parent)
