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
        self._can_capture = self._device.type == "cuda" and bool(stream.cuda_stream)
        self.device = str(self._device)

    def mark(self) -> Any:
        with self.current():
            return self._stream.record_event()

    def wait_for(self, event: Any) -> None:
        with self.current():
            self._stream.wait_event(event)

    def has_passed(self, event: Any) -> bool:
        with self.current():
            return bool(event.query())

    def is_capturing(self) -> bool:
        """Only for the current stream."""
        return self._can_capture and torch.cuda.is_current_stream_capturing()

    @contextmanager
    def current(self) -> Iterator[None]:
        """A new thread is on GPU 0. Leaving a stream's block selects the GPU of before, and that would open a
        context there. So our threads move for good, and the user's go back by `device`, which opens none."""
        if this_thread.is_ours:
            self._module.set_device(self._device)
            spare_captures()
        with self._module.device(self._device), self._module.stream(self._stream):
            yield

    def now_current(self) -> "TorchStream":
        stream = current_stream(self._device)
        assert stream
        return stream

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


def current_stream(device: torch.device) -> TorchStream | None:
    """None where torch has no streams: on the CPU or mps, or on a device that this build of it cannot use."""
    module: Any = getattr(torch, device.type, None)
    usable = device.type != "cpu" and hasattr(module, "current_stream") and module.is_available()
    return _wrapped(module.current_stream(device)) if usable else None


def stream_of(x: torch.Tensor) -> TorchStream | None:
    """The current stream of its device. Asking torch for that takes longer than the rest of a call."""
    if not x.is_cuda:
        return current_stream(x.device)
    index = x.get_device()
    key = index, torch._C._cuda_getCurrentRawStream(index)
    if key not in _by_cuda_handle:
        _by_cuda_handle[key] = _wrapped(torch.cuda.current_stream(index))
    return _by_cuda_handle[key]
