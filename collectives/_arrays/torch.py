"""torch tensors. Imported when the first one turns up."""

from collections.abc import Hashable
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch._C._functorch import is_functorch_wrapped_tensor, is_legacy_batchedtensor
from torch.autograd import forward_ad

from collectives.comm._api.base import HAVE_CORE, Buffer, DType, UsageError, core, tensor_has_moved

from . import torch_device
from .host import HostTensor
from .tensor import TORCH, USE_DIFFERENTIABLE, Tensor
from .torch_common import dtype_of_torch, empty, has_tangent


class _Memory:
    """A storage's bytes, as NumPy takes them. `Tensor.numpy` would forbid resizing the storage for ever."""

    __slots__ = ("__array_interface__", "_address", "_storage")

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage, self._address = storage, storage.data_ptr()
        data, shape = (self._address, False), (storage.nbytes(),)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "data": data, "shape": shape}

    def view(self, x: torch.Tensor, dtype: DType) -> NDArray[Any]:
        """The elements of `x`, with its strides."""
        if not x.numel():
            return np.empty(x.shape, dtype.numpy)
        size = dtype.itemsize
        strides = None if x.is_contiguous() else [stride * size for stride in x.stride()]
        try:
            return np.ndarray(x.shape, dtype.numpy, np.asarray(self), x.storage_offset() * size, strides)
        except (TypeError, ValueError):
            raise UsageError("the tensor's storage has been freed or shrunk, so it has no data") from None

    def check_unmoved(self) -> None:
        if self._storage.data_ptr() != self._address:
            raise tensor_has_moved()


def as_array(x: torch.Tensor, dtype: DType) -> NDArray[Any]:
    """The memory of a host tensor. It is valid until the tensor is resized."""
    return _Memory(x.untyped_storage()).view(x, dtype)


class TorchHostTensor(HostTensor):
    __slots__ = ("_memory", "has_tangent", "needs_gradients")
    library = TORCH

    def __init__(self, x: torch.Tensor) -> None:
        self.needs_gradients = x.requires_grad and torch.is_grad_enabled()
        self.has_tangent = has_tangent(x)
        self._memory = _Memory(x.untyped_storage())
        super().__init__(self._memory.view(x, dtype_of_torch(x.dtype)))
        self.source = x

    def read(self, on_device: bool = False) -> Buffer:
        self._memory.check_unmoved()
        return super().read()

    def reserve(self, on_device: bool = False) -> Buffer:
        self._memory.check_unmoved()
        return super().reserve()

    def commit(self, buffer: Buffer) -> None:
        self._memory.check_unmoved()
        super().commit(buffer)
        self.mark_written()

    def mark_written(self) -> None:
        torch.autograd.graph.increment_version(self.source)

    def new(self, shape: tuple[int, ...]) -> Tensor:
        return allocate(shape, self.dtype, "cpu")


class LazyHostTensor(TorchHostTensor):
    """A conjugate or negative view. `array` is its memory, whose signs differ from those of its values."""

    __slots__ = ()

    def __init__(self, x: torch.Tensor) -> None:
        super().__init__(x)
        self._own = None

    def _flip(self, array: NDArray[Any]) -> None:
        if self.source.is_conj():
            np.conjugate(array, out=array)
        if self.source.is_neg():
            np.negative(array, out=array)

    def read(self, on_device: bool = False) -> Buffer:
        packed = super().read()
        self._flip(packed.owner)
        return packed

    def commit(self, buffer: Buffer) -> None:
        super().commit(buffer)
        self._flip(self.array)

    def identity(self) -> Hashable:
        return super().identity(), self.source.is_conj(), self.source.is_neg()


def is_transformed(x: torch.Tensor) -> bool:
    """Whether it is the stand-in for a tensor that `vmap`, `grad` and their kind hand to a function."""
    return is_functorch_wrapped_tensor(x) or is_legacy_batchedtensor(x)


def wrap(x: torch.Tensor) -> Tensor:
    if x.layout is not torch.strided or x.is_nested or x.is_quantized:
        kind = (
            "nested"
            if x.is_nested
            else "quantized"
            if x.is_quantized
            else str(x.layout).removeprefix("torch.")
        )
        raise UsageError(f"{kind} tensors are not supported. Pass a dense one, for example from to_dense()")
    if x.is_meta:
        raise UsageError("a tensor on the meta device has no data")
    if type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise UsageError(f"a {type(x).__name__} does not hold its own data. Pass the plain tensor inside it")
    if is_transformed(x):
        raise UsageError(
            "a tensor inside vmap, grad, jvp or their kind has no data of its own. Make the call outside the "
            f"transform, or, under torch.func, {USE_DIFFERENTIABLE}"
        )
    if x.is_cpu:
        return LazyHostTensor(x) if x.is_neg() or x.is_conj() else TorchHostTensor(x)
    return torch_device.TorchDeviceTensor(x)


def current_stream(device: str) -> Any:
    return torch_device.current_stream(device)


def allocate(shape: tuple[int, ...], dtype: DType, device: str, stream: Any = None) -> Tensor:
    if device == "cpu":
        return TorchHostTensor(empty(shape, dtype, "cpu"))
    return torch_device.allocate(shape, dtype, device, stream)


if HAVE_CORE and hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    core.register_tensor_types(
        torch.Tensor.__dlpack_c_exchange_api__,
        torch.Tensor,
        torch.nn.Parameter,
        torch.Tensor.is_neg,
        torch.Tensor.is_conj,
        attrgetter("requires_grad"),
        torch._C._increment_version,
        torch.Tensor.new_empty,
        lambda like, shape: empty(shape, dtype_of_torch(like.dtype), "cpu"),
        vars(forward_ad),
        "_current_level",
    )
