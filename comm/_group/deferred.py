"""The handles of background calls on the fast path. `csrc/fast_path/deferred.c` is their other half."""

from functools import partial
from typing import Any

from collectives.comm._base.extension import core
from collectives.comm._base.future import Future
from collectives.comm._runtime.progress import PROGRESS
from collectives.comm._runtime.requests import Receive
from collectives.comm._runtime.waiting import poll_until

from .agreement import format_site
from .guard import Attempt
from .handles import Handle
from .message_calls import MessageCalls, MessageHandle
from .work_queue import WorkQueue


class DeferredHandle(core.Deferred, Handle[Any]):
    """Its call runs in `wait` if it can. Otherwise the worker queues it, like any other work."""

    def wait(self) -> Any:
        return self._result if self._run_here() else super().wait()

    @property
    def _queue(self) -> WorkQueue:
        queue: WorkQueue = self._fast_path.hooks.queue
        return queue

    @property
    def worker_future(self) -> Future[Any]:
        future = Future(partial(self._queue.errors.watch, self._run))
        return vars(self).setdefault("worker_future", future)  # type: ignore[no-any-return]

    @property
    def _future(self) -> Future[Any]:  # type: ignore[override]
        self._queue.worker.take_deferred()
        if "worker_future" in vars(self):
            return self.worker_future
        ended = Future(self._run)  # some wait has run the call
        ended.run()
        return ended

    def _finish_now(self) -> None:
        self._queue.worker.run_here(self.worker_future)

    def _run(self) -> Any:
        fast_path = self._fast_path
        if fast_path.running and not self._has_ended:  # a wait for it may have begun to run it
            poll_until(PROGRESS, lambda: not fast_path.running)
        if self._run_in_turn():
            return self._result
        call, prepare, arguments, code, line = self._take_call()
        return self._queue.run_queued(call, partial(prepare, *arguments), format_site(code, line))


class ReceiveHandle(core.Deferred, Handle[Any]):
    """Its `wait` takes the message if it can. Otherwise the receive is posted, and gets a `MessageHandle`."""

    _handle: MessageHandle[Any] | None = None
    _is_posted = False

    def wait(self) -> Any:
        handle = None if self._receive_here() else self._post("wait")
        return handle.wait() if handle else self._result

    def done(self) -> bool:
        handle = self._post("done")
        return not handle or handle.done()

    def wait_at_most(self, seconds: float) -> None:
        if handle := self._post("wait"):
            handle.wait_at_most(seconds)

    def cancel(self, error: Exception) -> None:
        if handle := self._post("recv"):
            handle.cancel(error)

    @property
    def error(self) -> BaseException | None:
        return self._handle.error if self._handle else None

    def as_request(self) -> Receive:
        self._handle = handle = self._handle or self._make_handle()
        self._calls.keep(handle, self)
        assert isinstance(handle.request, Receive)
        return handle.request

    @property
    def _calls(self) -> MessageCalls:
        calls: MessageCalls = self._fast_path.hooks.queue.messages
        return calls

    def _post(self, call: str) -> MessageHandle[Any] | None:
        """Post the deferred receives, and return this one's handle, or None if the fast path has ended it."""

        def post(attempt: Attempt) -> None:
            self._calls.messages.endpoint.check_process(call)
            self._calls.post_deferred()
            self._is_posted = True

        if not (self._is_posted or self._has_ended):
            self._calls.guard.run(call, False, post)
        return self._handle

    def _is_over(self) -> bool:
        handle = self._post("wait_any")
        return not handle or handle._is_over()

    def _urgency(self) -> tuple[int, float]:
        assert self._handle  # `wait_any` has found that it is not over
        return self._handle._urgency()

    def _wait_until(self, others: list[Handle[Any]]) -> None:
        assert self._handle
        self._handle._wait_until(others)
