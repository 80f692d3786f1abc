"""The handle of a background collective on the fast path. `csrc/fast_path/deferred.c` is its other half."""

from functools import partial
from typing import Any

from collectives.comm._base.extension import core
from collectives.comm._base.future import Future
from collectives.comm._runtime.progress import PROGRESS
from collectives.comm._runtime.waiting import poll_until

from .agreement import format_site
from .handles import Handle
from .work_queue import WorkQueue


class DeferredHandle(core.Deferred, Handle[Any]):
    """Its call runs in `wait` if it can. Otherwise the worker queues its `future`, like any other work."""

    def wait(self) -> Any:
        return self._result if self._run_here() else super().wait()

    @property
    def _queue(self) -> WorkQueue:
        queue: WorkQueue = self._fast_path.hooks.queue
        return queue

    @property
    def future(self) -> Future[Any]:
        future: Future[Any] = vars(self).get("future") or Future(partial(self._queue.errors.watch, self._run))
        return vars(self).setdefault("future", future)  # type: ignore[no-any-return]

    @property
    def _future(self) -> Future[Any]:  # type: ignore[override]
        self._queue.worker.take_deferred()
        if "future" in vars(self):
            return self.future
        ended = Future(self._run)  # some wait has run the call
        ended.run()
        return ended

    def _finish_now(self) -> None:
        self._queue.worker.run_here(self.future)

    def _run(self) -> Any:
        fast_path = self._fast_path
        if fast_path.running and not self._has_ended:  # a wait for it may have begun to run it
            poll_until(PROGRESS, lambda: not fast_path.running)
        if self._run_in_turn():
            return self._result
        call, prepare, arguments, code, line = self._take_call()
        return self._queue.run_queued(call, partial(prepare, *arguments), format_site(code, line))
