"""Runs one communicator's checked collectives: in call order, each after its agreement round."""

import pickle
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from collectives.comm._base.counters import Counters, Entry, running
from collectives.comm._base.errors import MismatchError, UsageError
from collectives.comm.protocol import Timeout

from .agreement import (
    FAST_PATH,
    FINGERPRINT_BYTES,
    LOCAL_ERROR,
    CallInfo,
    Signature,
    call_site,
    describe_mismatch,
    fingerprint_of,
)

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

    from collectives.comm._core import Segment

T = TypeVar("T")


class WorkItem:
    """A collective whose arguments this rank has checked.

    `piggyback` reaches every rank with the fingerprint. Once all agree on `signature`, `run` gets every
    rank's piggyback. It may raise UsageError or MismatchError only on a verdict that all reach from those.
    """

    __slots__ = ("nbytes", "piggyback", "run", "signature", "timeout")

    def __init__(
        self,
        signature: Signature,
        run: Callable[[list[bytes]], Any],
        piggyback: bytes = b"",
        nbytes: int = 0,
        timeout: Timeout = ...,
    ) -> None:
        self.signature, self.run, self.piggyback, self.nbytes, self.timeout = (
            signature,
            run,
            piggyback,
            nbytes,
            timeout,
        )


class Handle(Generic[T]):
    """A collective that is running in the background."""

    def __init__(self, future: "Future[T]") -> None:
        self._future = future

    def wait(self) -> T:
        """The call's result, or its error."""
        return self._future.result()

    def done(self) -> bool:
        return self._future.done()


class Control(Protocol):
    """Where the agreement round takes place."""

    call: str | None
    calls_made: int
    timeout: float | None

    def check(self, call: str) -> None: ...
    def all_gather(self, blob: bytes) -> list[bytes]: ...
    def describe(self) -> str: ...
    def fail(self, error: BaseException) -> None: ...


class WorkQueue:
    def __init__(self, control: Control, threads_allowed: bool = True) -> None:
        self.counters = Counters()
        self.fast_path: Segment | None = None  # must be held off while Python holds the lock
        self.device: str | None = None  # whose buffers the back end takes besides the host's
        self.inline_bytes = 0  # a tensor up to this size travels in the piggyback
        self.inline_path = self.message_path = "custom"  # what `stats` calls the two paths
        self.backward_calls = 0  # of differentiable collectives, which mix the ranks' gradients
        self._control = control
        self._threads_allowed = threads_allowed
        self._lock = threading.RLock()
        self._worker: ThreadPoolExecutor | None = None
        self._queued: set[Future[Any]] = set()

    @property
    def idle(self) -> bool:
        return not self._queued

    def run(self, call: str, prepare: Callable[..., WorkItem], *args: Any) -> Any:
        """Check the arguments with `prepare(*args)`, agree with the other ranks, and run the work item."""
        self._control.check(call)
        try:
            item: WorkItem | Exception = prepare(*args)
        except Exception as error:
            item = named(call, error)
        if self._queued:
            self.drain()
        return self._execute(call, item, None)

    def start(self, call: str, prepare: Callable[..., WorkItem], *args: Any) -> Handle[Any]:
        """The same in the background. A usage error is raised here, and still reaches the other ranks."""
        self._control.check(call)
        try:
            item = prepare(*args)
        except Exception as error:
            local_error = named(call, error)
            self.submit(self._execute, call, local_error, call_site())
            raise local_error from None
        return Handle(self.submit(self._execute, call, item, call_site()))

    def submit(self, function: Callable[..., T], *args: Any) -> "Future[T]":
        """Queue work behind this communicator's earlier collectives. It may itself make collective calls."""
        from concurrent.futures import ThreadPoolExecutor

        if self._worker is None:
            self._worker = ThreadPoolExecutor(1, "collectives", _mark_worker, (id(self),))
        self.hold(1)
        future = self._worker.submit(function, *args)
        self._queued.add(future)
        future.add_done_callback(self._dequeue)
        if not self._threads_allowed:
            self.drain()
        return future

    def _dequeue(self, future: "Future[Any]") -> None:
        self._queued.discard(future)
        self.hold(-1)

    def drain(self) -> None:
        """Wait for the background collectives. Their errors belong to their handles."""
        if getattr(_thread, "works_for", None) != id(self):
            for future in self._queued.copy():
                future.exception()

    def stop(self) -> None:
        if self._worker:
            self._worker.shutdown(wait=False)
            self._worker = None

    def hold(self, change: int) -> None:
        """Keep the fast path from running ahead of Python, or let it again."""
        if self.fast_path:
            self.fast_path.holds += change

    def agree_on_fast_path(self, fingerprint: bytes, data: bytes) -> list[bytes] | None:
        """The agreement round of a small all_reduce that the fast path has checked. None sends the
        call to Python, and on every rank once anything has been gathered."""
        control, counters, head = self._control, self.counters, FAST_PATH + fingerprint
        if self._queued or counters.recorder or len(data) > self.inline_bytes:
            return None
        with self._lock:
            if control.call:
                return None
            control.call = "all_reduce"
            try:
                blobs = control.all_gather(head + data)
            except BaseException as error:
                counters.failures[type(error).__name__] += 1
                raise
            finally:
                control.call = None
            for blob in blobs:
                if not blob.startswith(head):
                    return None
            control.calls_made += 1
            counters.count("all_reduce", len(data))
            counters.paths[self.inline_path] += 1
            return blobs

    def _execute(self, call: str, item: WorkItem | Exception, site: str | None) -> Any:
        control, counters, fast_path = self._control, self.counters, self.fast_path
        with self._lock:
            if control.call or (fast_path and fast_path.running == threading.get_ident()):
                raise UsageError(f"{call}: called while this thread is inside another collective")
            timeout = control.timeout
            entry = counters.entry = Entry(call) if counters.recorder else None
            running.operation = counters, entry
            if fast_path:
                fast_path.holds += 1
            try:
                while fast_path and fast_path.running:  # another thread is on the fast path
                    time.sleep(1e-4)
                control.call = call
                if isinstance(item, Exception):
                    self._gather_fingerprints(LOCAL_ERROR)
                    self._gather_call_infos(CallInfo(call, {}, site or call_site(), str(item)))
                    raise item
                if item.timeout is not ...:
                    control.timeout = item.timeout
                piggybacks = self._agree(call, item, site)
                if entry:
                    entry.met = time.perf_counter()
                run = item.run
                del item.run  # it may refer to the item, and that cycle would keep the user's tensors alive
                result = run(piggybacks)
                if entry:
                    entry.nbytes = item.nbytes
                counters.count(call, item.nbytes)
                return result
            except BaseException as error:
                counters.failures[type(error).__name__] += 1
                if entry:
                    entry.failed = True
                if error is not item and not isinstance(error, (UsageError, MismatchError)):
                    control.fail(error)
                raise
            finally:
                control.call, control.timeout = None, timeout
                control.calls_made += 1
                if fast_path:
                    fast_path.holds -= 1
                if entry and (recorder := counters.recorder):
                    entry.end, counters.entry = time.perf_counter(), None
                    recorder(entry)

    def _agree(self, call: str, item: WorkItem, site: str | None) -> list[bytes]:
        fingerprint = fingerprint_of(call, item.signature)
        blobs = self._gather_fingerprints(fingerprint + item.piggyback)
        piggybacks = [blob[FINGERPRINT_BYTES:] for blob in blobs if blob.startswith(fingerprint)]
        if len(piggybacks) < len(blobs):
            infos = self._gather_call_infos(CallInfo(call, item.signature, site or call_site()))
            raise describe_mismatch(self._control.describe(), infos)
        return piggybacks

    def _gather_fingerprints(self, mine: bytes) -> list[bytes]:
        """A rank that came by the fast path sees that we did not, and comes again this way."""
        blobs = self._control.all_gather(mine)
        for blob in blobs:
            if blob.startswith(FAST_PATH):
                return self._control.all_gather(mine)
        return blobs

    def _gather_call_infos(self, mine: CallInfo) -> list[CallInfo]:
        return [pickle.loads(blob) for blob in self._control.all_gather(pickle.dumps(mine))]


_thread = threading.local()


def _mark_worker(queue: int) -> None:
    _thread.works_for = queue


def named(call: str, error: Exception) -> Exception:
    """Argument checks leave out the name of the call."""
    if isinstance(error, UsageError) and not str(error).startswith(("send", "recv", call)):
        error.args = (f"{call}: {error}",)
    return error
