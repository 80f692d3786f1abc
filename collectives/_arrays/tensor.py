"""What the operations need from a user's tensor, whatever its library, device and layout."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any

from collectives.comm._api.base import Buffer, DType, ReduceOp, UsageError, checked_op
from collectives.comm._api.group import DTYPE, SHAPE, Signature, format_tensor

from .units import Unit

NUMPY, TORCH, CUPY = range(3)  # as in the message header

USE_DIFFERENTIABLE = "use differentiable=True (all_reduce, all_gather, reduce_scatter and all_to_all)"
USE_OBJECTS = "For other values, use the calls for objects, such as broadcast_object or all_gather_object"


class Tensor(ABC):
    """`source` is the user's object. Wrapping it reads none of its data.

    Data goes out through `read`, and comes in through `reserve` and then `commit`. Their buffers are in C
    order and native byte order: the tensor's own memory where that will do, and otherwise a copy. They
    are in host memory unless `on_device` is set.
    """

    __slots__ = ("dtype", "shape", "source")
    source: Any
    dtype: DType
    shape: tuple[int, ...]
    library: int
    device = "cpu"
    needs_gradients = False
    has_tangent = False
    unit: Unit | None = None

    @property
    def count(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def width(self) -> int:
        """How many of a buffer's elements hold one of its own. That is 1, unless the dtype is opaque."""
        return self.dtype.itemsize // self.dtype.carrier.itemsize

    @abstractmethod
    def read(self, on_device: bool = False) -> Buffer: ...

    @abstractmethod
    def reserve(self, on_device: bool = False) -> Buffer: ...

    @abstractmethod
    def commit(self, buffer: Buffer) -> None:
        """Give the tensor the contents of `buffer`, which may be any buffer of its size and dtype."""

    @abstractmethod
    def new(self, shape: tuple[int, ...]) -> "Tensor":
        """An uninitialised tensor of the same library, dtype and device."""

    @abstractmethod
    def layout(self) -> tuple[int, tuple[int, ...]]:
        """The address of the first element, and the strides in bytes."""

    @abstractmethod
    def _check_memory_writable(self, name: str) -> None: ...

    def on_its_stream(self) -> AbstractContextManager[Any]:
        """Within it, any thread's work with the tensor's library is in order with the tensor's own."""
        return nullcontext()

    def check_writable(self, name: str) -> None:
        self._check_memory_writable(name)
        if self.has_tangent:
            raise _tangent_error(name)

    def mark_written(self) -> None:  # noqa: B027 (only torch keeps count)
        """Part of `commit`. A broadcast's root calls it too, so that autograd sees all ranks alike."""

    def identity(self) -> Hashable:
        """Equal for tensors that are the very same elements."""
        return self.device, self.layout(), self.shape, self.dtype

    def extent(self) -> tuple[int, int]:
        """The first address that it covers, and the one after the last."""
        address, strides = self.layout()
        reaches = [stride * (length - 1) for stride, length in zip(strides, self.shape, strict=True)]
        low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return address + low, address + high + self.dtype.itemsize

    def may_overlap(self, other: "Tensor") -> bool:
        (start, stop), (other_start, other_stop) = self.extent(), other.extent()
        return self.device == other.device and start < other_stop and other_start < stop

    def check_detached(self, name: str = "x") -> None:
        if self.needs_gradients:
            raise UsageError(
                f"{name} needs gradients, and the result would have none. Pass {name}.detach() to send it as "
                f"data, or {USE_DIFFERENTIABLE}"
            )
        if self.has_tangent:
            raise _tangent_error(name)

    def checked_op(self, op: object) -> ReduceOp:
        known = checked_op(op, self.dtype)
        if self.unit and known is ReduceOp.PROD:
            raise UsageError(f'op "prod" would change the unit, {self.unit}. Pass the plain numbers')
        return known

    def signature(self, shape: tuple[object, ...] | None = None) -> Signature:
        """What ranks must agree on about it. `shape` stands in for its own, where lengths may differ."""
        signature = {DTYPE: self.dtype.name, SHAPE: shape or self.shape}
        return signature | {"the unit": self.unit} if self.unit else signature

    def __str__(self) -> str:
        return format_tensor(self.dtype, self.shape)


def _tangent_error(name: str) -> UsageError:
    return UsageError(
        f"{name} is a dual tensor, and its tangent would be left behind. Pass {name}.detach() to use it as "
        f"data, or {USE_DIFFERENTIABLE}"
    )


def check_distinct_elements(name: str, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> None:
    """Refuse a target in which two positions may be one element, as after `expand` or `broadcast_to`."""
    extent = itemsize
    for stride, length in sorted((abs(s), n) for s, n in zip(strides, shape, strict=True) if n > 1):
        if stride < extent and 0 not in shape:
            raise UsageError(
                f"{name} cannot be written, because its elements overlap (shape {tuple(shape)}, strides "
                f"{tuple(strides)} bytes). Pass a copy of it"
            )
        extent += stride * (length - 1)
