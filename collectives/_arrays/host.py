"""NumPy arrays, and any other host tensor that can be seen as one."""

from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collectives.comm._api.base import Buffer, DType, UsageError, dtype_of, host_scratch, note_copy

from .tensor import NUMPY, Tensor, check_distinct_elements
from .units import unit_of


def buffer_of(dense: NDArray[Any]) -> Buffer:
    """The memory of an array that is in C order and native byte order."""
    carrier = dtype_of(dense.dtype).carrier
    return Buffer(dense.ravel().view(carrier.numpy), carrier)


def elements_of(buffer: Buffer, dtype: DType) -> NDArray[Any]:
    """A host buffer as a flat array of the dtype that it carries."""
    elements: NDArray[Any] = buffer.owner if buffer.dtype is dtype else buffer.owner.view(dtype.numpy)
    return elements


def new_array(shape: tuple[int, ...], dtype: DType) -> Tensor:
    return HostTensor(np.empty(shape, dtype.numpy), keeps_gaps=False)


class HostTensor(Tensor):
    __slots__ = ("_own", "array")
    library = NUMPY

    def __init__(self, array: NDArray[Any], keeps_gaps: bool = True) -> None:
        """The gaps in a user's records may hold other fields, so those are written field by field."""
        self.source = self.array = array
        self.shape = array.shape
        self.dtype = dtype = dtype_of(array.dtype)
        flags = array.flags
        if dtype.carrier is dtype:
            dense = flags.c_contiguous and flags.aligned and array.dtype.isnative
            self._own = Buffer(array.ravel(), dtype) if dense else None
        else:
            dense = flags.c_contiguous and array.dtype == dtype.numpy and not (dtype.has_gaps and keeps_gaps)
            self._own = buffer_of(array) if dense else None

    def read(self, on_device: bool = False) -> Buffer:
        if self._own:
            return self._own
        start, packed = perf_counter(), self.reserve()
        self._shaped(packed)[...] = self.array
        note_copy("strided", packed.nbytes, start)
        return packed

    def reserve(self, on_device: bool = False) -> Buffer:
        return self._own or host_scratch(self.count * self.width, self.dtype.carrier)

    def commit(self, buffer: Buffer) -> None:
        if buffer is not self._own:
            start = perf_counter()
            self.array[...] = self._shaped(buffer)
            if not self._own:
                note_copy("strided", buffer.nbytes, start)

    def new(self, shape: tuple[int, ...]) -> Tensor:
        return new_array(shape, self.dtype)

    def _shaped(self, buffer: Buffer) -> NDArray[Any]:
        return elements_of(buffer, self.dtype).reshape(self.shape)

    def layout(self) -> tuple[int, tuple[int, ...]]:
        return self.array.ctypes.data, self.array.strides

    def _check_memory_writable(self, name: str) -> None:
        if not self._own:
            check_distinct_elements(name, self.shape, self.array.strides, self.dtype.itemsize)
        if not self.array.flags.writeable:
            raise UsageError(f"{name} is read-only. Pass a copy of it")


class SubclassTensor(HostTensor):
    """An instance of a subclass of `ndarray`. Only its numbers travel."""

    __slots__ = ("unit",)

    def __init__(self, x: NDArray[Any]) -> None:
        if hasattr(type(x), "mask") and hasattr(type(x), "filled"):  # NumPy's kind, or astropy's
            raise UsageError("a masked array would lose its mask. Pass x.filled(...), or x.data and x.mask")
        super().__init__(np.asarray(x))
        self.source, self.unit = x, unit_of(x)
