"""One rank's record of a profile: exact totals, and the latest operations one by one."""

import marshal
import threading
from collections import deque
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

from collectives.comm._api.base import CopyKind, Entry

SMALL_BYTES = 16 << 10  # up to here, a call costs more than its data
LARGE_BYTES = 1 << 20  # from here, its time is a matter of bandwidth
BACK_TO_BACK = 5e-4  # seconds between two calls that leave no room for real work

_MOST_COMMUNICATORS = 64  # that get rows of their own
_MOST_COPIES = 8  # that an event keeps one by one


class Key(NamedTuple):
    """What the operations of one row have in common."""

    communicator: str
    operation: str
    size_class: int  # each spans a factor of 4
    path: str | None
    algorithm: str | None


@dataclass(slots=True)
class Totals:
    """`waiting`, `moving` and the seconds of the copies add up to the operations' time."""

    calls: int = 0
    failures: int = 0
    bytes: int = 0
    smallest: int = 0
    largest: int = 0
    waiting: float = 0.0
    moving: float = 0.0
    strided_calls: int = 0
    strided_bytes: int = 0
    strided_seconds: float = 0.0
    to_host_bytes: int = 0
    to_device_bytes: int = 0
    staging_seconds: float = 0.0
    repeats: int = 0  # small calls that came straight after another of their kind
    repeat_seconds: float = 0.0
    planned_calls: int = 0  # large calls that have a prediction
    best_seconds: float = inf  # of the one that came nearest to it
    best_predicted: float = 1.0
    best_bytes: int = 0

    @property
    def copying(self) -> float:
        return self.strided_seconds + self.staging_seconds

    @property
    def seconds(self) -> float:
        return self.waiting + self.moving + self.copying


class Event(NamedTuple):
    """One operation, on its rank's clock."""

    communicator: str
    operation: str
    path: str | None
    algorithm: str | None
    nbytes: int
    predicted_seconds: float | None
    failed: bool
    thread: tuple[int, str]
    start: float
    met: float
    end: float
    copied: dict[CopyKind, int]
    copies: list[tuple[CopyKind, int, float, float]]


class Facts(NamedTuple):
    """A rank's circumstances when the block ended."""

    host: str
    device: str
    backend: str
    cores: frozenset[int]  # empty if the rank is not a process of its own
    compute_threads: int  # 1 unless they did a good part of its work
    sharing_error: str | None
    fast_path_off: bool
    gpu_cores: frozenset[int]
    gpu_numa: int | None
    links: str | None  # what predictions rest on: "given", "one host", "network", or None for nothing real


class Record(NamedTuple):
    rank: int
    facts: Facts
    start: float
    end: float
    totals: dict[Key, Totals]
    packed_events: bytes  # every rank holds every record, and most never need these

    @property
    def events(self) -> list[Event]:
        return [Event(*fields) for fields in marshal.loads(self.packed_events)]

    def total(self, field: str) -> float:
        figures: list[float] = [getattr(totals, field) for totals in self.totals.values()]
        return sum(figures)


class Recorder:
    """Takes entries from any thread."""

    def __init__(self, max_events: int) -> None:
        self._lock = threading.Lock()
        self._totals: dict[Key, Totals] = {}
        self._events: deque[tuple[Any, ...]] = deque(maxlen=max_events)
        self._names: dict[tuple[str, ...], str] = {}
        self._small_ended: dict[tuple[str, str], float] = {}

    def add(self, steps: tuple[str, ...], entry: Entry) -> None:
        call, nbytes, start, end = entry.call, entry.nbytes, entry.start, entry.end
        met = end if entry.failed and entry.met == start else entry.met  # the others never came
        thread = threading.get_ident(), threading.current_thread().name
        with self._lock:
            name = self._names.get(steps) or self._name(steps)
            key = Key(name, call, (max(nbytes - 1, 0).bit_length() + 1) // 2, entry.path, entry.algorithm)
            totals = self._totals.get(key) or self._totals.setdefault(key, Totals(smallest=nbytes))
            totals.calls += 1
            totals.failures += entry.failed
            totals.bytes += nbytes
            totals.smallest, totals.largest = min(totals.smallest, nbytes), max(totals.largest, nbytes)

            waiting, moving = met - start, end - met
            copied: dict[CopyKind, int] = {}
            for kind, count, began, ended in entry.copies:
                copied[kind] = copied.get(kind, 0) + count
                if began < met:
                    waiting -= ended - began
                else:
                    moving -= ended - began
                if kind == "strided":
                    totals.strided_seconds += ended - began
                else:
                    totals.staging_seconds += ended - began
            if copied:
                totals.strided_calls += "strided" in copied
                totals.strided_bytes += copied.get("strided", 0)
                totals.to_host_bytes += copied.get("to_host", 0)
                totals.to_device_bytes += copied.get("to_device", 0)
            totals.waiting += waiting
            totals.moving += moving

            predicted = entry.predicted_seconds
            if 0 < nbytes <= SMALL_BYTES:
                if start - self._small_ended.get((name, call), -inf) < BACK_TO_BACK:
                    totals.repeats += 1
                    totals.repeat_seconds += end - start
                self._small_ended[name, call] = end
            elif nbytes >= LARGE_BYTES and predicted:
                totals.planned_calls += 1
                if moving / predicted < totals.best_seconds / totals.best_predicted:
                    totals.best_seconds, totals.best_predicted, totals.best_bytes = moving, predicted, nbytes

            what = name, call, entry.path, entry.algorithm, int(nbytes), predicted and float(predicted)
            self._events.append(
                (*what, entry.failed, thread, start, met, end, copied, entry.copies[:_MOST_COPIES])
            )

    def _name(self, steps: tuple[str, ...]) -> str:
        if len(self._names) >= _MOST_COMMUNICATORS:
            return "others"
        return self._names.setdefault(steps, ".".join(steps) or "comm")

    def finish(self, rank: int, facts: Facts, start: float, end: float) -> Record:
        with self._lock:
            record = Record(rank, facts, start, end, self._totals, marshal.dumps(list(self._events)))
            self._totals = {}  # an operation on another thread may still report
            self._events.clear()
        return record
