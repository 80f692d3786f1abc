"""The thread that runs one communicator's background work, in order."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

from collectives.comm._base.threads import adopt_thread, this_thread

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

    from collectives.comm._core import Segment

T = TypeVar("T")


class Worker:
    """Its thread starts with the first work. While any is queued, `segment`'s fast path is held off.

    It hands work over under `lock`, the progress engine's, because the executor's own locks cannot be
    re-entered by a signal handler. Work leaves `queued` when it ends, without the lock.
    """

    def __init__(self, lock: AbstractContextManager[Any], segment: "Segment | None") -> None:
        self._lock, self._segment = lock, segment
        self._executor: ThreadPoolExecutor | None = None
        self.queued: set[Future[Any]] = set()

    def submit(self, work: Callable[[], T]) -> "Future[T]":
        with self._lock:
            if future := self._hand_over(work):
                self._hold_fast_path(1)
                self.queued.add(future)
                future.add_done_callback(self._dequeue)
                return future
        self.drain()
        return _run_now(work)

    def _hand_over(self, work: Callable[[], T]) -> "Future[T] | None":
        """None once Python is exiting, and has ended its threads. Even the import then fails."""
        try:
            from concurrent.futures import ThreadPoolExecutor

            self._executor = self._executor or ThreadPoolExecutor(1, "collectives", adopt_thread, (id(self),))
            return self._executor.submit(work)
        except RuntimeError:
            if not threading._SHUTTING_DOWN:  # type: ignore[attr-defined]
                raise
            return None

    def _dequeue(self, future: "Future[Any]") -> None:
        self.queued.discard(future)
        self._hold_fast_path(-1)

    def _hold_fast_path(self, change: int) -> None:
        if self._segment:
            self._segment.holds += change

    def drain(self) -> None:
        """Wait for the queued work, unless this is part of it."""
        if this_thread.works_for != id(self):
            for future in self.queued.copy():
                future.exception()

    def stop(self) -> None:
        with self._lock:
            if self._executor:
                self._executor.shutdown(wait=False)
                self._executor = None


def _run_now(work: Callable[[], T]) -> "Future[T]":
    from concurrent.futures import Future

    future = Future[T]()
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
    return future
