"""What the adapters for torch's host and GPU tensors both need."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd import forward_ad

from collectives.comm._api.base import DType, dtype_named, dtype_of


@cache
def dtype_of_torch(dtype: torch.dtype) -> DType:
    return dtype_named(str(dtype).removeprefix("torch."))


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def from_array(array: NDArray[Any]) -> torch.Tensor:
    dtype = dtype_of(array.dtype)
    if dtype.narrow and dtype.name != "float16":  # NumPy and torch have no common name for these floats
        bits = array.view(np.uint8 if dtype.itemsize == 1 else np.int16)
        return torch.from_numpy(bits).view(torch_dtype(dtype))
    return torch.from_numpy(array)


def empty(shape: tuple[int, ...], dtype: DType, device: str | torch.device) -> torch.Tensor:
    """A tensor with memory of its own, even inside a `torch.func` transform."""
    with torch._C._DisableFuncTorch():
        return torch.empty(shape, dtype=torch_dtype(dtype), device=device)


def has_tangent(x: torch.Tensor) -> bool:
    """Whether it is a dual tensor of forward-mode differentiation."""
    if forward_ad._current_level < 0:
        return False
    return forward_ad.unpack_dual(x).tangent is not None  # type: ignore[no-untyped-call]
