"""torch tensors. Imported when the first one turns up."""

from collections.abc import Hashable
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from collectives.comm._buffer import Buffer
from collectives.comm._dtypes import DType, dtype_named, dtype_of
from collectives.comm._errors import UsageError
from collectives.comm._extension import HAVE_CORE, core

from .host import HostTensor
from .tensor import TORCH, Tensor

_BITS = {1: torch.uint8, 2: torch.int16}  # NumPy and torch have no common name for these floats


@cache
def dtype_of_torch(dtype: torch.dtype) -> DType:
    return dtype_named(str(dtype).removeprefix("torch."))


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def _needs_detour(dtype: DType) -> bool:
    return dtype.narrow and dtype.name != "float16"


def as_array(x: torch.Tensor, dtype: DType) -> NDArray[Any]:
    """The memory of a detached host tensor, with its strides."""
    return x.view(_BITS[dtype.itemsize]).numpy().view(dtype.numpy) if _needs_detour(dtype) else x.numpy()


def from_array(array: NDArray[Any]) -> torch.Tensor:
    dtype = dtype_of(array.dtype)
    if _needs_detour(dtype):
        return torch.from_numpy(array.view(np.uint8 if dtype.itemsize == 1 else np.int16)).view(
            torch_dtype(dtype)
        )
    return torch.from_numpy(array)


class TorchHostTensor(HostTensor):
    __slots__ = ("needs_gradients",)
    library = TORCH

    def __init__(self, x: torch.Tensor) -> None:
        tracked = x.requires_grad
        self.needs_gradients = tracked and torch.is_grad_enabled()
        super().__init__(as_array(x.detach() if tracked else x, dtype_of_torch(x.dtype)))
        self.source = x

    def commit(self, buffer: Buffer) -> None:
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
        memory = x.conj() if x.is_conj() else x
        super().__init__(torch._neg_view(memory) if x.is_neg() else memory)
        self.source, self._own = x, None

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


class Linear(torch.autograd.Function):
    """A linear map, given as a function and its transpose."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, function: Any, transpose: Any) -> Any:
        ctx.transpose = transpose
        return function(x.detach())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return ctx.transpose(gradient), None, None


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
    if x.is_cpu:
        return LazyHostTensor(x) if x.is_neg() or x.is_conj() else TorchHostTensor(x)
    tensor: Tensor = _devices().TorchDeviceTensor(x)
    return tensor


@cache
def _devices() -> Any:
    from . import torch_device

    return torch_device


def current_stream(device: str) -> Any:
    return _devices().current_stream(device)


def allocate(shape: tuple[int, ...], dtype: DType, device: str, stream: Any = None) -> Tensor:
    if device == "cpu":
        return TorchHostTensor(torch.empty(shape, dtype=torch_dtype(dtype), device="cpu"))
    tensor: Tensor = _devices().allocate(shape, dtype, device, stream)
    return tensor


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
    )
