"""Which devices this host has, and which of them is this rank's.

A GPU is usable through CuPy, or through a CUDA build of torch that the program has imported.
"""

import importlib
import os
import platform
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from collectives.comm._base import threads
from collectives.comm._base.device import CPU, Device
from collectives.comm._base.errors import BackendUnavailableError, UsageError
from collectives.comm._base.gather import AllGather, all_gather_values

from . import launchers, nvml
from .rank_info import RankTable

_NO_DEVICE = 100  # the status with which CUDA and HIP count zero GPUs

_counted_local_rank: int | None = None  # set once a communicator has found the launcher's of no use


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

    NVIDIA GPUs that are not usable are numbered in PCI order, which is CUDA's when they are of one model.
    """
    return [_describe_cpu(), *gpus()]


def gpus() -> list[DeviceInfo]:
    """The GPUs of `devices()`."""
    try:
        managed = nvml.gpus()
    except BackendUnavailableError:
        managed = []
    if torch := cuda_torch():
        counted = [_ask_torch(torch, index) for index in range(torch.cuda.device_count())]
    elif runtime := _working_runtime():
        counted = [_ask_cupy(runtime, index) for index in range(_count(runtime))]
    else:
        visible = _select(managed, os.environ.get("CUDA_VISIBLE_DEVICES"))
        return [DeviceInfo(Device("cuda", index), **gpu._asdict()) for index, gpu in enumerate(visible)]
    details = {gpu.pci_id: gpu._asdict() for gpu in managed}
    return [info._replace(**details.get(info.pci_id or "", {})) for info in counted]


def default_device() -> Device:
    """This local rank's GPU, or the CPU if neither CuPy nor an imported torch can use one.

    With too few GPUs, ranks share them in turn. Where the launcher gives no local rank, `init` finds it.
    """
    if torch := cuda_torch():
        return Device("cuda", _local_rank() % torch.cuda.device_count())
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
    count = _count_like(device)
    if (device.index or 0) >= count:
        setting = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "" if setting is None else f" (CUDA_VISIBLE_DEVICES={setting!r})"
        present = "1 is present" if count == 1 else f"{count} are present"
        raise UsageError(f"Cannot use {device}: no such device; {present}{hint}.")
    return Device(device.kind, _local_rank() % count) if device.index is None else device


def make_current(device: Device) -> None:
    """Make a device that `require` has passed the calling thread's current one, in CuPy and in torch."""
    if device == CPU:
        return
    if runtime := _working_runtime():
        runtime.setDevice(device.index)
        # The garbage collector may destroy CuPy's events on any thread, which opens a context on its GPU.
        threads.at_start["GPU"] = partial(runtime.setDevice, device.index)
    if torch := cuda_torch():
        torch.cuda.set_device(device.index)


def synchronize(device: Device) -> None:
    """Wait for all that has been enqueued on a device that `require` has passed."""
    if device == CPU:
        return
    if torch := cuda_torch():
        torch.cuda.synchronize(device.index)
    else:
        importlib.import_module("cupy").cuda.Device(device.index).synchronize()


def settle_local_rank(all_gather: AllGather, ranks: RankTable) -> None:
    """Collective. If ranks of this host have one local rank, as they do where the launcher gives none, they
    take the communicator's from here on."""
    global _counted_local_rank
    told = all_gather_values(all_gather, _local_rank())
    if len({told[rank] for rank in ranks.neighbours}) < len(ranks.neighbours):
        _counted_local_rank = ranks.neighbours.index(ranks.rank)


def cuda_torch() -> Any:
    """torch, if the program has imported it and it can use an NVIDIA GPU, or else None."""
    torch = sys.modules.get("torch")
    return torch if torch and not torch.version.hip and torch.cuda.is_available() else None


def install_command() -> str:
    """How to get CuPy and NCCL. They must be for torch's major version of CUDA."""
    torch = cuda_torch()
    major = str(torch.version.cuda).partition(".")[0] if torch else None
    if major in ("12", "13"):
        return f"pip install 'tensor-collectives[cuda{major}]'"
    return "pip install 'tensor-collectives[cuda13]', or [cuda12] for an older driver"


def _local_rank() -> int:
    if _counted_local_rank is not None:
        return _counted_local_rank
    launcher = launchers.detect()
    return 0 if launcher is None else launcher.local_rank


def _count_like(device: Device) -> int:
    """The number of GPUs of its kind, or `BackendUnavailableError` if nothing here can drive them."""
    if device.kind not in ("cuda", "hip"):
        raise BackendUnavailableError(
            f"Cannot use {device}: the {device.kind} runtime is not installed with collectives, which drives "
            "only cuda and hip devices. Use 'cpu', and tensors travel through host memory."
        )
    remedy = "install a build of CuPy for ROCm"
    if device.kind == "cuda":
        if torch := cuda_torch():
            return int(torch.cuda.device_count())
        remedy = f"first import a build of torch that can use the GPU, or {install_command()}"
    runtime = _runtime()
    if runtime is None or _kind(runtime) != device.kind:
        raise BackendUnavailableError(
            f"Cannot use {device}: the {device.kind} runtime is not installed. To get it, {remedy}."
        )
    try:
        return _count(runtime)
    except runtime.CUDARuntimeError as error:
        raise BackendUnavailableError(
            f"Cannot use {device}: CuPy is installed, but the GPU driver is not, or cannot start ({error}). "
            f"If the driver works, {remedy}."
        ) from error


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


def _ask_cupy(runtime: Any, index: int) -> DeviceInfo:
    device, properties = Device(_kind(runtime), index), runtime.getDeviceProperties(index)
    pci_id = nvml.normal_pci_id(runtime.deviceGetPCIBusId(index))
    return DeviceInfo(device, properties["name"].decode(), properties["totalGlobalMem"], pci_id=pci_id)


def _ask_torch(torch: Any, index: int) -> DeviceInfo:
    card = torch.cuda.get_device_properties(index)
    pci_id = f"{card.pci_domain_id:04X}:{card.pci_bus_id:02X}:{card.pci_device_id:02X}.0"
    return DeviceInfo(Device("cuda", index), card.name, card.total_memory, pci_id=pci_id)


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
