"""Whether NCCL can serve a job. Each rank reports on itself, and all judge the same reports."""

import ctypes
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import NamedTuple

from collectives.comm._base.device import Device
from collectives.comm._base.errors import BackendUnavailableError, UsageError, name_ranks
from collectives.comm._base.gather import AllGather, all_gather_values
from collectives.comm._system import inventory, launchers, nvml
from collectives.comm._system.rank_info import RankInfo, RankTable

#: The label of the link between two GPUs of a host, by their ranks' ids.
Links = dict[tuple[int, int], str]


class Report(NamedTuple):
    has_gpu: bool
    reason: str = ""  # why this rank cannot run NCCL
    device: str = "cpu"  # the one that it can use, with NCCL or without
    pci_id: str = ""
    uuid: bytes = b""


def has_gpu() -> bool:
    """Whether this process can see an NVIDIA GPU. It asks the driver, since importing CuPy is slow."""
    if (sys.modules.get("cupy") or inventory.cuda_torch()) and inventory.default_device().kind == "cuda":
        return True
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False


def examine(device: Device | None) -> Report:
    """This rank's report, for a device that `require` has passed, or else for its local rank's GPU."""
    if device is not None and device.kind != "cuda":
        return Report(False, f"the device is {device}, and NCCL needs an NVIDIA GPU", str(device))
    if not has_gpu():
        return Report(False, "no NVIDIA GPU is visible")
    try:
        device = device or inventory.require("cuda")
    except (BackendUnavailableError, UsageError) as error:
        return Report(True, str(error).rstrip("."))
    if obstacle := _obstacle():
        return Report(True, obstacle, str(device))
    runtime = import_module("cupy.cuda.runtime")
    uuid = runtime.getDeviceProperties(device.index)["uuid"]
    return Report(True, "", str(device), runtime.deviceGetPCIBusId(device.index), uuid)


def _obstacle() -> str:
    """What keeps CuPy from driving NCCL in a process that has a usable GPU, or ""."""
    if os.environ.get("NCCL_COMM_BLOCKING", "1").strip() == "0":
        return "NCCL_COMM_BLOCKING=0 is set, and CuPy cannot drive NCCL in that mode; unset it"
    try:
        import_module("cupy").cuda.runtime.getDeviceCount()
        if import_module("cupy.cuda.nccl").available:
            return ""
        problem = "finds no NCCL library"
    except (ImportError, RuntimeError) as error:  # the second is CUDA's, as for a driver that is too old
        cause = str(error).strip().partition("\n")[0]
        problem = "is not installed" if getattr(error, "name", "") == "cupy" else f"cannot start ({cause})"
    return f"CuPy {problem}; to get NCCL, {inventory.install_command()}"


def judge(reports: Sequence[Report], rank_infos: Sequence[RankInfo]) -> str:
    """Why NCCL cannot start, or "" if it can."""
    objections: dict[str, list[int]] = {}
    seats: dict[tuple[str, str, bytes], list[int]] = {}
    for rank, (report, info) in enumerate(zip(reports, rank_infos, strict=True)):
        objections.setdefault(report.reason, []).append(rank)
        seats.setdefault((info.host, report.pci_id, report.uuid), []).append(rank)
    if reasons := [f"on {name_ranks(ranks)}, {text}" for text, ranks in objections.items() if text]:
        return "; ".join(reasons)
    for (host, pci_id, _), ranks in seats.items():
        if len(ranks) > 1:
            return (
                f"{name_ranks(ranks)} share one GPU ({pci_id} on {host}), and NCCL needs one for each. "
                "Start as many ranks on a host as it has GPUs, and check CUDA_VISIBLE_DEVICES and `device`"
            )
    return ""


def survey(all_gather: AllGather, ranks: RankTable, report: Report) -> Links:
    """Collective: check every rank's GPU, and learn the links between them."""
    reports = [Report(*fields) for fields in all_gather_values(all_gather, tuple(report))]
    if reason := judge(reports, ranks.infos):
        raise BackendUnavailableError(reason)
    links = {}
    if ranks.rank == ranks.neighbours[0]:
        ids = [ranks.infos[rank].id for rank in ranks.neighbours]
        with suppress(BackendUnavailableError, UsageError):  # without NVML, links count as PCIe
            rows = nvml.links([reports[rank].pci_id for rank in ranks.neighbours])
            links = {(a, b): rows[i][j].label for i, a in enumerate(ids) for j, b in enumerate(ids)}
    return {pair: label for found in all_gather_values(all_gather, links) for pair, label in found.items()}


def slurm_hint() -> str:
    """A sentence with the remedy if Slurm has bound GPUs to this job's tasks, or else ""."""

    def option(name: str) -> str:
        return os.environ.get(f"SLURM_{name}", "")

    launcher = launchers.detect()
    if not launcher or launcher.name != launchers.SRUN or not launcher.started_several:
        return ""
    binding = option("GPU_BIND") or "".join(re.findall(r"gpu:([^+]*)", option("TRES_BIND")))
    is_implied = option("GPUS_PER_TASK") or option("NTASKS_PER_GPU") or "gpu" in option("TRES_PER_TASK")
    if not (binding or is_implied) or "none" in binding or "allow-task-sharing" in option("GRES_FLAGS"):
        return ""
    return (
        "Slurm has bound GPUs to tasks, which can hide a rank's GPU from its neighbours and make NCCL fail "
        'with "invalid device ordinal": give srun --gpu-bind=none, or --gres-flags=allow-task-sharing.'
    )
