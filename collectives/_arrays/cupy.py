"""CuPy arrays. Imported when the first one turns up."""

import weakref
from contextlib import AbstractContextManager, suppress
from functools import cache
from time import perf_counter
from typing import Any

import cupy

from collectives.comm._api.base import (
    Buffer,
    Device,
    DistributedError,
    DType,
    UsageError,
    dtype_named,
    note_copy,
    stream_for_call,
    this_call,
)
from collectives.comm._api.cuda import (
    DeviceStream,
    GpuBuffer,
    cupy_stream,
    current_index,
    gpu_scratch,
    pinned_buffer,
)

from .tensor import CUPY, Tensor, check_distinct_elements


@cache
def _numeric_dtype(dtype: Any) -> DType:
    """Unlike `dtype_of`, it refuses the opaque ones. NumPy works a dtype's name out anew each time."""
    if not dtype.isnative:
        raise UsageError(f"a CuPy array must be in native byte order, not {dtype.str}")
    return dtype_named(dtype.name)


class CuPyTensor(Tensor):
    __slots__ = ("_device_stream", "_own", "device")
    library = CUPY

    def __init__(self, x: Any, device_stream: DeviceStream | None = None) -> None:
        self.source = x
        self.shape = x.shape
        self.dtype = dtype = _numeric_dtype(x.dtype)
        data = x.data
        self._device_stream = device_stream = device_stream or stream_for_call(cupy_stream(data.device_id), x)
        self.device = device_stream.device
        self._own = GpuBuffer(x, data.ptr, x.size, dtype, device_stream) if x._c_contiguous else None

    def read(self, on_device: bool = False) -> Buffer:
        dense = self._own
        if dense is None:
            dense = self._scratch()
            self._repack(dense, unpack=False)
        return dense if on_device else dense.to_host()

    def reserve(self, on_device: bool = False) -> Buffer:
        if on_device:
            return self._own or self._scratch()
        return pinned_buffer(self.count, self.dtype, self._device_stream)

    def commit(self, buffer: Buffer) -> None:
        if self._own is None:
            if not (isinstance(buffer, GpuBuffer) and buffer.device_stream is self._device_stream):
                elsewhere, buffer = buffer, self._scratch()
                buffer.assign(elsewhere)
            self._repack(buffer, unpack=True)
        elif buffer is not self._own:
            self._own.assign(buffer)

    def new(self, shape: tuple[int, ...]) -> Tensor:
        return allocate(shape, self.dtype, self.device, self._device_stream)

    def on_its_stream(self) -> AbstractContextManager[Any]:
        return self._device_stream.current()

    def layout(self) -> tuple[int, tuple[int, ...]]:
        return self.source.data.ptr, self.source.strides

    def _check_memory_writable(self, name: str) -> None:
        if self._own is None:
            check_distinct_elements(name, self.shape, self.source.strides, self.dtype.itemsize)

    def _scratch(self) -> GpuBuffer:
        return gpu_scratch(self.count, self.dtype, self._device_stream)

    def _repack(self, dense: GpuBuffer, unpack: bool) -> None:
        start, strided = perf_counter(), self.source.view(_storage(self.dtype))
        with dense.device_stream.current():
            packed = dense.array(strided.dtype).reshape(self.shape)
            cupy.copyto(*((strided, packed) if unpack else (packed, strided)))
        note_copy("strided", dense.nbytes, start)


wrap = CuPyTensor


def _storage(dtype: DType) -> Any:
    """CuPy can view memory as float8, but can neither allocate nor copy it."""
    return f"u{dtype.itemsize}" if dtype.narrow else dtype.numpy


def _stream_of(device: str) -> DeviceStream | None:
    """A CuPy array cannot be on the CPU, so that stands for the current GPU. None if there is no GPU."""
    index = Device(device).index
    try:
        return cupy_stream(current_index() if index is None else index)
    except cupy.cuda.runtime.CUDARuntimeError:
        return None


def current_stream(device: str) -> DeviceStream | None:
    """The call's stream. Marking one opens a context, which a rank on the CPU will hardly need."""
    stream = _stream_of(device)
    return stream_for_call(stream) if stream and device != "cpu" else stream


def allocate(shape: tuple[int, ...], dtype: DType, device: str, device_stream: DeviceStream | None) -> Tensor:
    if device_stream is None:
        if (current := _stream_of(device)) is None:
            raise UsageError("the data is a CuPy array, and this rank has no GPU; pass out=")
        device_stream = stream_for_call(current)
    with device_stream.current():
        array = cupy.empty(shape, _storage(dtype))
    if array.size and (gpu_work := this_call.gpu_work):
        users: set[DeviceStream] = set()
        gpu_work.lend(device_stream, users.add)
        array = _lent(array, users)
    return CuPyTensor(array.view(dtype.numpy), device_stream)


class _Loan:
    """It lives as long as any view of a lent array."""


def _lent(array: Any, streams: set[DeviceStream]) -> Any:
    """The same memory, which returns to its pool only once those streams have finished with it too. That is
    what torch's `record_stream` does."""
    loan = _Loan()
    weakref.finalize(loan, _give_back, array, streams).atexit = False
    memory = cupy.cuda.UnownedMemory(array.data.ptr, array.nbytes, loan, array.data.device_id)
    return cupy.ndarray(array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, 0))


_returned: list[tuple[Any, set[DeviceStream]]] = []


def _give_back(array: Any, streams: set[DeviceStream]) -> None:
    """An event would spoil a graph's capture. So then the array stays, until the next one is given back."""
    _returned.append((array, streams))
    with suppress(IndexError, DistributedError):  # none is left, or the GPU runs no more
        while True:
            array, streams = _returned.pop()
            if any(stream.is_capturing() or stream.now_current().is_capturing() for stream in streams):
                return _returned.append((array, streams))
            for stream in streams:
                stream.keep(array)
