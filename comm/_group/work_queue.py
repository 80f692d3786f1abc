"""Runs one communicator's checked collectives: in call order, each after its agreement round."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from collectives.comm._base.counters import Counters
from collectives.comm._base.errors import UsageError, is_from_signal_handler, named
from collectives.comm._base.future import Future
from collectives.comm._base.gpu_work import GpuWork
from collectives.comm._base.threads import this_thread
from collectives.comm._base.untaken import UntakenErrors
from collectives.comm._engines.engine_set import EngineSet
from collectives.comm._runtime.waiting import poll_until
from collectives.comm.protocol import Timeout

from .agreement import Signature, agree, call_site, report_local_error
from .control import Control
from .guard import Attempt, Guard
from .handles import GpuHandle, Handle
from .message_calls import MessageCalls
from .patterns import Pattern
from .worker import Worker

if TYPE_CHECKING:
    from collectives.comm._core import FastPath

T = TypeVar("T")

_INLINE_BYTES = 1 << 15  # in all ranks' piggybacks together


class WorkItem:
    """A collective whose arguments this rank has checked.

    `piggyback` reaches every rank with the fingerprint. Once all agree on `signature`, `run` gets every
    rank's piggyback. It may raise UsageError or MismatchError only if every rank, judging from those, raises.

    If the call is just one exchange, `pattern` says which. The fast path then repeats calls of its kind.
    """

    __slots__ = ("may_be_stale", "nbytes", "pattern", "piggyback", "run", "signature", "timeout")

    def __init__(
        self,
        signature: Signature,
        run: Callable[[list[bytes]], Any],
        piggyback: bytes = b"",
        nbytes: int = 0,
        timeout: Timeout = ...,
        pattern: Pattern | None = None,
    ) -> None:
        self.signature, self.run, self.piggyback = signature, run, piggyback
        self.nbytes, self.timeout, self.pattern = nbytes, timeout, pattern
        #: Set it if preparing has copied tensors that a queued collective may still write. It is then
        #: prepared again when its turn comes.
        self.may_be_stale = False

    def run_once(self, piggybacks: list[bytes]) -> Any:
        run = self.run
        del self.run  # it may refer to the item, and that cycle would keep the user's tensors alive
        return run(piggybacks)


Prepare = Callable[..., WorkItem]


class WorkQueue:
    """The way into a communicator for every operation: collectives here, and messages through `messages`.

    It is idle, or has background work that its one thread runs in order. A blocking call first waits for
    that work. Whichever thread runs a collective holds the guard's `collective_lock`, and holds the fast
    path off. `engines` is None on a user's own communicator.
    """

    def __init__(self, control: Control, counters: Counters, engines: EngineSet | None = None) -> None:
        self._control, self.counters, self._engines = control, counters, engines
        self.guard = Guard(control)
        self.errors = UntakenErrors(control.rank)
        self._fast_path: FastPath | None = None
        #: The device whose buffers the back end takes besides the host's.
        self.device = engines.device if engines else None
        #: A pickle up to this size travels in the piggyback.
        self.inline_bytes = _INLINE_BYTES // engines.ranks.size if engines else 0
        self.inline_path = engines.inline_path if engines else "custom"
        messages, path = (engines.messages, engines.transport.name) if engines else (None, "custom")
        self.messages = MessageCalls(self.guard, counters, self.errors, messages, path)
        self.backward_calls = 0  # of differentiable collectives, which mix the ranks' gradients
        self.worker = Worker(control.progress.lock)
        if engines and not engines.transport.thread_safe:
            self.worker.stop()  # background calls then run on the caller
        #: The GPU work of background calls, oldest first. The next blocking call joins it.
        self.gpu_work: dict[GpuWork, None] = {}

    def share_with(self, fast_path: "FastPath") -> None:
        """From now on, it and the fast path take turns."""
        self._fast_path = self.worker.fast_path = self.guard.fast_path = fast_path

    @property
    def idle(self) -> bool:
        """Whether no background call may still write a tensor."""
        return self.worker.idle and not self.gpu_work

    @property
    def is_fast_path_free(self) -> bool:
        """Whether a blocking collective may take the fast path, with no background one before it."""
        return self._fast_path is not None and not self._fast_path.holds and self.idle

    @property
    def running_call(self) -> str:
        """Within a work item: the name of its collective."""
        return str(self._control.call)

    def fail(self, error: BaseException) -> None:
        self._control.fail(error)

    def run(self, call: str, prepare: Prepare, *args: Any) -> Any:
        """Check the arguments with `prepare(*args)`, agree with the other ranks, and run the work item."""
        return self.guard.run(call, True, self._run, call, prepare, args)

    def _run(self, attempt: Attempt, call: str, prepare: Prepare, args: Any) -> Any:
        self._control.check(call)
        if self.worker.queued or self.worker.deferred or self.gpu_work:
            self._await_turn(attempt)
        return self._execute(attempt, call, _prepared(call, prepare, args), None)

    def _await_turn(self, attempt: Attempt) -> None:
        """An exception here fails the communicator, so there is nothing to undo."""
        attempt.awaits_turn = True
        if self._fast_path:
            self._fast_path.awaiting_turn += 1
        self.drain()
        if self._fast_path:
            self._fast_path.awaiting_turn -= 1
        attempt.awaits_turn = False

    def start(self, call: str, prepare: Prepare, *args: Any) -> Handle[Any]:
        """The same in the background. A usage error is raised here, and still reaches the other ranks."""
        return self.guard.run(call, True, self._start, call, prepare, args)

    def _start(self, attempt: Attempt, call: str, prepare: Prepare, args: Any) -> Handle[Any]:
        self._control.check(call)
        gpu_work, site = GpuWork(), call_site()
        item = gpu_work.collect(_prepared, call, prepare, args)
        if isinstance(item, Exception):
            self.submit(self.guard.run, call, True, self._execute, call, UsageError(str(item)), site)
            attempt.has_effect = False
            raise item

        def execute(attempt: Attempt) -> Any:
            if not item.may_be_stale:
                return self._execute(attempt, call, item, site)
            self.wait_for_gpu_work()
            return self._execute(attempt, call, _prepared(call, prepare, args), site)

        def execute_on_gpu(attempt: Attempt) -> Any:
            with gpu_work.running():
                return gpu_work.collect(execute, attempt)

        run = partial(self.errors.watch, self.guard.run, call, True, execute_on_gpu if gpu_work else execute)
        future = self.submit(run, gpu_work=gpu_work)
        return GpuHandle(future, gpu_work) if gpu_work else Handle(future)

    def run_queued(self, call: str, prepare: Prepare, site: str) -> Any:
        """On the communicator's thread: run a background call that the fast path has declined after all."""
        return self.guard.run(call, True, self._execute, call, _prepared(call, prepare, ()), site)

    def _execute(self, attempt: Attempt, call: str, item: WorkItem | Exception, site: str | None) -> Any:
        control, counters, fast_path = self._control, self.counters, self._fast_path
        with self.guard.collective_lock:
            entry = counters.entry = counters.begin(call)
            if fast_path:
                fast_path.collective_holds += 1
            try:
                if fast_path and fast_path.running:  # on another thread
                    poll_until(control.progress, lambda: not fast_path.running)
                control.call = call
                if isinstance(item, Exception):
                    report_local_error(control, call, item, site)
                    attempt.has_effect = False
                    raise item
                piggybacks = self.within(
                    item.timeout, agree, control, call, item.signature, item.piggyback, site
                )
                if entry:
                    entry.met = time.perf_counter()
                result = item.run_once(piggybacks)
            except BaseException as error:
                counters.fail(entry, named(call, error))
                raise
            finally:
                control.call = counters.entry = None
                control.calls_made += 1
                if fast_path:
                    fast_path.collective_holds -= 1
            counters.succeed(call, entry, item.nbytes)
            return result

    def within(self, timeout: Timeout, action: Callable[..., T], *args: Any) -> T:
        """Run `action` with that deadline for its collectives."""
        if timeout is ...:
            return action(*args)
        usual, self._control.timeout = self._control.timeout, timeout
        try:
            return action(*args)
        finally:
            self._control.timeout = usual

    def all_gather(self, blob: bytes) -> list[bytes]:
        """Within a work item: every rank's bytes."""
        return self._control.all_gather(blob)

    # Background work

    def submit(self, function: Callable[..., T], *args: Any, gpu_work: GpuWork | None = None) -> Future[T]:
        """Queue work behind this communicator's earlier collectives. It may itself make collective calls.
        Its error is the caller's to deal with. `gpu_work` is what it will be running."""
        work = partial(function, *args)
        if gpu_work is not None and gpu_work.needs_caller:
            self.worker.run_here(future := Future(work))
            return future
        if gpu_work:
            self._forget_gpu_work()
            self.gpu_work[gpu_work] = None
        return self._engines.submit(self.worker.submit, work) if self._engines else self.worker.submit(work)

    def submit_watched(self, function: Callable[..., T], *args: Any) -> Future[T]:
        """The same, but its error is among the untaken `errors` until someone takes it."""
        return self.submit(self.errors.watch, function, *args)

    def drain(self) -> None:
        """Wait for the background collectives, and join their GPU work. Their errors are their handles'."""
        self.worker.drain()
        if self.gpu_work:
            self.join_gpu_work()

    def join_gpu_work(self) -> None:
        """Our own threads need not: they are on the communication stream."""
        for each in () if this_thread.is_ours else list(self.gpu_work):
            if each.has_run:
                with suppress(UsageError):  # in a graph's capture, where a call on GPU tensors is refused
                    if not each.is_joined:
                        each.join()
                    self.gpu_work.pop(each, None)

    def wait_for_gpu_work(self) -> None:
        """On the host, for what has been enqueued."""
        for each in self.gpu_work.copy():
            if each.has_run:
                poll_until(self._control.progress, each.has_ended)

    def _forget_gpu_work(self) -> None:
        """Calls that nobody waits for must not keep their tensors for long."""
        while (oldest := next(iter(self.gpu_work), None)) and oldest.has_ended():
            self.gpu_work.pop(oldest, None)


def _prepared(call: str, prepare: Prepare, args: Any) -> WorkItem | Exception:
    try:
        return prepare(*args)
    except Exception as error:
        if is_from_signal_handler(error):  # it says nothing about the arguments
            raise
        return named(call, error)
