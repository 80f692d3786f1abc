"""Which stream a call's GPU work goes on, in terms that CuPy's streams and torch's have in common.

A blocking call works on the caller's stream, like any kernel. A background call works on a communication
stream, which has a high priority, so that it overlaps with the caller's kernels. Events order the two:

    caller's stream        ... mark ─── more kernels ─── join ...
                                 ↘                      ↗
    communication stream          pack, NCCL, unpack, end
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, Protocol, Self, TypeVar

from .errors import UsageError

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class Stream(Protocol):
    """One library's stream on one GPU. Any thread may use it, and nothing here makes the host wait."""

    def mark(self) -> Any:
        """An event that ends with the work enqueued so far."""

    def wait_for(self, event: Any) -> None:
        """Work enqueued from now on comes after the event."""

    def has_passed(self, event: Any) -> bool: ...
    def is_capturing(self) -> bool: ...

    def current(self) -> AbstractContextManager[Any]:
        """The library allocates and computes here inside the block."""

    def now_current(self) -> Self:
        """This thread's current stream, of the same library and GPU."""

    def for_communication(self) -> Self:
        """The one communication stream of the same library and GPU."""


S = TypeVar("S", bound=Stream)
T = TypeVar("T")


class GpuWork:
    """The GPU work of one background call. It is false if the call uses no stream. It has three steps:

    1. On the caller's thread, `take_over` marks each stream that the call's tensors are on.
    2. Any thread enqueues the work, inside `running`.
    3. On the caller's thread, `join` puts the caller's streams behind it.

    Until the last, it keeps the caller's tensors, whose memory their own stream would reuse at once.
    """

    needs_caller = False  # its device must be used from one thread only
    is_joined = False

    def __init__(self, is_running: bool = False) -> None:
        """With `is_running`, the caller's thread goes straight on to enqueue, and calls `end` itself."""
        self._is_running = is_running
        self._marks: dict[Stream, Any] = {}  # on the caller's streams
        self._ends: dict[Stream, Any] = {}  # on the communication streams, once it has run
        self._kept: list[object] = []
        self._results: list[tuple[Stream, Callable[[Any], object]]] = []

    def __bool__(self) -> bool:
        return bool(self._marks)

    def take_over(self, stream: S, *memory: object) -> S:
        """Returns the communication stream, which will continue from what is on `stream` now."""
        self._kept += memory
        if stream not in self._marks:
            self._marks[stream] = mark = stream.mark()
            if self._is_running:
                stream.for_communication().wait_for(mark)
        return stream.for_communication()

    def lend(self, communication: S, record: Callable[[S], object]) -> None:
        """For a new result from that stream's pool. `record` is told of each stream that may use it."""
        self._results.append((communication, record))
        for stream in self._callers_of(communication):
            record(stream)

    def _callers_of(self, communication: Stream) -> list[Any]:
        return [
            stream
            for stream in self._marks
            if stream != communication and stream.for_communication() == communication
        ]

    def collect(self, function: Callable[..., T], *args: Any) -> T:
        """Return `function(*args)`, and take over the stream of each tensor that it wraps."""
        outer = this_call.gpu_work
        try:
            this_call.gpu_work = self
            return function(*args)
        finally:
            this_call.gpu_work = outer

    @contextmanager
    def running(self) -> Iterator[None]:
        """The communication streams are current inside the block. They wait for the marks only now, so that
        a call which is still queued holds up no earlier one."""
        with ExitStack() as stack:
            for stream, mark in self._marks.items():
                stream.for_communication().wait_for(mark)
                stack.enter_context(stream.for_communication().current())
            self._is_running = True
            try:
                yield
            finally:
                self.end()

    def end(self) -> None:
        """All of it has been enqueued."""
        self._ends = {each: each.mark() for each in {stream.for_communication() for stream in self._marks}}

    @property
    def has_run(self) -> bool:
        return bool(self._ends)

    def has_ended(self) -> bool:
        return self.has_run and all(stream.has_passed(end) for stream, end in self._ends.items())

    def join(self) -> None:
        """Put the streams of the call, and those that are current now, behind the work."""
        for communication, end in self._ends.items():
            streams = {current := communication.now_current()}
            if current.is_capturing():  # a graph cannot wait for what is outside it
                if self.is_joined:
                    continue
                raise UsageError(
                    "wait: the current stream is being captured in a CUDA graph. Wait before that"
                )
            for stream in streams if self.is_joined else streams.union(self._callers_of(communication)):
                stream.wait_for(end)
            for pool, record in self._results:
                if pool == communication:
                    record(current)
        self.is_joined = True
        self._kept.clear()


class _ThisCall(threading.local):
    gpu_work: GpuWork | None = None  # set while a background call wraps its tensors
    spares_captures = False


this_call = _ThisCall()


def stream_for_call(current: S, *memory: object) -> S:
    """Where the call that this thread is making must work on `memory`, given its library's current stream."""
    if current.is_capturing():
        raise UsageError(
            "the current stream is being captured in a CUDA graph, whose replays the ranks could not check. "
            "Make the call outside the graph"
        )
    gpu_work = this_call.gpu_work
    return current if gpu_work is None else gpu_work.take_over(current, *memory)


def spare_captures() -> None:
    """For our own threads. While a CUDA graph is captured in global mode, which is torch's default, another
    thread spoils it by querying an event or allocating memory, unless that thread has opted out like this."""
    if not this_call.spares_captures:
        this_call.spares_captures = True
        with suppress(OSError):  # the GPU is of another make
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(
                ctypes.byref(ctypes.c_int(_RELAXED))
            )
