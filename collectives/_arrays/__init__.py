"""Adapters that give NumPy arrays, torch tensors and CuPy arrays one face."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from collectives.comm._api.base import DType, UsageError

from .host import HostTensor, SubclassTensor, new_array
from .tensor import CUPY, NUMPY, TORCH, USE_OBJECTS, Tensor

_Wrap = Callable[[Any], Tensor]
_LIBRARIES = {TORCH: ("torch", "Tensor"), CUPY: ("cupy", "ndarray")}
_wrappers: dict[type, _Wrap | None] = {np.ndarray: HostTensor}


def _adapter(library: int) -> Any:
    return import_module(".host" if library == NUMPY else f".{_LIBRARIES[library][0]}", __name__)


def _find_wrapper(kind: type) -> _Wrap | None:
    """A library that has not been imported cannot have made the object."""
    if issubclass(kind, np.ndarray):
        return SubclassTensor
    for library, (module, name) in _LIBRARIES.items():
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            wrapper: _Wrap = _adapter(library).wrap
            return wrapper
    return None


def is_torch(x: object) -> bool:
    """Also true of the tensors that `wrap` refuses."""
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_tensor(x: object) -> bool:
    """Of any library, and also if `wrap` would refuse it."""
    return wrapper_for(type(x)) is not None


def wrapper_for(kind: type) -> _Wrap | None:
    if kind not in _wrappers:
        _wrappers[kind] = _find_wrapper(kind)
    return _wrappers[kind]


def try_wrap(x: object) -> Tensor | None:
    wrapper = _wrappers.get(type(x)) or wrapper_for(type(x))
    return wrapper(x) if wrapper else None


def wrap(x: object, name: str = "x") -> Tensor:
    tensor = try_wrap(x)
    if tensor is None:
        raise UsageError(
            f"{name} must be a NumPy array, a torch tensor or a CuPy array, not {type(x).__name__}. "
            + USE_OBJECTS
        )
    return tensor


def current_streams(device: str) -> dict[int, Any]:
    """Where each library would now put work for `device`, for a tensor that another thread allocates."""
    loaded = [library for library, (module, _) in _LIBRARIES.items() if sys.modules.get(module)]
    return {
        library: _adapter(library).current_stream(device)
        for library in loaded
        if device != "cpu" or library == CUPY
    }


def allocate(library: int, shape: tuple[int, ...], dtype: DType, device: str, stream: Any = None) -> Tensor:
    """An uninitialised tensor of that library, by default on its current stream."""
    if library == NUMPY:
        return new_array(shape, dtype)
    try:
        adapter = _adapter(library)
    except ImportError as error:
        name = _LIBRARIES[library][0]
        raise UsageError(
            f"the data is a {name} tensor, and {name} cannot be imported here; pass out="
        ) from error
    tensor: Tensor = adapter.allocate(shape, dtype, device, stream)
    return tensor
