"""A buffer in GPU memory. Its methods enqueue work; only `to_host` waits for it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import cupy
import numpy as np

from collectives.comm._base.buffer import Block, Buffer, pinned_scratch
from collectives.comm._base.counters import note_copy
from collectives.comm._base.dtypes import DTYPES, FLOAT32, DType, ReduceOp
from collectives.comm._base.pool import Bytes
from collectives.comm._runtime.waiting import wait_for_stream

from .streams import DeviceStream

_UFUNCS = {
    ReduceOp.SUM: "add",
    ReduceOp.MEAN: "add",
    ReduceOp.PROD: "multiply",
    ReduceOp.MIN: "minimum",  # unlike NCCL's, CuPy's minimum and maximum keep NaN
    ReduceOp.MAX: "maximum",
}
_PARTS = {"complex64": FLOAT32, "complex128": DTYPES["float64"]}


class GpuBuffer(Buffer):
    """`owner` is whatever keeps the memory alive. As after any kernel, it may be dropped while work is still
    on the buffer's stream. CuPy has no float8 kernels, so those only move."""

    __slots__ = ("device_stream", "pointer")

    def __init__(
        self, owner: Any, pointer: int, count: int, dtype: DType, device_stream: DeviceStream
    ) -> None:
        self.owner = owner
        self.pointer = pointer
        self.count = count
        self.dtype = dtype
        self.device_stream = device_stream

    @property
    def address(self) -> int:
        return self.pointer

    @property
    def device(self) -> str:  # type: ignore[override]
        return self.device_stream.device

    @property
    def stream(self) -> int:  # type: ignore[override]
        return self.device_stream.handle

    def memory(self) -> Bytes:
        raise TypeError(f"the memory of {self.device} cannot be read from the host")

    def slice(self, start: int, stop: int) -> "GpuBuffer":
        pointer = self.pointer + start * self.dtype.itemsize
        return GpuBuffer(self.owner, pointer, min(stop, self.count) - start, self.dtype, self.device_stream)

    def scratch(self, count: int, dtype: DType | None = None) -> "GpuBuffer":
        return gpu_scratch(count, dtype or self.dtype, self.device_stream)

    def as_real(self) -> "GpuBuffer":
        """The same memory, with each complex number as two floats."""
        if self.dtype.kind != "complex":
            return self
        return GpuBuffer(
            self.owner, self.pointer, 2 * self.count, _PARTS[self.dtype.name], self.device_stream
        )

    def array(self, dtype: Any = None) -> Any:
        """The same memory as a flat CuPy array."""
        memory = cupy.cuda.UnownedMemory(self.pointer, self.nbytes, self.owner, self.device_stream.index)
        return cupy.ndarray(self.count, dtype or self.dtype.numpy, cupy.cuda.MemoryPointer(memory, 0))

    def assign(self, source: Buffer) -> None:
        """`source` may be in host memory, if it has this dtype."""
        if not self.count:
            return
        if not isinstance(source, GpuBuffer):
            start = perf_counter()
            with self.device_stream.current():
                _copy(self.pointer, source.address, self.nbytes, self.device_stream)
            self.device_stream.keep(source.owner)
            note_copy("to_device", self.nbytes, start)
        elif source.dtype is not self.dtype:
            with self.working([source]):
                cupy.copyto(self.array(), source.array(), casting="unsafe")
        elif source.pointer != self.pointer:
            with self.working([source]):
                _copy(self.pointer, source.pointer, self.nbytes, self.device_stream)

    def copy_block(self, block: Block, dense: Buffer, inwards: bool) -> None:
        if not dense.count:
            return
        bits = f"u{self.dtype.itemsize}" if self.dtype.narrow else None
        with self.working([on_gpu(dense)]):
            strided = block.of(self.array(bits))
            packed = on_gpu(dense).array(bits).reshape(strided.shape)
            cupy.copyto(*((strided, packed) if inwards else (packed, strided)))

    def fold(self, inputs: Sequence[Buffer], op: ReduceOp, divisor: int = 1) -> None:
        if not self.count:
            return
        first, *rest = buffers = [on_gpu(buffer) for buffer in inputs]
        if self.dtype.narrow and (len(rest) > 1 or (rest and divisor != 1)):
            total = self.scratch(self.count, FLOAT32)
        else:
            total = self.scratch(self.count) if any(self.overlaps(buffer) for buffer in rest) else self
        total.assign(first)
        with total.working(buffers):
            array = total.array()
            for buffer in rest:
                getattr(cupy, _UFUNCS[op])(array, buffer.array(), out=array)
            if divisor != 1:  # as float32, since bfloat16 cannot count beyond 256
                array = total.as_real().array()
                cupy.divide(array, np.float32(divisor), out=array)
        self.assign(total)

    def overlaps(self, other: Buffer) -> bool:
        if not (isinstance(other, GpuBuffer) and self.count and other.count):
            return False
        first, second = (self, other) if self.pointer < other.pointer else (other, self)
        return second.pointer < first.pointer + first.nbytes

    def to_host(self) -> Buffer:
        """A copy in pinned memory."""
        start, host = perf_counter(), pinned_buffer(self.count, self.dtype, self.device_stream)
        if self.count:
            try:
                with self.device_stream.current():
                    _copy(host.address, self.pointer, self.nbytes, self.device_stream)
                wait_for_stream(self.device_stream)
            except BaseException:
                self.device_stream.keep(host.owner)
                raise
        note_copy("to_host", self.nbytes, start)
        return host

    @contextmanager
    def working(self, others: "Sequence[GpuBuffer]") -> Iterator[None]:
        """The block's work goes on this buffer's stream, in order with the others' streams."""
        device_stream = self.device_stream
        for other in others:
            device_stream.follow(other.device_stream)
        with device_stream.current():
            yield
        for other in others:
            other.device_stream.follow(device_stream)


def on_gpu(buffer: Buffer) -> GpuBuffer:
    assert isinstance(buffer, GpuBuffer)
    return buffer


def gpu_scratch(count: int, dtype: DType, device_stream: DeviceStream) -> GpuBuffer:
    return GpuBuffer(*device_stream.allocate(count * dtype.itemsize), count, dtype, device_stream)


def pinned_buffer(count: int, dtype: DType, device_stream: DeviceStream) -> Buffer:
    with device_stream.current():
        return pinned_scratch(count, dtype, _allocate_pinned)


def _allocate_pinned(nbytes: int) -> Bytes:
    """Not from CuPy's own pool, which would keep what ours lets go."""
    memory = cupy.cuda.PinnedMemory(nbytes, cupy.cuda.runtime.hostAllocPortable)
    return np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8, nbytes)


def _copy(target: int, source: int, nbytes: int, device_stream: DeviceStream) -> None:
    cupy.cuda.runtime.memcpyAsync(
        target, source, nbytes, cupy.cuda.runtime.memcpyDefault, device_stream.handle
    )
