"""torch's streams, on a GPU of any make."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from collectives.comm._api.base import spare_captures, this_thread

if TYPE_CHECKING:
    from collectives.comm._api.cuda import DeviceStream

_HIGH_PRIORITY = -1


class TorchStream:
    """A `Stream`. There is one of these for each of torch's, which torch never destroys."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._device = stream, stream.device
        self._module = getattr(torch, self._device.type)
        self._is_cuda = self._device.type == "cuda"
        self._can_capture = self._is_cuda and bool(stream.cuda_stream)
        self.device = str(self._device)

    def mark(self) -> Any:
        self._settle()
        return self._stream.record_event()

    def wait_for(self, event: Any) -> None:
        self._settle()
        self._stream.wait_event(event)

    def has_passed(self, event: Any) -> bool:
        self._settle()
        return bool(event.query())

    def is_capturing(self) -> bool:
        """Only for the current stream."""
        return self._can_capture and torch.cuda.is_current_stream_capturing()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Leaving a stream's block selects the GPU of before, and so opens a context there. Leaving a
        device's block does not."""
        self._settle()
        with self._module.device(self._device), self._module.stream(self._stream):
            yield

    def _settle(self) -> None:
        """Our own threads begin on GPU 0, and move here for good."""
        if this_thread.is_ours:
            self._module.set_device(self._device)
            spare_captures()

    def now_current(self) -> "TorchStream":
        return _current_cuda_stream(self._device.index) if self._is_cuda else _ask_torch(self._device)

    def for_communication(self) -> "TorchStream":
        if self._device not in _for_communication:
            with self.current():
                stream = self._module.Stream(self._device, priority=_HIGH_PRIORITY)
            _for_communication.setdefault(self._device, _wrapped(stream))
        return _for_communication[self._device]

    def record(self, x: torch.Tensor) -> None:
        """Another stream has allocated `x`, and this one will use it."""
        x.record_stream(self._stream)

    @cached_property
    def in_cupy(self) -> "DeviceStream":
        """The same stream for NCCL and CuPy's kernels, with scratch memory from torch."""
        from collectives.comm._api.cuda import foreign_stream

        return foreign_stream(self._device.index, self._stream.cuda_stream, self._allocate)

    def _allocate(self, nbytes: int) -> tuple[object, int]:
        with self.current(), torch._C._DisableFuncTorch():
            memory = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        return memory, memory.data_ptr()


_streams: dict[tuple[torch.device, int], TorchStream] = {}
_by_cuda_handle: dict[tuple[int, int], TorchStream] = {}
_for_communication: dict[torch.device, TorchStream] = {}


def _wrapped(stream: Any) -> TorchStream:
    return _streams.setdefault((stream.device, stream.stream_id), TorchStream(stream))


def _ask_torch(device: torch.device) -> TorchStream:
    return _wrapped(getattr(torch, device.type).current_stream(device))


def _current_cuda_stream(index: int) -> TorchStream:
    """Asking torch for the stream's object takes longer than the rest of a call."""
    key = index, torch._C._cuda_getCurrentRawStream(index)
    if key not in _by_cuda_handle:
        _by_cuda_handle[key] = _ask_torch(torch.device("cuda", index))
    return _by_cuda_handle[key]


def current_stream(device: torch.device) -> TorchStream | None:
    """None where torch has no streams: on the CPU or mps, or on a device that this build of it cannot use."""
    module: Any = getattr(torch, device.type, None)
    usable = device.type != "cpu" and hasattr(module, "current_stream") and module.is_available()
    return _ask_torch(device) if usable else None


def stream_of(x: torch.Tensor) -> TorchStream | None:
    """The current stream of its device."""
    return _current_cuda_stream(x.get_device()) if x.is_cuda else current_stream(x.device)
