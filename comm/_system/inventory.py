"""Which devices this host has, and which of them is this rank's."""

import importlib
import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from collectives.comm._base.device import CPU, Device
from collectives.comm._base.errors import BackendUnavailableError, UsageError

from . import launchers, nvml

_NO_DEVICE = 100  # the status with which CUDA and HIP count zero GPUs
_REMEDIES = {
    "cuda": "pip install 'tensor-collectives[cuda13]', or [cuda12] for an older driver",
    "hip": "install a build of CuPy for ROCm",
}


class DeviceInfo(NamedTuple):
    """A device as it is now. Memory is in bytes, utilisation in percent; the unknown is None or empty.

    `cpu_affinity` lists the CPUs near a GPU; for the CPU, those that this process may run on.
    """

    device: Device
    name: str
    total_memory: int | None = None
    free_memory: int | None = None
    utilization: float | None = None
    numa_node: int | None = None
    cpu_affinity: tuple[int, ...] = ()
    uuid: str | None = None
    pci_id: str | None = None


def devices() -> list[DeviceInfo]:
    """The CPU, then the GPUs that this process can see, by index. Takes 50 ms, to sample the CPU's load.

    Without CuPy, NVIDIA GPUs are numbered in PCI order, which is CUDA's when they are all of one model.
    """
    return [_describe_cpu(), *gpus()]


def gpus() -> list[DeviceInfo]:
    """The GPUs of `devices()`."""
    try:
        managed = nvml.gpus()
    except BackendUnavailableError:
        managed = []
    runtime = _working_runtime()
    if runtime is None:
        visible = _select(managed, os.environ.get("CUDA_VISIBLE_DEVICES"))
        return [DeviceInfo(Device("cuda", index), **gpu._asdict()) for index, gpu in enumerate(visible)]
    return [_describe_gpu(runtime, index, managed) for index in range(_count(runtime))]


def default_device() -> Device:
    """This local rank's GPU, or the CPU if CuPy can use none. With too few GPUs, ranks share them in turn."""
    runtime = _working_runtime()
    count = 0 if runtime is None else _count(runtime)
    return Device(_kind(runtime), _local_rank() % count) if count else CPU


def require(device: str | Device) -> Device:
    """Check that the device can be used, and return it, with this rank's index if it had none.

    Raises `BackendUnavailableError` if its runtime is missing, `UsageError` if the device is.
    """
    device = Device(device)
    if device == CPU:
        return device
    if device.kind not in _REMEDIES:
        raise BackendUnavailableError(
            f"Cannot use {device}: the {device.kind} runtime is not installed with collectives, which drives "
            "only cuda and hip devices. Use 'cpu', and tensors travel through host memory."
        )
    runtime = _runtime()
    if runtime is None or _kind(runtime) != device.kind:
        raise BackendUnavailableError(
            f"Cannot use {device}: the {device.kind} runtime is not installed. "
            f"To get it, {_REMEDIES[device.kind]}."
        )
    try:
        count = _count(runtime)
    except runtime.CUDARuntimeError as error:
        raise BackendUnavailableError(
            f"Cannot use {device}: CuPy is installed, but the GPU driver is not, or cannot start ({error})."
        ) from error
    if (device.index or 0) >= count:
        setting = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "" if setting is None else f" (CUDA_VISIBLE_DEVICES={setting!r})"
        present = "1 is present" if count == 1 else f"{count} are present"
        raise UsageError(f"Cannot use {device}: no such device; {present}{hint}.")
    return Device(device.kind, _local_rank() % count) if device.index is None else device


def _local_rank() -> int:
    launcher = launchers.detect()
    return 0 if launcher is None else launcher.local_rank or 0


def _runtime() -> Any:
    """The module behind `cupy.cuda.runtime`, or None. It loads in a fraction of the time of all CuPy."""
    try:
        return importlib.import_module("cupy_backends.cuda.api.runtime")
    except ImportError:
        return None


def _working_runtime() -> Any:
    """The same, but None also when it finds no driver."""
    runtime = _runtime()
    if runtime is not None:
        with suppress(runtime.CUDARuntimeError):
            _count(runtime)
            return runtime
    return None


def _kind(runtime: Any) -> str:
    return "hip" if runtime.is_hip else "cuda"


def _count(runtime: Any) -> int:
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        if error.status == _NO_DEVICE:
            return 0
        raise


def _describe_gpu(runtime: Any, index: int, managed: list[nvml.Gpu]) -> DeviceInfo:
    device = Device(_kind(runtime), index)
    pci_id = nvml.normal_pci_id(runtime.deviceGetPCIBusId(index))
    for gpu in managed:
        if gpu.pci_id == pci_id:
            return DeviceInfo(device, **gpu._asdict())
    properties = runtime.getDeviceProperties(index)
    return DeviceInfo(device, properties["name"].decode(), properties["totalGlobalMem"], pci_id=pci_id)


def _select(managed: list[nvml.Gpu], setting: str | None) -> list[nvml.Gpu]:
    """Apply CUDA_VISIBLE_DEVICES as CUDA does: indices or starts of UUIDs, up to the first bad entry."""
    if setting is None:
        return managed
    selected: list[nvml.Gpu] = []
    for entry in map(str.strip, setting.split(",")):
        if entry.isdecimal():
            named = managed[int(entry) : int(entry) + 1]
        else:
            named = [gpu for gpu in managed if entry.startswith("GPU-") and gpu.uuid.startswith(entry)]
        if len(named) != 1:
            break
        if named[0] in selected:
            return []
        selected += named
    return selected


def _describe_cpu() -> DeviceInfo:
    import psutil

    memory = psutil.virtual_memory()
    process = psutil.Process()
    cpus = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(psutil.cpu_count() or 1)
    nodes = {node.name for cpu in cpus for node in Path(f"/sys/devices/system/cpu/cpu{cpu}").glob("node*")}
    return DeviceInfo(
        CPU,
        name=_cpu_name(),
        total_memory=memory.total,
        free_memory=memory.available,
        utilization=psutil.cpu_percent(interval=0.05),
        numa_node=int(nodes.pop().removeprefix("node")) if len(nodes) == 1 else None,
        cpu_affinity=tuple(cpus),
    )


def _cpu_name() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
