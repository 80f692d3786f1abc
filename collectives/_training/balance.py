"""balance: shares of the work that fit each rank's speed or free memory."""

import math
import socket
from collections import Counter
from collections.abc import Callable
from time import perf_counter
from typing import Any, Literal

import numpy as np

from collectives._operations.copies import barrier
from collectives._operations.objects import all_gather_object
from collectives._operations.runner import collective
from collectives.comm._api.base import Communicator, Device, UsageError
from collectives.comm._api.group import Backend, WorkItem, WorkQueue, group_of
from collectives.comm._api.system import inventory

_SECONDS = 0.25
_CPU_SIDE, _GPU_SIDE = 256, 2048  # of the square matrices in the default work


def balance(
    comm: Communicator, by: Literal["speed", "memory"] = "speed", *, work: Callable[[], object] | None = None
) -> list[float]:
    """Collective: `shares` for `batches` and `shard`, which add up to 1 and are the same on every rank.

    "speed" has all ranks repeat `work` at once for a quarter of a second. It must be the same amount on
    every rank, and call no collective; the default multiplies matrices on `comm.device`. "memory" reads
    the free memory of that device, and divides it among the ranks that use it.
    """
    device = getattr(comm, "device", "cpu")
    collective("balance", False, _agree, comm, by, work)
    if by == "memory":
        places, free = zip(*all_gather_object(comm, _free_memory(comm, device)), strict=True)
        users = Counter(places)
        capacities = [nbytes / users[place] for place, nbytes in zip(places, free, strict=True)]
    else:
        work, size = (work, 1) if work else _multiplication(device)
        work()  # the first call may load or compile something
        inventory.synchronize(Device(device))
        barrier(comm)
        capacities = all_gather_object(comm, size * _calls_per_second(work, device))
    total = math.fsum(capacities)
    if not total:
        raise UsageError('balance: no rank knows of any free memory. Use by="speed", or write the shares')
    return [capacity / total for capacity in capacities]


def _agree(comm: Communicator, queue: WorkQueue, by: Any, work: Any) -> WorkItem:
    if not isinstance(by, str) or by not in ("speed", "memory"):
        raise UsageError(f'by must be "speed" or "memory", not {by!r}')
    if work is not None and not callable(work):
        raise UsageError(f"work must be a function that takes no arguments, not {work!r}")
    if work is not None and by != "speed":
        raise UsageError('work is only for by="speed"')
    return WorkItem(
        {"by": by, "the work": "the default" if work is None else "its own"}, lambda piggybacks: None
    )


def _multiplication(device: str) -> tuple[Callable[[], object], int]:
    """The default work, and its number of operations."""
    if device == "cpu":
        matrix = np.ones((_CPU_SIDE, _CPU_SIDE), np.float32)
        return lambda: matrix @ matrix, _CPU_SIDE**3
    if torch := inventory.cuda_torch():
        tensor = torch.ones(_GPU_SIDE, _GPU_SIDE, dtype=torch.float32, device=device)
        return lambda: tensor @ tensor, _GPU_SIDE**3
    import cupy

    with cupy.cuda.Device(Device(device).index):
        on_gpu = cupy.ones((_GPU_SIDE, _GPU_SIDE), np.float32)

    def multiply() -> None:
        with on_gpu.device:
            on_gpu @ on_gpu

    return multiply, _GPU_SIDE**3


def _calls_per_second(work: Callable[[], object], device: str) -> float:
    """Ranks that share a core slow each other here as they will in training."""
    start, calls, place = perf_counter(), 0, Device(device)
    while not calls or perf_counter() - start < _SECONDS:
        work()
        inventory.synchronize(place)
        calls += 1
    return calls / (perf_counter() - start)


def _free_memory(comm: Communicator, device: str) -> tuple[object, int]:
    """Something that is equal on the ranks that share this memory, and its free bytes."""
    host = group_of(comm).ranks.neighbours[0] if isinstance(comm, Backend) else socket.gethostname()
    if device == "cpu":
        import psutil

        return host, psutil.virtual_memory().available
    if torch := inventory.cuda_torch():
        return (host, str(torch.cuda.get_device_properties(device).uuid)), torch.cuda.mem_get_info(device)[0]
    import cupy

    gpu = cupy.cuda.Device(Device(device).index)
    return (host, gpu.pci_bus_id), gpu.mem_info[0]
