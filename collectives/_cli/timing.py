"""Times collective calls side by side."""

from collections.abc import Callable, Mapping
from statistics import median
from time import perf_counter

import collectives as cc
from collectives.comm._api.group import Backend
from collectives.comm._api.system import inventory

_BATCHES = 5
_LONG_CALL = 0.05  # seconds


def race(
    comm: Backend,
    calls: Mapping[str, Callable[[], object]],
    seconds: float,
    iterations: int | None = None,
) -> dict[str, float]:
    """Collective: each call's time on the slowest rank, as the median of batches in which they take turns.

    Each call runs for about `seconds` in all, or `iterations` times, after a warm-up.
    """
    batches = min(_BATCHES, iterations or _BATCHES)
    estimates = {name: _warm_up(comm, call, seconds / batches / 4) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for batch in range(batches):
        for name, call in calls.items():
            count = max(1, round(seconds / batches / estimates[name]))
            if iterations:
                count = len(range(batch, iterations, batches))
            times[name].append(_batch(comm, call, count, lead_in=estimates[name] < _LONG_CALL))
    return {name: median(found) for name, found in times.items()}


def _warm_up(comm: Backend, call: Callable[[], object], seconds: float) -> float:
    count = 1
    while (each := _batch(comm, call, count, lead_in=count == 1)) * count < seconds:
        count *= 4
    return each


def _batch(comm: Backend, call: Callable[[], object], count: int, lead_in: bool) -> float:
    """An untimed call first lines the ranks up, refills caches and spends a rate limiter's burst."""
    device = cc.Device(comm.device)  # a GPU's calls return before their work is done
    cc.barrier(comm)
    if lead_in:
        call()
    inventory.synchronize(device)
    start = perf_counter()
    for _ in range(count):
        call()
    inventory.synchronize(device)
    elapsed = perf_counter() - start
    return float(cc.all_reduce(comm, elapsed, "max")) / count
