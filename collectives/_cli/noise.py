"""Judges whether the timings of links can be trusted, and words the warning if they cannot."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Literal, NamedTuple

import numpy as np

from collectives.topology import Place

Kind = Literal["waiting", "bandwidth", "latency"]

# For each kind of reading: the most that passes, and how to tell of one that does not.
_KINDS: dict[Kind, tuple[float, str]] = {
    "waiting": (0.25, "rank {} waited for a core for {:.0%} of a timing"),
    "bandwidth": (0.3, "the bandwidth between ranks {} varied by {:.0%}"),
    "latency": (1.0, "the latency between ranks {} varied by {:.0%}"),
}
_NAMED = 3  # of each kind
_SCHEDULER = Path("/proc/thread-self/schedstat")


class Reading(NamedTuple):
    """The share of a timing for which one rank had no core, or the spread of a link's samples."""

    kind: Kind
    ranks: tuple[int, ...]
    share: float


def spread(samples: Sequence[float]) -> float:
    """The range of the middle half, over the median. A stall that cannot move the median does not count."""
    low, middle, high = np.percentile(samples, (25, 50, 75))
    return float((high - low) / middle)


@contextmanager
def watch_core(rank: int, readings: list[Reading]) -> Iterator[None]:
    """Adds a reading of the wait for a core. No spread shows a rival that slows all samples alike."""
    start, queued = perf_counter(), _queued_seconds()
    yield
    readings.append(Reading("waiting", (rank,), (_queued_seconds() - queued) / (perf_counter() - start)))


def _queued_seconds() -> float:
    """How long this thread has been ready to run but not running, or 0 if the system does not say."""
    try:
        return int(_SCHEDULER.read_text().split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        return 0.0


def warning(readings: Iterable[Reading], places: Sequence[Place]) -> str | None:
    """Names the worst ranks and links, each once. None if every reading passes."""
    worst_first = sorted(readings, key=lambda reading: -reading.share)
    lines = []
    for kind, (limit, sentence) in _KINDS.items():
        failed: dict[tuple[int, ...], float] = {}
        for reading in worst_first:
            if reading.kind == kind and reading.share > limit:
                failed.setdefault(tuple(sorted(reading.ranks)), reading.share)
        named = [
            sentence.format(" and ".join(f"{rank} ({places[rank].host})" for rank in ranks), share)
            for ranks, share in list(failed.items())[:_NAMED]
        ]
        if len(failed) > _NAMED:
            named[-1] += f", and {len(failed) - _NAMED} more exceeded {limit:.0%}"
        lines += [f"  {line}" for line in named]
    if not lines:
        return None
    advice = (
        "Stop other work on these hosts and their network, give each rank its own core, and calibrate again."
    )
    return "\n".join(
        ["Warning: the timings were noisy, so plans made from them may be slow.", *lines, advice]
    )
