"""A stand-in for NVIDIA GPUs: real CuPy arrays, streams and NCCL binding, on host memory.

    import standin
    standin.install(devices=4)   # in every rank, before anything imports cupy
    import cupy

It replaces what lies under CuPy and pynvml (the CUDA runtime, `libnccl.so.2`, NVML) and nothing of
`collectives`. It needs Linux, a C compiler with `_Float16` (GCC 12), Python's headers and exactly
CuPy 14.2.0, whose internals it patches; `unavailable()` gives a reason to skip. It cannot be undone,
so install it in a child process. The library is built on first use, into `build/` beside this file.

Settings
--------
The first three are the defaults for the arguments of `install`.

STANDIN_DEVICES       How many GPUs the machine has: 0 to 8, by default 8.
STANDIN_LAYOUT        "pcie" (the default), "nvlink-pairs" or "nvswitch"; see `machine.py`.
STANDIN_DELAY_US      How long NCCL work, kernels and asynchronous copies wait before they start; by
                      default 0. Work on a second stream overtakes delayed work on the first. Work
                      that the host blocks on skips its delay; work that it polls does not.
CUDA_VISIBLE_DEVICES  Indices or UUIDs, as for CUDA. NVML ignores it, as the real one does.
CUDA_DEVICE_ORDER     Unless it is PCI_BUS_ID, CUDA counts the GPUs in the reverse of NVML's order.

A running test can call `set_delay`, `hold` (stop a stream, with no reliance on timing) and
`inject_async_error`.

Faults that it exposes
----------------------
- A missing wait gives stale data. Only the default stream and blocking streams take turns unasked.
- Fresh memory is full of `POISON` bytes. A freed device array is poisoned on the stream that allocated
  it, and freed pinned memory at once. Memory that leaves CuPy's pools is unmapped.
- Host code that follows a device pointer crashes.
- Sends are unbuffered. Calls that do not match, and calls whose peer has aborted or died, stall with no
  error until `abort()`, which poisons the outputs of the running call.
- NCCL refuses host pointers (even pinned), another GPU's pointers or streams, overlap that is not in
  place, two ranks on one GPU, and float8 reductions. The reason goes to standard error.
- Reductions do not go in rank order, round at every step, and drop NaN in min and max.

Limits
------
- It says nothing about speed, and its rounding is not NCCL's bit for bit.
- The only kernels are CuPy's element-wise copy (behind `copyto`, `copy`, `astype`, `ascontiguousarray`),
  `fill`, and `add`, `multiply`, `divide`, `minimum` and `maximum` in the form `cupy.add(a, b, out=a)`.
  NumPy computes them, in stream order; not for float8.
  Operators, comparisons, `arange` and `concatenate` fail: use `cupy.asarray` and `.get()` in tests.
- No torch CUDA tensors, graphs, event timing, managed memory or `hostRegister`. What is not replaced
  reaches the real runtime, and fails for want of a driver.
- At most 8 ranks, on one host; no `initAll`; one communicator and one stream in a group. NCCL calls
  never block the host on first use, as real ones can. Nothing works after `fork`.
- Bounds are checked against the pool's block, which may be larger than the array.
- Poisoning a freed array is work on its stream, so that stream can be briefly not `done`.
"""

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import os
import sys
import threading

from . import build, kernels, nvml, pools, runtime
from .machine import Machine
from .pools import POISON

__all__ = ["POISON", "Machine", "hold", "inject_async_error", "install", "set_delay", "unavailable"]

CUPY_VERSION = "14.2.0"
MARKER_VERSION = 29999


def unavailable():
    """Why the stand-in cannot run here, or None if it can. Does not import CuPy."""
    if sys.platform != "linux":
        return "the GPU stand-in needs Linux"
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if importlib.metadata.version("cupy-cuda13x") == CUPY_VERSION:
            return None
    return f"the GPU stand-in needs cupy-cuda13x=={CUPY_VERSION}"


def install(devices=None, *, layout=None, delay_us=None):
    """Put the stand-in under CuPy, and under pynvml if that is installed. Returns the `Machine`."""
    if reason := unavailable():
        raise RuntimeError(reason)
    if "cupy" in sys.modules:
        raise RuntimeError("standin.install() must run once, before anything imports cupy")
    machine = Machine(
        int(os.environ.get("STANDIN_DEVICES", 8)) if devices is None else devices,
        layout or os.environ.get("STANDIN_LAYOUT", "pcie"),
    )
    runtime.install(machine)
    set_delay(int(os.environ.get("STANDIN_DELAY_US", 0)) if delay_us is None else delay_us)

    from cupy.cuda import nccl

    assert nccl.get_version() == MARKER_VERSION, "another libnccl.so.2 was loaded before the stand-in"
    pools.install()
    kernels.install()
    if importlib.util.find_spec("pynvml"):
        nvml.install(machine)
    return machine


def set_delay(microseconds):
    """Change the delay for work enqueued from now on."""
    build.library().stream_set_delay(ctypes.c_int64(microseconds))


def inject_async_error(status):
    """Make `check_async_error()` raise this NCCL status on this process's communicators; 0 ends that."""
    build.library().standin_inject_async_error(status)


@contextlib.contextmanager
def hold(stream):
    """Work that the block puts on this stream, of the current device, starts only when the block ends."""
    released = threading.Event()
    kernels.launch(released.wait, stream)
    try:
        yield
    finally:
        released.set()
