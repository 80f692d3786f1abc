"""The thread that runs one communicator's background work, in order."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from collectives.comm._base.future import Future
from collectives.comm._base.threads import start_thread

if TYPE_CHECKING:
    from collectives.comm._core import Segment

T = TypeVar("T")

#: Wakes a thread. It gets its worker once for each piece of work, which keeps that alive, and then None.
_Inbox: TypeAlias = "SimpleQueue[Worker | None]"

_threads: dict[threading.Thread, tuple[AbstractContextManager[Any], _Inbox]] = {}
os.register_at_fork(after_in_child=_threads.clear)


class Worker:
    """Its thread starts with the first work, and ends once the worker is stopped or dropped, or Python exits.
    The thread first finishes what is queued. Later work runs on the caller.

    Work enters `queued` under `lock`, and the thread takes it out soon after it is done. While any is there,
    `segment`'s fast path is held off. An interrupt in `submit` leaves the work queued whole or not at all.
    """

    def __init__(self, lock: AbstractContextManager[Any], segment: "Segment | None" = None) -> None:
        self._lock, self._segment = lock, segment
        self._inbox: _Inbox | None = None
        self._thread_id: int | None = None
        self._stopped = False
        self.queued: deque[Future[Any]] = deque()

    @property
    def idle(self) -> bool:
        """Whether all the work is done. That is so before the thread has emptied `queued`."""
        try:
            return not self.queued or self.queued[-1].done()
        except IndexError:  # it has just been emptied
            return True

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future = Future(work)
        with self._lock:
            if not (self._stopped or threading._SHUTTING_DOWN):  # type: ignore[attr-defined]
                self._inbox = self._inbox or self._start_thread()
                self._hold_fast_path(1)
                self._inbox.put(self)  # first, since a waking for nothing does no harm
                self.queued.append(future)
                return future
        self.drain()
        future.run()
        if not isinstance(future.exception(), Exception | None):  # Ctrl-C is meant for the caller
            future.result()
        return future

    def _start_thread(self) -> _Inbox:
        inbox: _Inbox = SimpleQueue()
        _watch_exit()
        thread = start_thread("worker", partial(_serve, inbox))
        self._thread_id, _threads[thread] = thread.ident, (self._lock, inbox)
        weakref.finalize(self, inbox.put, None).atexit = False
        return inbox

    def _run_next(self) -> None:
        with self._lock:
            if not self.queued:
                return
        self.queued[0].run()
        self.queued.popleft()
        self._hold_fast_path(-1)

    def _hold_fast_path(self, change: int) -> None:
        if self._segment:
            self._segment.holds += change

    def drain(self) -> None:
        """Wait for the queued work, unless this is part of it."""
        if threading.get_ident() != self._thread_id:
            for future in self.queued.copy():
                future.exception()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            if self._inbox:
                self._inbox.put(None)


def _serve(inbox: _Inbox) -> None:
    while worker := inbox.get():
        worker._run_next()
        del worker
    del _threads[threading.current_thread()]


@cache
def _watch_exit() -> None:
    """Python calls this hook before it waits for the user's threads, and so before any `atexit` handler."""
    threading._register_atexit(_finish_all)  # type: ignore[attr-defined]


def _finish_all() -> None:
    for thread, (lock, inbox) in _threads.copy().items():
        with lock:
            inbox.put(None)
        thread.join()
