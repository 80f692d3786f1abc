"""The few kernels that packing and casting need, computed by NumPy on the stream's thread."""

import ctypes
import functools
import sys
import types

import numpy as np

from . import build


@functools.cache
def _library():
    return types.SimpleNamespace(
        launch=build.function("standin_launch", ctypes.py_object, ctypes.py_object, ctypes.c_ssize_t),
        bytes_at=build.function("standin_bytes_at", ctypes.c_size_t, ctypes.c_ssize_t),
    )


def launch(kernel, stream):
    """Call `kernel()` when the stream gets to it."""
    _library().launch(kernel, stream.ptr)


def _on_host(array):
    """A NumPy view of a CuPy array. Like a real kernel's argument, it does not keep the array alive."""
    import cupy

    if not isinstance(array, cupy.ndarray):
        raise TypeError(f"Unsupported type {type(array)}")
    if array.dtype.char not in "?bhilqBHILQefdFD" and array.dtype.name != "bfloat16":
        raise TypeError(f"CuPy has no kernels for {array.dtype}")
    if array.device.id != cupy.cuda.runtime.getDevice():
        raise ValueError(f"the array is on device {array.device.id}, which is not the current device")
    if array.size == 0:
        return np.empty(array.shape, array.dtype)
    interface = {
        "version": 3,
        "data": (_library().bytes_at(array.data.ptr), False),
        "typestr": f"|V{array.itemsize}",
        "shape": array.shape,
        "strides": array.strides,
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface)).view(array.dtype)


def _launch_silently(compute, *arguments, **keywords):
    """A GPU does not warn of overflow or of division by zero."""
    import cupy

    launch(lambda: np.errstate(all="ignore")(compute)(*arguments, **keywords), cupy.cuda.get_current_stream())


def _elementwise_copy(source, destination):
    target = _on_host(destination)
    values = np.asarray(source) if np.isscalar(source) else _on_host(source)
    if values.dtype.kind == "c" and target.dtype.kind not in "cb":
        values = values.real
    _launch_silently(np.copyto, target, np.broadcast_to(values, target.shape), casting="unsafe")
    return destination


def _fill(array, value):
    _elementwise_copy(value[()] if isinstance(value, np.ndarray) else value, array)


def _in_place(ufunc):
    def kernel(array, other, out=None):
        if out is not array:
            raise NotImplementedError(f"the GPU stand-in has only cupy.{ufunc.__name__}(a, b, out=a)")
        values, operand = _on_host(array), other if np.isscalar(other) else _on_host(other)
        nothing = np.empty(0, values.dtype)
        # A casting error belongs to the caller, not to the stream.
        ufunc(nothing, operand if np.isscalar(operand) else np.empty(0, operand.dtype), out=nothing)
        _launch_silently(ufunc, values, operand, out=values)
        return out

    return kernel


def install():
    import cupy

    # Replacing the kernel, not its callers, keeps CuPy's own checks and its choice of a plain memcpy.
    original = cupy._core.elementwise_copy
    for name, module in list(sys.modules.items()):
        if name.startswith("cupy.") and vars(module).get("elementwise_copy") is original:
            module.elementwise_copy = _elementwise_copy
    cupy.ndarray.fill = _fill
    for name in ("add", "multiply", "minimum", "maximum", "divide", "true_divide"):
        setattr(cupy, name, _in_place(getattr(np, name)))
