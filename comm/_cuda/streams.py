"""CUDA streams: working on one, waiting for one, and keeping memory alive until it has caught up."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, lru_cache, partial
from queue import SimpleQueue
from typing import Any

import cupy

from collectives.comm._base.threads import start_thread, this_thread
from collectives.comm._runtime.progress import PROGRESS
from collectives.comm._runtime.waiting import poll_until

_PER_THREAD = 2  # cudaStreamPerThread
_RELEASE_EVERY = 2e-3

_Held = tuple[int, Any, object]  # a GPU, an event on it, and memory

current_index: Callable[[], int] = cupy.cuda.get_device_id


def selected(index: int) -> AbstractContextManager[Any]:
    """That GPU is the current one inside the block.

    Our own threads stay on it. They begin on GPU 0, and going back would make CUDA take memory there.
    """
    if current_index() != index:
        if not this_thread.is_ours:
            return cupy.cuda.Device(index)  # type: ignore[no-any-return]
        cupy.cuda.Device(index).use()
    return nullcontext()


class DeviceStream:
    """A stream, and the GPU that it belongs to. The default stream does not say which that is."""

    __slots__ = ("device", "handle", "index", "stream")

    def __init__(self, index: int, stream: Any) -> None:
        self.handle: int = stream.ptr
        if self.handle == _PER_THREAD:  # it is another stream on another thread; the null one waits for both
            stream, self.handle = cupy.cuda.Stream.null, 0
        self.index, self.stream = index, stream
        self.device = f"cuda:{index}"

    @contextmanager
    def current(self) -> Iterator[None]:
        """CuPy allocates and computes here inside the block."""
        with selected(self.index), self.stream:
            yield

    def mark(self) -> Any:
        """An event that ends with the work enqueued so far."""
        with selected(self.index):
            return self.stream.record(new_event())

    def follow(self, other: "DeviceStream") -> None:
        """Work enqueued here from now on comes after what `other` holds now. The host does not wait."""
        if other.handle != self.handle or other.index != self.index:
            event = other.mark()
            with selected(self.index):
                self.stream.wait_event(event)

    def wait(self) -> None:
        event = self.mark()
        with selected(self.index):
            wait_until(lambda: event.done)

    def keep(self, *memory: object) -> None:
        """Refer to `memory` until the work enqueued so far has ended, since pools reuse it at once."""
        _kept().put((self.index, self.mark(), memory))


def new_event() -> Any:
    return cupy.cuda.Event(disable_timing=True)


_latest: list[DeviceStream | None] = [None]


def cupy_stream(index: int) -> DeviceStream:
    """CuPy's current stream on that GPU."""
    stream, device_stream = cupy.cuda.get_current_stream(index), _latest[0]
    if device_stream is None or device_stream.stream is not stream or device_stream.index != index:
        device_stream = _latest[0] = DeviceStream(index, stream)
    return device_stream


class _Foreign:
    """The CUDA stream protocol, which older libraries' streams do not speak."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


@lru_cache(maxsize=256)
def foreign_stream(index: int, handle: int) -> DeviceStream:
    """A stream that another library owns, and keeps for good."""
    with selected(index):
        stream = cupy.cuda.Stream.from_external(_Foreign(handle)) if handle else cupy.cuda.Stream.null
    return DeviceStream(index, stream)


def wait_until(done: Callable[[], object]) -> None:
    """Unlike `synchronize`, this answers Ctrl-C and keeps MPI moving."""
    poll_until(PROGRESS, done)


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
        held = [item for item in held if not _has_ended(*item[:2])]


def _has_ended(index: int, event: Any) -> bool:
    with selected(index):
        return bool(event.done)
