"""What a communicator has done, for `stats` and for a profile."""

import threading
from collections import Counter
from collections.abc import Callable
from time import perf_counter
from typing import Literal

PATHS = ("shared_memory", "mpi", "nccl", "threads", "staged", "fallback")


class Entry:
    """One operation, while a profile is on. Times are `perf_counter` readings."""

    def __init__(self, call: str) -> None:
        self.call = call
        self.start = self.met = self.end = perf_counter()  # `met`: when the other ranks had arrived
        self.nbytes = 0
        self.path: str | None = None
        self.algorithm: str | None = None
        self.predicted_seconds: float | None = None
        self.failed = False
        self.copies: list[tuple[str, int, float]] = []  # see `note_copy`


class Ledger:
    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.paths: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self.recorder: Callable[[Entry], None] | None = None
        self.entry: Entry | None = None  # of the collective that is running, if there is a recorder

    def count(self, call: str, nbytes: int) -> None:
        self.calls[call] += 1
        self.bytes[call] += nbytes

    def took(self, path: str, algorithm: str | None = None, predicted_seconds: float | None = None) -> None:
        """Note how the running collective moves its data."""
        self.paths[path] += 1
        if entry := self.entry:
            entry.path, entry.algorithm, entry.predicted_seconds = path, algorithm, predicted_seconds


class _Running(threading.local):
    operation: tuple[Ledger, Entry | None] | None = None


#: The operation that this thread is running, or ran last.
running = _Running()


def note_copy(kind: Literal["strided", "to_host", "to_device"], nbytes: int, start: float) -> None:
    """Charge a copy that began at `start` to the running operation."""
    if running.operation:
        ledger, entry = running.operation
        if kind != "strided":
            ledger.paths["staged"] += 1
        if entry:
            entry.copies.append((kind, nbytes, perf_counter() - start))
