"""The thread that runs one communicator's background work, in order."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

from collectives.comm._base.future import Future
from collectives.comm._base.threads import start_thread
from collectives.comm._base.wakeup import Wakeup

if TYPE_CHECKING:
    from collectives.comm._core import FastPath

T = TypeVar("T")

#: Wakes a thread. It gets its worker whenever there is work, which keeps that alive, and at last None.
_Inbox: TypeAlias = "SimpleQueue[Worker | None]"

_threads: dict[threading.Thread, tuple[AbstractContextManager[Any], _Inbox]] = {}
os.register_at_fork(after_in_child=_threads.clear)


_LOOK_EVERY = 1e-3  # seconds


class Deferred(Protocol):
    """A background call that the fast path has checked. It is not queued, so that its caller can run it."""

    @property
    def worker_future(self) -> Future[Any]:
        """The same one each time. It does no harm to run it after the caller has run the call."""


class Worker:
    """Its thread starts with the first work, and ends once the worker is stopped or dropped, or Python exits.
    The thread first finishes what is queued. Later work runs on the caller.

    Work enters `queued` under `lock`, and the thread takes it out soon after it is done. While any is there,
    other threads' collectives keep off the fast path. An interrupt in `submit` leaves the work queued whole
    or not at all.

    The calls in `deferred` come after all that. Waking the thread takes longer than a short collective. So as
    long as callers keep running their own deferred calls, the thread only looks for one now and then.
    """

    def __init__(self, lock: AbstractContextManager[Any]) -> None:
        self._lock = lock
        self.fast_path: FastPath | None = None
        self._inbox: _Inbox | None = None
        self._wakeup = Wakeup()  # ends the thread's sleep between two looks
        self._thread_id: int | None = None
        self._stopped = False
        self._deferrals_seen = 0
        self.queued: deque[Future[Any]] = deque()
        self.deferred: list[Deferred] = []

    @property
    def idle(self) -> bool:
        """Whether all the work is done. That is so before the thread has emptied `queued`."""
        try:
            return not self.deferred and (not self.queued or self.queued[-1].done())
        except IndexError:  # it has just been emptied
            return True

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future = Future(work)
        if not self._under_lock(self._queue_last, future):
            self.run_here(future)
        return future

    def run_here(self, future: Future[Any]) -> None:
        """Run it on the caller, in its turn."""
        self.drain()
        future.run()
        if not isinstance(future.exception(), Exception | None):  # Ctrl-C is meant for the caller
            future.result()

    def watch_deferred(self) -> bool:
        """Have the thread look at `deferred`. False if it cannot."""
        with self._lock:
            if not (self.fast_path and self._takes_work()):
                return False
            self._wake()  # the thread begins with the lock, so it sees what follows
            self.fast_path.is_watched = True
            return True

    def take_deferred(self) -> None:
        """Queue the deferred calls. If that is interrupted, it can be repeated."""
        if self.deferred:
            self._under_lock(self._queue_deferred)

    def _under_lock(self, update: Callable[..., T], *args: Any) -> T:
        """An exception just as a `with` block ends can leave its lock held. The guard sees to that in most
        calls, but a handle's `wait` and the hooks of a backward pass come here without one."""
        lock: Any = self._lock  # the stubs of `RLock` lack `_is_owned`
        was_held = lock._is_owned()
        try:
            with lock:
                return update(*args)
        except BaseException:
            if lock._is_owned() and not was_held:
                lock.release()
            raise

    def _queue_last(self, future: Future[Any]) -> bool:
        """False if the thread takes no more work."""
        if not self._takes_work():
            return False
        self._queue_deferred()
        self._enqueue(future)
        return True

    def _queue_deferred(self) -> None:
        for call in list(self.deferred):
            if not (call.worker_future.done() or call.worker_future in self.queued):
                self._enqueue(call.worker_future)
            with suppress(ValueError):  # its caller has just finished it
                self.deferred.remove(call)

    def _takes_work(self) -> bool:
        return not (self._stopped or threading._SHUTTING_DOWN)  # type: ignore[attr-defined]

    def _enqueue(self, future: Future[Any]) -> None:
        self._wake()  # first, since a waking for nothing does no harm
        self._hold_fast_path(1)
        self.queued.append(future)

    def _wake(self) -> None:
        self._inbox = self._inbox or self._start_thread()
        self._inbox.put(self)
        self._wakeup.set()

    def _start_thread(self) -> _Inbox:
        inbox: _Inbox = SimpleQueue()
        _watch_exit()
        thread = start_thread("worker", partial(_serve, inbox))
        self._thread_id, _threads[thread] = thread.ident, (self._lock, inbox)
        if self.fast_path:
            self.fast_path.worker = thread.ident or 0
        weakref.finalize(self, inbox.put, None).atexit = False
        return inbox

    def _run_next(self) -> bool:
        with self._lock:
            if not self.queued:
                return False
        self.queued[0].run()
        self.queued.popleft()
        self._hold_fast_path(-1)
        return True

    def _look_at_deferred(self) -> bool:
        """Whether the thread has more to do."""
        fast_path = self.fast_path
        if not (fast_path and fast_path.is_watched):
            return False
        if not fast_path.running and (self.deferred or fast_path.deferrals == self._deferrals_seen):
            with self._lock:
                fast_path.is_watched = False
                self._queue_deferred()
            return True
        self._deferrals_seen = fast_path.deferrals
        self._wakeup.wait(_LOOK_EVERY)
        return True

    def _hold_fast_path(self, change: int) -> None:
        if self.fast_path:
            self.fast_path.queued += change

    def drain(self) -> None:
        """Wait for the background work, unless this is part of it."""
        if threading.get_ident() != self._thread_id:
            self.take_deferred()
            for future in self.queued.copy():
                future.exception()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            if self._inbox:
                self._inbox.put(None)


def _serve(inbox: _Inbox) -> None:
    while worker := inbox.get():
        while worker._run_next() or worker._look_at_deferred():
            pass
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
