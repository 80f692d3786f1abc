"""torch tensors on a GPU of any make. torch does their copying, so only NCCL needs CuPy."""

from contextlib import AbstractContextManager, nullcontext
from time import perf_counter
from typing import Any

import torch

from collectives.comm._api.base import (
    Buffer,
    Bytes,
    DType,
    UsageError,
    host_scratch,
    note_copy,
    pinned_scratch,
)

from .tensor import TORCH, Tensor, check_distinct_elements
from .torch_common import dtype_of_torch, empty, from_array, has_tangent


class TorchDeviceTensor(Tensor):
    __slots__ = ("_data", "_dense", "_own", "_stream", "device", "has_tangent", "needs_gradients")
    library = TORCH

    def __init__(self, x: torch.Tensor) -> None:
        self.source, self.shape, self.dtype = x, tuple(x.shape), dtype_of_torch(x.dtype)
        self.needs_gradients = x.requires_grad and torch.is_grad_enabled()
        self.has_tangent = has_tangent(x)
        self.device = str(x.device)
        self._data = x.data  # writing it leaves autograd alone, whatever this thread's mode
        self._dense = x.is_contiguous() and not (x.is_neg() or x.is_conj())
        self._stream = current_stream(x.device)
        self._own: Buffer | None = None

    def read(self, on_device: bool = False) -> Buffer:
        buffer = self.reserve(on_device)
        if buffer is not self._own:
            start = perf_counter()
            with _on(self._stream):
                self._view(buffer).copy_(self._data)
            note_copy("strided" if on_device else "to_host", buffer.nbytes, start)
        return buffer

    def reserve(self, on_device: bool = False) -> Buffer:
        if not on_device:
            if self._data.is_cuda:
                with _on(self._stream):
                    return pinned_scratch(self.count, self.dtype, _allocate_pinned)
            return host_scratch(self.count, self.dtype)
        if self._dense:
            self._own = self._own or self._buffer_of(self._data)
            return self._own
        with _on(self._stream):
            return self._buffer_of(self._data.new_empty(self.shape))

    def commit(self, buffer: Buffer) -> None:
        start, on_device = perf_counter(), buffer.device != "cpu"
        if on_device and buffer is not self._own:  # it may be anyone's, on any stream
            packed, buffer = buffer, self.reserve(True)
            buffer.assign(packed)
        if buffer is not self._own:
            with _on(self._stream), torch.inference_mode():  # in which any tensor may be written
                self._data.copy_(self._view(buffer))
            note_copy("strided" if on_device else "to_device", buffer.nbytes, start)
        self.mark_written()

    def mark_written(self) -> None:
        torch.autograd.graph.increment_version(self.source)

    def new(self, shape: tuple[int, ...]) -> Tensor:
        return allocate(shape, self.dtype, self.device, self._stream)

    def on_its_stream(self) -> AbstractContextManager[Any]:
        return _on(self._stream)

    def layout(self) -> tuple[int, tuple[int, ...]]:
        return self._data.data_ptr(), tuple(stride * self.dtype.itemsize for stride in self._data.stride())

    def _check_memory_writable(self, name: str) -> None:
        if not self._dense:
            check_distinct_elements(name, self.shape, self.layout()[1], self.dtype.itemsize)

    def _view(self, buffer: Buffer) -> torch.Tensor:
        """The memory of a host buffer, or of one that `reserve` made, in this tensor's shape."""
        if not buffer.count:
            return self._data
        flat: torch.Tensor = from_array(buffer.owner) if buffer.device == "cpu" else buffer.owner
        return flat.view(self.shape)

    def _buffer_of(self, dense: torch.Tensor) -> Buffer:
        from collectives.comm._api.cuda import GpuBuffer, foreign_stream

        device_stream = foreign_stream(dense.device.index, self._stream.cuda_stream)
        return GpuBuffer(dense, dense.data_ptr(), dense.numel(), self.dtype, device_stream)


def _torch_device(device: str | torch.device) -> torch.device:
    """torch calls AMD's GPUs cuda too."""
    return torch.device(device.replace("hip", "cuda")) if isinstance(device, str) else device


def current_stream(device: str | torch.device) -> Any:
    """None where torch has no streams: on mps, or on a device that this build of it cannot use."""
    device = _torch_device(device)
    module: Any = getattr(torch, device.type, None)
    usable = hasattr(module, "current_stream") and module.is_available()
    return module.current_stream(device) if usable else None


def _on(stream: Any) -> AbstractContextManager[Any]:
    device = getattr(stream, "device", None)
    return getattr(torch, device.type).stream(stream) if device else nullcontext()


def _allocate_pinned(nbytes: int) -> Bytes:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


def allocate(shape: tuple[int, ...], dtype: DType, device: str, stream: Any) -> Tensor:
    where = _torch_device(device)
    if where.type == "cuda" and not torch.cuda.is_available():
        raise UsageError(f"the data is a torch tensor for {device}, which this torch cannot use; pass out=")
    with _on(stream):
        return TorchDeviceTensor(empty(shape, dtype, where))
