"""A communicator's message calls: each one guarded and counted, blocking or behind a handle."""

from collections.abc import Callable
from math import inf
from time import perf_counter
from typing import Any, TypeVar

from collectives.comm._base import untaken
from collectives.comm._base.buffer import Buffer
from collectives.comm._base.counters import Counters, Entry
from collectives.comm._base.errors import (
    CollectiveTimeoutError,
    DistributedError,
    UsageError,
    in_call,
    is_from_call,
    is_outcome_of,
    name_ranks,
    named,
)
from collectives.comm._base.gpu_work import GpuWork
from collectives.comm._base.untaken import UntakenErrors
from collectives.comm._runtime.matching import DeferredReceive
from collectives.comm._runtime.messages import Messages
from collectives.comm._runtime.requests import Receive, Request, Send
from collectives.comm.protocol import Accept, Envelope, Timeout

from .guard import Attempt, Guard
from .handles import Handle

T = TypeVar("T")

#: Gives the result of a request that has ended, and the bytes to count. It may be called twice.
Finish = Callable[[], tuple[T, int]]

_FIRST_SWEEP = 64  # open handles


class MessageCalls:
    """Guards and counts message calls, and keeps their open handles. `messages` is None on a user's own
    communicator, which has only blocking calls.

    It has no lock. Any thread may call it, and each step on `_open` is one operation on a dict.
    """

    def __init__(
        self, guard: Guard, counters: Counters, errors: UntakenErrors, messages: Messages | None, path: str
    ) -> None:
        self.guard, self.counters, self.errors, self.path = guard, counters, errors, path
        self._messages = messages
        #: The handles that have no outcome yet, in the order of posting, each with the one that the user got.
        self._open: dict[MessageHandle[Any], Handle[Any]] = {}
        self._sweep_at = _FIRST_SWEEP

    @property
    def messages(self) -> Messages:
        if self._messages is None:
            raise UsageError(
                "this needs a built-in communicator, because the `Communicator` protocol has only blocking "
                "messages"
            )
        return self._messages

    @property
    def has_requests(self) -> bool:
        return self._messages is not None

    def run(self, call: str, body: Callable[..., tuple[T, int]], *args: Any) -> T:
        """A blocking call. `body(attempt, entry, *args)` returns its result, and the bytes to count."""
        return self.guard.run(call, False, self._run, call, body, args)  # type: ignore[no-any-return]

    def _run(self, attempt: Attempt, call: str, body: Callable[..., tuple[T, int]], args: Any) -> T:
        entry = self.counters.begin(call)
        try:
            result, nbytes = body(attempt, entry, *args)
        except Exception as error:
            self.counters.fail(entry, named(call, error))
            raise
        self.counters.succeed(call, entry, nbytes, self.path)
        return result

    def start(self, call: str, body: Callable[..., T], *args: Any) -> T:
        """A call that waits for nothing. `body(attempt, *args)` ends with `isend`, `irecv` or `peek`."""
        return self.guard.run(call, False, self._start, call, body, args)  # type: ignore[no-any-return]

    def _start(self, attempt: Attempt, call: str, body: Callable[..., T], args: Any) -> T:
        entry = self.counters.begin(call)
        try:
            return body(attempt, *args)
        except Exception as error:
            self.counters.fail(entry, named(call, error))
            raise

    def isend(
        self,
        attempt: Attempt,
        header: bytes,
        data: Buffer,
        dest: int,
        tag: int,
        gpu_work: GpuWork | None = None,
    ) -> "MessageHandle[None]":
        messages = self.messages
        attempt.has_effect = True
        return self.track_send(messages.isend(header, data, dest, tag), data.nbytes, gpu_work)

    def track_send(
        self, request: Send, nbytes: int, gpu_work: GpuWork | None = None
    ) -> "MessageHandle[None]":
        return self._track("send", request, ..., lambda: (None, nbytes), gpu_work)

    def irecv(
        self,
        attempt: Attempt,
        source: int | None,
        tag: int | None,
        accept: Accept,
        finish: Finish[T],
        timeout: Timeout,
        gpu_work: GpuWork | None = None,
    ) -> "MessageHandle[T]":
        """Any thread may call `accept`. `finish` runs on the thread that waits for the handle."""
        messages = self.messages
        attempt.has_effect = True
        request = messages.irecv(source, tag, accept, self.errors.add)
        return self._track("recv", request, timeout, finish, gpu_work)

    def defer(self, receive: DeferredReceive, is_short: bool) -> bool:
        """False if it must take the general path. So it must when a sweep of the open handles is due."""
        return len(self._open) <= self._sweep_at and self.messages.defer(receive, is_short)

    def make_handle(
        self, source: int | None, tag: int | None, accept: Accept, finish: Finish[T], timeout: Timeout
    ) -> "MessageHandle[T]":
        """What `irecv` gives, for a deferred receive. The matcher posts its request."""
        request = self.messages.new_receive(source, tag, accept)
        request.on_error = self.errors.add
        return MessageHandle(self, "recv", request, timeout, finish)

    def post_deferred(self) -> None:
        if self._messages:
            self._messages.post_deferred()

    def peek(self, source: int | None, tag: int | None) -> Envelope | None:
        return self.messages.peek(source, tag)

    def _track(
        self, call: str, request: Request, timeout: Timeout, finish: Finish[T], gpu_work: GpuWork | None
    ) -> "MessageHandle[T]":
        handle = MessageHandle(self, call, request, timeout, finish, gpu_work)
        self.keep(handle, handle)
        if self.messages.has_ended(request):
            handle.settle()
        if len(self._open) > self._sweep_at:  # handles that the user has dropped must not pile up
            for each in list(self._open):
                if self.messages.has_ended(each.request):
                    each.settle()
            self._sweep_at = 2 * len(self._open) + _FIRST_SWEEP
        return handle

    def keep(self, handle: "MessageHandle[Any]", users_handle: Handle[Any]) -> None:
        self._open[handle] = users_handle

    def forget(self, handle: "MessageHandle[Any]") -> None:
        self._open.pop(handle, None)

    def wait_for_all(self) -> None:
        """Their errors stay untaken. After a timeout, only those that are under way are waited for."""
        self.post_deferred()
        for handle in list(self._open):
            handle.settle()
            if isinstance(handle.error, CollectiveTimeoutError):
                return self.wait_for_begun()

    def wait_for_begun(self) -> None:
        """Wait for the sends, and for the receives whose messages have come."""
        self.post_deferred()
        for handle in list(self._open):
            request = handle.request
            if not isinstance(request, Receive) or self.messages.test(request) or request.begun:
                handle.settle()

    def forget_all(self) -> None:
        self._open.clear()


class MessageHandle(Handle[T]):
    """A request's handle. It is open until a thread settles it, and then keeps its result or error.

    Waiting for it has no effect on the request, so an interrupted wait can be repeated. It has no lock: two
    threads that wait may both run `finish`, and the first outcome stands.
    """

    def __init__(
        self,
        calls: MessageCalls,
        call: str,
        request: Request,
        timeout: Timeout,
        finish: Finish[T],
        gpu_work: GpuWork | None = None,
    ) -> None:
        self._gpu_work = gpu_work
        self._calls, self._messages, self._call, self.request = calls, calls.messages, call, request
        self._timeout = self._messages.endpoint.timeout if timeout is ... else timeout
        self._finish: Finish[T] | None = finish  # None once it is settled
        self._result: T
        self.error: BaseException | None = None

    def wait(self) -> T:
        self.settle()
        if self.error:
            untaken.take(self.error)
            raise self.error
        if self._gpu_work:  # it may have been settled under another stream
            self._gpu_work.join()
        return self._result

    def done(self) -> bool:
        if self._finish:
            self._calls.guard.run("done", False, self._look)
        return self._finish is None

    def _look(self, attempt: Attempt) -> None:
        self._messages.endpoint.check_process("done")
        self._messages.endpoint.progress.poll()
        if self._messages.test(self.request) or self._messages.is_over(self.request):
            self._settle(attempt, None)

    def settle(self, enough: Callable[[], object] | None = None) -> None:
        """Wait until it has an outcome, or `enough()`."""
        if self._finish:
            self._calls.guard.run("wait", False, self._settle, enough)

    def _settle(self, attempt: Attempt, enough: Callable[[], object] | None) -> None:
        messages, request, counters = self._messages, self.request, self._calls.counters
        messages.endpoint.check_process("wait")
        entry = counters.begin(self._call)
        try:
            messages.wait(request, self._timeout, enough)
        except DistributedError as error:
            if not is_from_call(error, id(attempt)):  # a signal handler's call has raised it
                raise
            messages.give_up(request, error)
            if self._finish and not messages.endpoint.closed:  # closing is the user's own way to give it up
                self._calls.errors.add(error)
            return self._end(entry, error)
        if not ((finish := self._finish) and messages.test(request)):
            return
        if request.error:
            return self._end(entry, named(self._call, request.error))
        if entry:
            entry.met = perf_counter()
        try:
            self._result, nbytes = finish()
            if self._gpu_work:
                self._gpu_work.end()
                self._gpu_work.join()
        except Exception as error:
            is_own = isinstance(error, DistributedError) and is_from_call(error, id(attempt))
            if not (is_own or is_outcome_of(error, id(attempt))):
                raise
            self._calls.errors.add(error)
            return self._end(entry, error)
        self._end(entry, None, nbytes)

    def _end(self, entry: Entry | None, error: BaseException | None, nbytes: int = 0) -> None:
        if self._finish:  # another thread may have been waiting for it too
            self.error, self._finish = error, None
            self._calls.forget(self)
            if error:
                self._calls.counters.fail(entry, error)
            else:
                self._calls.counters.succeed(self._call, entry, nbytes, self._calls.path)

    def wait_at_most(self, seconds: float) -> None:
        """Raise if it has not ended by then, and leave it open."""
        deadline = (clock := self._messages.endpoint.progress.clock)() + seconds
        self.settle(lambda: clock() > deadline)
        if self._finish:
            peers = self._messages.peers_of(self.request)
            text = f"{name_ranks(peers)} did not arrive within {seconds:g} s. The call goes on"
            raise in_call(str(self.request), CollectiveTimeoutError(text, peers))

    def cancel(self, error: Exception) -> None:
        """Give up on it if it is still open. `wait` then raises `error`."""
        if self._finish:
            self._messages.give_up(self.request, error)
            self._end(None, error)

    def _is_over(self) -> bool:
        return self._finish is None or self._messages.is_over(self.request)

    def _urgency(self) -> tuple[int, float]:
        if not self._messages.peers_of(self.request):  # waiting for this one alone would be an error
            return 2, inf
        return 0, inf if self._timeout is None else self._timeout

    def _wait_until(self, others: list[Handle[Any]]) -> None:
        def any_is_over() -> bool:
            self._messages.endpoint.progress.poll()
            return any(each._is_over() for each in others)

        self.settle(any_is_over)
