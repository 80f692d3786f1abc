"""What a back end moves: a flat, dense, typed run of memory."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .dtypes import UINT8, DType, ReduceOp
from .pool import POOL, Bytes
from .reduce import reduce_into


class Block(NamedTuple):
    """Some of a buffer's elements: `array[slices]`, where `array` is the buffer in that shape."""

    shape: tuple[int, ...]
    slices: tuple[slice, ...]

    def of(self, flat: Any) -> Any:
        return flat.reshape(self.shape)[self.slices]


class Buffer:
    """`count` elements of `dtype` at `address`. This class is host memory, and `owner` is a 1-d NumPy
    array of exactly those elements; a device's subclass overrides the methods and works on `stream`."""

    __slots__ = ("count", "dtype", "owner")
    device = "cpu"
    stream = 0

    def __init__(self, owner: Any, dtype: DType) -> None:
        self.owner = owner
        self.dtype = dtype
        self.count: int = len(owner)

    @property
    def address(self) -> int:
        return int(self.owner.ctypes.data)

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    def memory(self) -> Bytes:
        """The same host memory as bytes."""
        view: Bytes = self.owner.view(np.uint8)
        return view

    def slice(self, start: int, stop: int) -> "Buffer":
        return Buffer(self.owner[start:stop], self.dtype)

    def scratch(self, count: int, dtype: DType | None = None) -> "Buffer":
        """Uninitialised memory on the same device."""
        return host_scratch(count, dtype or self.dtype)

    def assign(self, source: "Buffer") -> None:
        """Copy `source` here, converting its dtype if need be."""
        if source.dtype is not self.dtype:
            with np.errstate(all="ignore"):
                self.owner[...] = source.owner
        elif source is not self:
            self.owner[...] = source.owner

    def copy_block(self, block: Block, dense: "Buffer", inwards: bool) -> None:
        """Copy a block of this buffer to `dense`, which is on the same device, or else `inwards` from it."""
        strided = block.of(self.owner)
        packed = dense.owner.reshape(strided.shape)
        np.copyto(*((strided, packed) if inwards else (packed, strided)))

    def fold(self, inputs: Sequence["Buffer"], op: ReduceOp, divisor: int = 1) -> None:
        """Become (inputs[0] op inputs[1] op ...) / divisor. This buffer may be one of the inputs."""
        reduce_into(self.owner, [buffer.owner for buffer in inputs], self.dtype, op, divisor)

    def overlaps(self, other: "Buffer") -> bool:
        return bool(np.may_share_memory(self.owner, other.owner))

    def copy(self) -> "Buffer":
        result = self.scratch(self.count)
        result.assign(self)
        return result


def host_scratch(count: int, dtype: DType) -> Buffer:
    return Buffer(POOL.scratch(count * dtype.itemsize).view(dtype.numpy), dtype)


def pinned_scratch(count: int, dtype: DType, allocate: Callable[[int], Bytes]) -> Buffer:
    """Host memory that a GPU copies to and from at full speed. `allocate` makes it if none is idle."""
    return Buffer(POOL.take(count * dtype.itemsize, "pinned", allocate).view(dtype.numpy), dtype)


def bytes_buffer(data: bytes | bytearray | memoryview) -> Buffer:
    return Buffer(np.frombuffer(data, np.uint8), UINT8)


def even_counts(total: int, parts: int) -> list[int]:
    """The lengths that `numpy.array_split` gives."""
    each, longer = divmod(total, parts)
    return [each + 1] * longer + [each] * (parts - longer)
