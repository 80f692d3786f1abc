"""torch tensors on a GPU of any make. torch does their copying, so only NCCL needs CuPy."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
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
    stream_for_call,
    this_call,
)

from . import torch_streams
from .tensor import TORCH, Tensor, check_distinct_elements
from .torch_common import dtype_of_torch, empty, from_array, has_tangent
from .torch_streams import TorchStream


class TorchDeviceTensor(Tensor):
    __slots__ = ("_dense", "_own", "_stream", "device", "has_tangent", "needs_gradients")
    library = TORCH

    def __init__(self, x: torch.Tensor, stream: TorchStream | None = None) -> None:
        self.source, self.shape, self.dtype = x, tuple(x.shape), dtype_of_torch(x.dtype)
        self.needs_gradients = x.requires_grad and torch.is_grad_enabled()
        self.has_tangent = has_tangent(x)
        self._dense = x.is_contiguous() and not (x.is_neg() or x.is_conj())
        self._stream = stream = stream or _for_call(torch_streams.stream_of(x), x)
        self.device = stream.device if stream else str(x.device)
        self._own: Buffer | None = None

    @property
    def _data(self) -> torch.Tensor:
        """Writing it leaves autograd alone, whatever this thread's mode."""
        data: torch.Tensor = self.source.data
        return data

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
            if self.source.is_cuda:
                with _on(self._stream):
                    return pinned_scratch(self.count, self.dtype, _allocate_pinned)
            return host_scratch(self.count, self.dtype)
        if self._dense:
            self._own = self._own or self._buffer_of(self.source)
            return self._own
        with _on(self._stream):
            return self._buffer_of(empty(self.shape, self.dtype, self.device))

    def commit(self, buffer: Buffer) -> None:
        if buffer is not self._own:
            self._copy_in(buffer)
        self.mark_written()

    def _copy_in(self, buffer: Buffer) -> None:
        start, on_device = perf_counter(), buffer.device != "cpu"
        if on_device:  # it may be anyone's, on any stream
            packed, buffer = buffer, self.reserve(True)
            buffer.assign(packed)
        if buffer is not self._own:
            with _on(self._stream), torch.inference_mode():  # in which any tensor may be written
                self._data.copy_(self._view(buffer))
            note_copy("strided" if on_device else "to_device", buffer.nbytes, start)

    def mark_written(self) -> None:
        torch.autograd.graph.increment_version(self.source)

    def new(self, shape: tuple[int, ...]) -> Tensor:
        return allocate(shape, self.dtype, self.device, self._stream)

    def on_its_stream(self) -> AbstractContextManager[Any]:
        return _on(self._stream)

    def layout(self) -> tuple[int, tuple[int, ...]]:
        return self.source.data_ptr(), tuple(stride * self.dtype.itemsize for stride in self.source.stride())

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
        assert self._stream
        buffer: Buffer = _gpu_buffer()(
            dense, dense.data_ptr(), dense.numel(), self.dtype, self._stream.in_cupy
        )
        return buffer


@cache
def _gpu_buffer() -> Any:
    from collectives.comm._api.cuda import GpuBuffer  # it imports CuPy

    return GpuBuffer


def _for_call(current: TorchStream | None, *memory: object) -> TorchStream | None:
    if current:
        return stream_for_call(current, *memory)
    if memory and this_call.gpu_work is not None:  # without streams, as on mps, two threads can crash torch
        this_call.gpu_work.needs_caller = True
    return None


def _torch_device(device: str) -> torch.device:
    """torch calls AMD's GPUs cuda too."""
    return torch.device(device.replace("hip", "cuda"))


def current_stream(device: str) -> TorchStream | None:
    """The call's stream."""
    return _for_call(torch_streams.current_stream(_torch_device(device)))


def _on(stream: TorchStream | None) -> AbstractContextManager[Any]:
    return stream.current() if stream else nullcontext()


def _allocate_pinned(nbytes: int) -> Bytes:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


def allocate(shape: tuple[int, ...], dtype: DType, device: str, stream: TorchStream | None) -> Tensor:
    where = _torch_device(device)
    if stream is None and where.type == "cuda" and not torch.cuda.is_available():
        raise UsageError(f"the data is a torch tensor for {device}, which this torch cannot use; pass out=")
    stream = stream or current_stream(device)
    with _on(stream):
        x = empty(shape, dtype, where)
    if stream and (gpu_work := this_call.gpu_work):
        gpu_work.lend(stream, partial(_record, weakref.ref(x)))
    return TorchDeviceTensor(x, stream)


def _record(result: Callable[[], torch.Tensor | None], stream: TorchStream) -> None:
    if (x := result()) is not None:
        stream.record(x)
