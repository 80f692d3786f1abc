"""What `comm.stats()` reports: this rank's counters, and on request every rank's memory and load."""

import marshal
import resource
import sys
import time
from collections import Counter
from typing import TYPE_CHECKING, Any

from collectives.comm._base.counters import PATHS
from collectives.comm._base.errors import UsageError
from collectives.comm._base.pool import POOL
from collectives.comm._system.rank_info import usable_cores

from .group import RankGroup
from .work_queue import WorkItem

if TYPE_CHECKING:
    from collectives.comm._system.inventory import DeviceInfo


def stats(group: RankGroup, gather: object) -> dict[str, Any]:
    if gather is False:
        return _counters(group)

    def prepare() -> WorkItem:
        if gather is not True:
            raise UsageError(f"gather must be True or False, not {gather!r}")
        piggyback = marshal.dumps(_usage(group) | _counters(group))
        return WorkItem({}, lambda piggybacks: list(map(marshal.loads, piggybacks)), piggyback)

    ranks = group.queue.run("stats", prepare)
    group.queue.counters.forget("stats")
    return _counters(group) | {"ranks": ranks}


def own_gpu(device: str) -> "DeviceInfo | None":
    """A communicator's GPU as it is now. A rank on the CPU loads no GPU library."""
    if device == "cpu":
        return None
    from collectives.comm._system.inventory import gpus

    return next((gpu for gpu in gpus() if str(gpu.device) == device), None)


def _counters(group: RankGroup) -> dict[str, Any]:
    counters, fast_path = group.queue.counters, group.fast_path
    calls, nbytes, paths = Counter(counters.calls), Counter(counters.bytes), Counter(counters.paths)
    if fast_path:
        for call, count, total in fast_path.counters():
            calls[call] += count
            nbytes[call] += total
        paths[group.queue.messages.path] += fast_path.messages
        paths[group.engines.inline_path] += fast_path.collectives_alone
    return {
        "calls": calls.total(),
        "bytes": nbytes.total(),
        "failures": counters.failures.total(),
        "paths": {path: paths[path] for path in (*PATHS, group.endpoint.transport.network_name)},
        "operations": {call: {"calls": calls[call], "bytes": nbytes[call]} for call in sorted(+calls)},
        "errors": dict(counters.failures),
        "pool": POOL.stats(),
    }


def _usage(group: RankGroup) -> dict[str, Any]:
    import psutil

    counters, host, gpu = group.queue.counters, psutil.virtual_memory(), own_gpu(group.ranks.me.device)
    resident = psutil.Process().memory_info().rss
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    then, cpu_then = counters.last_sample
    now, cpu_now = counters.last_sample = time.perf_counter(), time.process_time()
    return {
        "rank": group.ranks.rank,
        "host": group.ranks.me.host,
        "device": group.ranks.me.device,
        "cores": sorted(usable_cores()),
        "memory": {
            "resident": resident,
            "peak_resident": max(peak, resident),
            "host_free": host.available,
            "host_total": host.total,
            "device_free": gpu.free_memory if gpu else None,
            "device_total": gpu.total_memory if gpu else None,
        },
        "utilization": {
            "cpu": 100 * (cpu_now - cpu_then) / (now - then),
            "device": gpu.utilization if gpu else None,
        },
    }
