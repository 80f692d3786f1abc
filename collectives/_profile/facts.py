"""What the advice needs to know of a rank, besides its operations."""

import socket
import sys
import time

from collectives.comm._api.base import Communicator
from collectives.comm._api.group import Backend, group_of, own_gpu
from collectives.comm._api.system import usable_cores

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
    sharing_error = group_of(comm).engines.sharing_error
    gpu = own_gpu(comm.device)
    return Facts(
        host=group_of(comm).ranks.me.host,
        device=comm.device,
        backend=comm.backend,
        cores=usable_cores() if is_process else frozenset(),
        compute_threads=_compute_threads() if has_busy_threads and comm.local_size > 1 else 1,
        sharing_error=str(sharing_error) if sharing_error else None,
        fast_path_off=any(
            group.engines.segment and not group.fast_path for group in map(group_of, (comm, comm.host))
        ),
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
    if group_of(comm).engines.given_topology:
        return "given"
    if comm.backend == "threads":
        return None
    return "network" if len(group_of(comm).ranks.hosts) > 1 else "one host"
