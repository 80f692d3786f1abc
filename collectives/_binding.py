"""Pins each rank to its own share of the cores near its device."""

import os
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from collectives.comm._api.base import all_gather_values
from collectives.comm._api.group import Backend, group_of, own_gpu, queue_of
from collectives.comm._api.system import numa_node, usable_cores

_CPUS = Path("/sys/devices/system/cpu")


class Claim(NamedTuple):
    """A rank's CPUs. `allowed` gives each one's NUMA node and physical core."""

    allowed: dict[int, tuple[int, int]]
    near: frozenset[int]  # its device; empty if all are equally near


def bind_near_device(comm: Backend) -> None:
    """Collective: pin all of this rank's threads, within the CPUs that the launcher allows it."""
    if comm.backend == "threads":  # its ranks are one process, which is not theirs to pin
        return
    if not hasattr(os, "sched_setaffinity"):
        warnings.warn("collectives: bind=True does nothing on this system", RuntimeWarning, stacklevel=3)
        return
    gpu = own_gpu(comm.device)
    claim = Claim({cpu: _seat(cpu) for cpu in usable_cores()}, frozenset(gpu.cpu_affinity if gpu else ()))
    told = all_gather_values(queue_of(comm.host).all_gather, tuple(claim))
    _pin_threads(share_out([Claim(*fields) for fields in told])[comm.local_rank])
    group_of(comm).note_new_cores()


def share_out(claims: Sequence[Claim]) -> list[set[int]]:
    """The CPUs of each of a host's ranks.

    In order of preference: whole cores near the device, hardware threads near it, any allowed CPUs of
    its own, and last one CPU that it shares with other ranks.
    """
    seats = {cpu: seat for claim in claims for cpu, seat in claim.allowed.items()}
    cores: dict[tuple[int, int], list[int]] = {}
    for cpu in sorted(seats, key=lambda cpu: (seats[cpu], cpu)):
        cores.setdefault(seats[cpu], []).append(cpu)
    threads = [[cpu] for core in cores.values() for cpu in core]
    wanted = [claim.near.intersection(claim.allowed) or frozenset(claim.allowed) for claim in claims]

    if all(shares := _deal(list(cores.values()), wanted)) or all(shares := _deal(threads, wanted)):
        return shares
    wanted = [wanted[rank] if shares[rank] else frozenset(claim.allowed) for rank, claim in enumerate(claims)]
    shares = _deal(threads, wanted)
    load = Counter(cpu for share in shares for cpu in share)
    for share, cpus in zip(shares, wanted, strict=True):
        if not share:
            share.add(min(sorted(cpus), key=load.__getitem__))
            load.update(share)
    return shares


def _deal(units: list[list[int]], wanted: list[frozenset[int]]) -> list[set[int]]:
    """Give each unit to one rank that wants it: evenly, in runs, and the least contested first."""
    contests: dict[tuple[int, ...], list[list[int]]] = {}
    for unit in units:
        if rivals := tuple(rank for rank, cpus in enumerate(wanted) if cpus.intersection(unit)):
            contests.setdefault(rivals, []).append(unit)
    shares: list[set[int]] = [set() for _ in wanted]
    held: Counter[int] = Counter()
    for rivals in sorted(contests, key=len):
        before, remaining = held.copy(), iter(contests[rivals])
        for _ in contests[rivals]:
            held[min(rivals, key=lambda rank: (held[rank], len(wanted[rank])))] += 1
        for rank in rivals:
            for unit in islice(remaining, held[rank] - before[rank]):
                shares[rank] |= wanted[rank].intersection(unit)
    return shares


def _seat(cpu: int) -> tuple[int, int]:
    """A physical core goes by its first hardware thread."""
    core = cpu
    with suppress(OSError):
        siblings = (_CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text()
        core = int(siblings.replace("-", ",").partition(",")[0])
    return numa_node(frozenset({cpu})) or 0, core


def _pin_threads(cpus: set[int]) -> None:
    """Affinity belongs to a thread, and MPI and BLAS have started theirs by now."""
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)
