"""CUDA streams, through CuPy: working on one, waiting for one, and keeping memory until it has caught up."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any, TypeVar

import cupy
from cupy.cuda import runtime

from collectives.comm._base.errors import DistributedError
from collectives.comm._base.gpu_work import spare_captures
from collectives.comm._base.threads import start_thread, this_thread

T = TypeVar("T")

_PER_THREAD = 2  # cudaStreamPerThread
_NOT_READY = 600  # cudaErrorNotReady
_HIGHEST_PRIORITY = -100  # CUDA clamps it to the GPU's range
_RELEASE_EVERY = 2e-3

#: Gives that many bytes for use on a stream: what keeps them alive, and their address.
Allocate = Callable[[int], tuple[object, int]]
_Held = tuple["DeviceStream", Any, object]  # a stream, an event on it, and memory

current_index: Callable[[], int] = cupy.cuda.get_device_id


def selected(index: int) -> AbstractContextManager[Any]:
    """That GPU is the current one inside the block.

    Our own threads stay on it. They begin on GPU 0, and going back would make CUDA take memory there.
    """
    if this_thread.is_ours:
        settle_on(index)
    elif current_index() != index:
        return cupy.cuda.Device(index)  # type: ignore[no-any-return]
    return nullcontext()


def settle_on(index: int) -> None:
    """For one of our own threads, before it uses that GPU."""
    if current_index() != index:
        cupy.cuda.Device(index).use()
    spare_captures()


def cuda_failure(error: Exception) -> DistributedError:
    return DistributedError(
        f"CUDA failed: {error}. The cause may be any earlier kernel; CUDA_LAUNCH_BLOCKING=1 shows which"
    )


def has_passed(event: Any) -> bool:
    """`Event.done` would take an error, such as a device-side assert, for work that goes on for ever."""
    status = runtime.eventQuery(event.ptr)
    if status not in (0, _NOT_READY):
        raise cuda_failure(runtime.CUDARuntimeError(status))
    return not status


class DeviceStream:
    """A `Stream`, and the GPU that it belongs to. The default stream does not say which that is."""

    __slots__ = ("_allocate", "device", "handle", "index", "stream")

    def __init__(self, index: int, stream: Any, allocate: Allocate | None = None) -> None:
        self.handle: int = stream.ptr
        if self.handle == _PER_THREAD:  # it is another stream on another thread; the null one waits for both
            stream, self.handle = cupy.cuda.Stream.null, 0
        self.index, self.stream, self._allocate = index, stream, allocate
        self.device = f"cuda:{index}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceStream) and (self.index, self.handle) == (other.index, other.handle)

    def __hash__(self) -> int:
        return self.handle

    @contextmanager
    def current(self) -> Iterator[None]:
        """Leaving CuPy's own `with stream` would undo an earlier `use()` of the user's."""
        try:
            with selected(self.index):
                before = cupy.cuda.get_current_stream()
                try:
                    self.stream.use()
                    yield
                finally:
                    before.use()
        except runtime.CUDARuntimeError as error:
            raise cuda_failure(error) from error

    def now_current(self) -> "DeviceStream":
        return cupy_stream(self.index)

    def for_communication(self) -> "DeviceStream":
        return _communication_stream(self.index)

    def is_capturing(self) -> bool:
        """The default stream cannot be captured. After an error, the call's first use of CUDA reports it."""
        try:
            return bool(self.handle and self.stream.is_capturing())
        except runtime.CUDARuntimeError:
            return False
        except RuntimeError:  # the capture has been spoiled, but has not ended
            return True

    def mark(self) -> Any:
        return self._on_its_gpu(lambda: self.stream.record(new_event()))

    def wait_for(self, event: Any) -> None:
        self._on_its_gpu(self.stream.wait_event, event)

    def has_passed(self, event: Any) -> bool:
        return self._on_its_gpu(has_passed, event)

    def _on_its_gpu(self, function: Callable[..., T], *args: Any) -> T:
        try:
            with selected(self.index):
                return function(*args)
        except runtime.CUDARuntimeError as error:
            raise cuda_failure(error) from error

    def follow(self, other: "DeviceStream") -> None:
        """Work enqueued here from now on comes after what `other` holds now. The host does not wait."""
        if other != self:
            self.wait_for(other.mark())

    def allocate(self, nbytes: int) -> tuple[object, int]:
        """From the pool of the stream's library, since neither pool can reclaim what the other has cached.
        The memory may be dropped at once: only later work on this stream gets it."""
        if self._allocate:
            return self._allocate(nbytes)
        with self.current():
            memory = cupy.cuda.alloc(nbytes)
        return memory, memory.ptr

    def keep(self, memory: object) -> None:
        """Refer to memory that is not from this stream's pool, until the work enqueued so far has ended."""
        _kept().put((self, self.mark(), memory))


def new_event() -> Any:
    return cupy.cuda.Event(disable_timing=True)


_latest: list[DeviceStream | None] = [None]


def cupy_stream(index: int) -> DeviceStream:
    """CuPy's current stream on that GPU."""
    stream, device_stream = cupy.cuda.get_current_stream(index), _latest[0]
    if device_stream is None or device_stream.stream is not stream or device_stream.index != index:
        device_stream = _latest[0] = DeviceStream(index, stream)
    return device_stream


_communication_streams: dict[int, DeviceStream] = {}


def _communication_stream(index: int) -> DeviceStream:
    if index not in _communication_streams:
        with selected(index):
            stream = cupy.cuda.Stream(non_blocking=True, priority=_HIGHEST_PRIORITY)
        _communication_streams.setdefault(index, DeviceStream(index, stream))
    return _communication_streams[index]


def foreign_stream(index: int, handle: int, allocate: Allocate | None = None) -> DeviceStream:
    """A stream that another library owns, and keeps for good."""
    owner = SimpleNamespace(__cuda_stream__=lambda: (0, handle))  # older libraries' streams lack this
    with selected(index):
        stream = cupy.cuda.Stream.from_external(owner) if handle else cupy.cuda.Stream.null
    return DeviceStream(index, stream, allocate)


@cache
def _kept() -> SimpleQueue[_Held]:
    arrivals: SimpleQueue[_Held] = SimpleQueue()
    start_thread("release", partial(_release, arrivals))
    return arrivals


def _release(arrivals: SimpleQueue[_Held]) -> None:
    """Freeing pinned memory can wait for the GPU, so this is no job for the thread that watches NCCL."""
    held: list[_Held] = []
    while True:
        while not held or not arrivals.empty():
            held.append(arrivals.get())
        time.sleep(_RELEASE_EVERY)
        held = [item for item in held if _is_in_use(*item[:2])]


def _is_in_use(stream: DeviceStream, event: Any) -> bool:
    with suppress(DistributedError):  # the GPU runs no more
        return not stream.has_passed(event)
    return False
