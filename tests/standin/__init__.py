"""A stand-in for NVIDIA GPUs: real CuPy arrays, streams and NCCL binding, on host memory.

    import standin
    standin.install(devices=4)   # in every rank, before anything imports cupy
    import cupy

It replaces what lies under CuPy and pynvml (the CUDA runtime, `libcuda.so.1`, `libnccl.so.2`, NVML) and
nothing of `collectives`. It needs Linux, a C compiler with `_Float16` (GCC 12), Python's headers and exactly
CuPy 14.2.0, whose internals it patches; `unavailable()` gives a reason to skip. It cannot be undone,
so install it in a child process. The libraries are built on first use, into `build/` beside this file.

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

A running test can call `set_delay` and `hold` (stop a stream, with no reliance on timing). It can cause
faults with `inject_async_error`, `device_side_assert`, `fail_next_nccl_start` and `stall_next_nccl_start`,
and observe with `contexts` and `last_nccl_stream`.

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
- Every thread starts on GPU 0. `setDevice` opens a context, as in CUDA 12. So does any call about streams,
  events or memory, on the thread's current GPU, even one that only queries or destroys another GPU's event.
- After a device-side assert, that GPU starts no more work. `eventQuery` and `streamQuery` return 710, so
  `done` stays false. Other calls that need the context raise, destructors too, and NCCL gives status 1.
- A capture is invalidated by a query of, or a host's wait for, its streams, its events or its GPU, by a wait
  for an event from outside it, and, if it has a blocking stream, by any use of the default stream.
  Any other query or host's wait, `malloc`, `hostAlloc` and their frees are unsafe calls. One invalidates its
  own thread's capture unless either is relaxed, and another thread's if both are in global mode. Threads
  start in global mode, which is also torch's default for a capture; CuPy's is relaxed.
- When NCCL's constructor fails on one rank, the others stay in theirs for ever.

Limits
------
- It says nothing about speed, and its rounding is not NCCL's bit for bit.
- The only kernels are CuPy's element-wise copy (behind `copyto`, `copy`, `astype`, `ascontiguousarray`),
  `fill`, and `add`, `multiply`, `divide`, `minimum` and `maximum` in the form `cupy.add(a, b, out=a)`.
  NumPy computes them, in stream order; not for float8.
  Operators, comparisons, `arange` and `concatenate` fail: use `cupy.asarray` and `.get()` in tests.
- No torch CUDA tensors, event timing, managed memory or `hostRegister`. What is not replaced reaches the
  real runtime, and fails for want of a driver. `libcuda.so.1` has only `cuInit` and
  `cuThreadExchangeStreamCaptureMode`.
- Captured work is dropped, and graphs cannot be launched. Stream priorities (-5 to 0) change no order.
- A device-side assert does not stop work that has already started on another stream.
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
from typing import NamedTuple

from . import build, kernels, nvml, pools, runtime
from .machine import Machine
from .pools import POISON

__all__ = [
    "POISON",
    "Machine",
    "contexts",
    "device_side_assert",
    "fail_next_nccl_start",
    "hold",
    "inject_async_error",
    "install",
    "last_nccl_stream",
    "set_delay",
    "stall_next_nccl_start",
    "unavailable",
]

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
    """Change the delay for work enqueued from now on. Returns what it was."""
    return build.function("stream_set_delay", ctypes.c_int64, ctypes.c_int64)(microseconds)


def inject_async_error(status):
    """Make `check_async_error()` raise this NCCL status on this process's communicators; 0 ends that."""
    build.library().standin_inject_async_error(status)


def device_side_assert(stream):
    """Launch a kernel that fails an assertion on this stream, of the current device. It cannot be undone."""
    build.function("standin_launch_assert", ctypes.py_object, ctypes.c_ssize_t)(stream.ptr)


def fail_next_nccl_start(status):
    """This process's next NCCL constructor fails with this status. The other ranks' never return."""
    build.library().standin_fail_next_start(status)


def stall_next_nccl_start():
    """This process's next NCCL constructor never returns. The other ranks' do."""
    build.library().standin_stall_next_start()


def contexts():
    """The set of CUDA indices on which this process has opened a context."""
    bits = build.library().standin_contexts()
    return {index for index in range(bits.bit_length()) if bits >> index & 1}


class NcclStream(NamedTuple):
    handle: int
    priority: int
    non_blocking: bool


def last_nccl_stream():
    """The stream on which this process last enqueued NCCL work, or None."""
    priority, blocking, pointer = ctypes.c_int(), ctypes.c_int(), ctypes.POINTER(ctypes.c_int)
    handle = build.function("standin_last_nccl_stream", ctypes.c_ssize_t, pointer, pointer)(
        priority, blocking
    )
    return None if handle == -1 else NcclStream(handle, priority.value, not blocking.value)


@contextlib.contextmanager
def hold(stream, timeout=None):
    """Work that the block puts on this stream, of the current device, starts only when the block ends.

    With a `timeout` in seconds, a block that waits for the stream by mistake fails instead of hanging.
    """
    released, expired = threading.Event(), threading.Event()
    kernels.launch(lambda: released.wait(timeout) or expired.set(), stream)
    try:
        yield
    finally:
        released.set()
    assert not expired.is_set(), f"the block still ran after its stream had been held for {timeout} s"
