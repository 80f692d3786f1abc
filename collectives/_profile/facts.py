"""What the advice needs to know of a rank, besides its operations."""

import socket
import sys
import time

from collectives.comm._group.communicator import Backend
from collectives.comm._group.stats import own_gpu
from collectives.comm._system.rank_info import usable_cores
from collectives.comm.protocol import Communicator

from .records import Facts

_BUSY_SHARE = 0.25  # of the process's CPU time, for its other threads to count as working


def cpu_times() -> tuple[float, float]:
    return time.process_time(), time.thread_time()


def facts_of(comm: Communicator, cpu_at_start: tuple[float, float]) -> Facts:
    if not isinstance(comm, Backend):
        device = str(getattr(comm, "device", "cpu"))
        return Facts(
            socket.gethostname(), device, "custom", frozenset(), 1, None, False, frozenset(), None, None
        )
    process, thread = (now - then for now, then in zip(cpu_times(), cpu_at_start, strict=True))
    is_process = comm.backend != "threads"
    has_busy_threads = is_process and process - thread > _BUSY_SHARE * process
    sharing_error = getattr(comm, "_sharing_error", None)
    gpu = own_gpu(comm.device)
    return Facts(
        host=comm._rank_infos[comm.rank].host,
        device=comm.device,
        backend=comm.backend,
        cores=usable_cores() if is_process else frozenset(),
        compute_threads=_compute_threads() if has_busy_threads and comm.local_size > 1 else 1,
        sharing_error=sharing_error and str(sharing_error),
        fast_path_off=any(each._queue.fast_path and not each._fast_path for each in (comm, comm.host)),
        gpu_cores=frozenset(gpu.cpu_affinity if gpu else ()),
        gpu_numa=gpu.numa_node if gpu else None,
        links=_links(comm),
    )


def _compute_threads() -> int:
    from threadpoolctl import threadpool_info

    torch = sys.modules.get("torch")
    pools: list[int] = [pool["num_threads"] for pool in threadpool_info()]
    return max([torch.get_num_threads() if torch else 1, *pools])


def _links(comm: Backend) -> str | None:
    if comm._topology:
        return "given"
    if comm.backend == "threads":
        return None
    return "network" if len(comm._hosts) > 1 else "one host"
