"""Runs one communicator's checked collectives: in call order, each after its agreement round."""

import pickle
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from collectives.comm._base.counters import Entry, Ledger, running
from collectives.comm._base.errors import MismatchError, UsageError
from collectives.comm.protocol import Timeout

from .agreement import RECORD_BYTES, REFUSAL, RELAYED, Statement, Terms, call_site, judge, record_of

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

    from collectives.comm._core import Segment

T = TypeVar("T")


class Job:
    """A collective whose arguments this rank has checked.

    `note` reaches every rank with the record. Once all agree on `terms`, `run` gets everyone's notes.
    It may raise UsageError or MismatchError only on a verdict that every rank reaches from them.
    """

    __slots__ = ("nbytes", "note", "run", "terms", "timeout")

    def __init__(
        self,
        terms: Terms,
        run: Callable[[list[bytes]], Any],
        note: bytes = b"",
        nbytes: int = 0,
        timeout: Timeout = ...,
    ) -> None:
        self.terms, self.run, self.note, self.nbytes, self.timeout = terms, run, note, nbytes, timeout


class Handle(Generic[T]):
    """A collective that is running in the background."""

    def __init__(self, future: "Future[T]") -> None:
        self._future = future

    def wait(self) -> T:
        """The call's result, or its error."""
        return self._future.result()

    def done(self) -> bool:
        return self._future.done()


class Meeting(Protocol):
    """Where the agreement round takes place."""

    call: str | None
    calls_made: int
    timeout: float | None

    def check(self, call: str) -> None: ...
    def share(self, blob: bytes) -> list[bytes]: ...
    def describe(self) -> str: ...
    def fail(self, error: BaseException) -> None: ...


class Calls:
    def __init__(self, meeting: Meeting, threads_allowed: bool = True) -> None:
        self.ledger = Ledger()
        self.shortcut: Segment | None = None  # must be held off while Python has the turn
        self.device: str | None = None  # whose buffers the back end takes besides the host's
        self.carry_bytes = 0  # a tensor up to this size travels in the note
        self.carry_path = self.message_path = "custom"  # what `stats` calls the two roads
        self.backward_calls = 0  # of differentiable collectives, which mix the ranks' gradients
        self._meeting = meeting
        self._threads_allowed = threads_allowed
        self._turn = threading.RLock()
        self._worker: ThreadPoolExecutor | None = None
        self._queued: set[Future[Any]] = set()

    @property
    def idle(self) -> bool:
        return not self._queued

    def run(self, call: str, prepare: Callable[..., Job], *args: Any) -> Any:
        """Check the arguments with `prepare(*args)`, agree with the other ranks, and run the job."""
        self._meeting.check(call)
        try:
            job: Job | Exception = prepare(*args)
        except Exception as error:
            job = named(call, error)
        if self._queued:
            self.drain()
        return self._execute(call, job, None)

    def start(self, call: str, prepare: Callable[..., Job], *args: Any) -> Handle[Any]:
        """The same in the background. A usage error is raised here, and still reaches the other ranks."""
        self._meeting.check(call)
        try:
            job = prepare(*args)
        except Exception as error:
            refusal = named(call, error)
            self.submit(self._execute, call, refusal, call_site())
            raise refusal from None
        return Handle(self.submit(self._execute, call, job, call_site()))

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
        """Keep the C entry points from running ahead of Python, or let them again."""
        if self.shortcut:
            self.shortcut.holds += change

    def relay(self, record: bytes, data: bytes) -> list[bytes] | None:
        """The agreement round of a small all_reduce that a C entry point has checked. None sends the
        call to Python, and on every rank once anything has been shared."""
        meeting, ledger, head = self._meeting, self.ledger, RELAYED + record
        if self._queued or ledger.recorder or len(data) > self.carry_bytes:
            return None
        with self._turn:
            if meeting.call:
                return None
            meeting.call = "all_reduce"
            try:
                blobs = meeting.share(head + data)
            except BaseException as error:
                ledger.failures[type(error).__name__] += 1
                raise
            finally:
                meeting.call = None
            for blob in blobs:
                if not blob.startswith(head):
                    return None
            meeting.calls_made += 1
            ledger.count("all_reduce", len(data))
            ledger.paths[self.carry_path] += 1
            return blobs

    def _execute(self, call: str, job: Job | Exception, site: str | None) -> Any:
        meeting, ledger, shortcut = self._meeting, self.ledger, self.shortcut
        with self._turn:
            if meeting.call or (shortcut and shortcut.running == threading.get_ident()):
                raise UsageError(f"{call}: called while this thread is inside another collective")
            timeout = meeting.timeout
            entry = ledger.entry = Entry(call) if ledger.recorder else None
            running.operation = ledger, entry
            if shortcut:
                shortcut.holds += 1
            try:
                while shortcut and shortcut.running:  # another thread is inside an entry point
                    time.sleep(1e-4)
                meeting.call = call
                if isinstance(job, Exception):
                    self._share_record(REFUSAL)
                    self._share_statements(Statement(call, {}, site or call_site(), str(job)))
                    raise job
                if job.timeout is not ...:
                    meeting.timeout = job.timeout
                notes = self._agree(call, job, site)
                if entry:
                    entry.met = time.perf_counter()
                run = job.run
                del job.run  # it may refer to the job, and that cycle would keep the user's tensors alive
                result = run(notes)
                if entry:
                    entry.nbytes = job.nbytes
                ledger.count(call, job.nbytes)
                return result
            except BaseException as error:
                ledger.failures[type(error).__name__] += 1
                if entry:
                    entry.failed = True
                if error is not job and not isinstance(error, (UsageError, MismatchError)):
                    meeting.fail(error)
                raise
            finally:
                meeting.call, meeting.timeout = None, timeout
                meeting.calls_made += 1
                if shortcut:
                    shortcut.holds -= 1
                if entry and (recorder := ledger.recorder):
                    entry.end, ledger.entry = time.perf_counter(), None
                    recorder(entry)

    def _agree(self, call: str, job: Job, site: str | None) -> list[bytes]:
        record = record_of(call, job.terms)
        blobs = self._share_record(record + job.note)
        notes = [blob[RECORD_BYTES:] for blob in blobs if blob.startswith(record)]
        if len(notes) < len(blobs):
            statements = self._share_statements(Statement(call, job.terms, site or call_site()))
            raise judge(self._meeting.describe(), statements)
        return notes

    def _share_record(self, mine: bytes) -> list[bytes]:
        """A rank that came by `relay` sees that we did not, and comes again this way."""
        blobs = self._meeting.share(mine)
        for blob in blobs:
            if blob.startswith(RELAYED):
                return self._meeting.share(mine)
        return blobs

    def _share_statements(self, mine: Statement) -> list[Statement]:
        return [pickle.loads(blob) for blob in self._meeting.share(pickle.dumps(mine))]


_thread = threading.local()


def _mark_worker(calls: int) -> None:
    _thread.works_for = calls


def named(call: str, error: Exception) -> Exception:
    """Argument checks leave out the name of the call."""
    if isinstance(error, UsageError) and not str(error).startswith(("send", "recv", call)):
        error.args = (f"{call}: {error}",)
    return error
