"""What a communicator has done, for `stats` and for a profile."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from time import perf_counter, process_time
from typing import Literal, NamedTuple
from weakref import WeakSet

PATHS = ("shared_memory", "mpi", "nccl", "threads", "staged", "fallback")

CopyKind = Literal["strided", "to_host", "to_device"]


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
        self.reported = False
        self.copies: list[tuple[CopyKind, int, float, float]] = []  # kind, bytes, start, end


class Listener(NamedTuple):
    #: Gets the steps from the communicator that it listens to down to the entry's, and the entry.
    on_entry: Callable[[tuple[str, ...], Entry], None]
    #: Called when the family may have gained a communicator that has connected.
    on_growth: Callable[[], None]


_family_lock = threading.RLock()


class Counters:
    def __init__(self) -> None:
        self.calls: defaultdict[str, int] = defaultdict(int)
        self.bytes: defaultdict[str, int] = defaultdict(int)
        self.paths: defaultdict[str, int] = defaultdict(int)
        self.failures: Counter[str] = Counter()
        self.last_sample = perf_counter(), process_time()  # CPU use is measured from here
        self.recorder: Callable[[Entry], None] | None = None  # set while anyone listens
        self.entry: Entry | None = None  # of the collective that is running, if there is a recorder
        self._listeners: dict[Listener, tuple[str, ...]] = {}
        self._parent: Counters | None = None  # keeps the chain whole when a communicator in it is dropped
        self._children: WeakSet[Counters] = WeakSet()
        self._step = ""
        self._awaits_host = True

    def begin(self, call: str) -> Entry | None:
        """This thread starts on an operation. Pass the result to `succeed` or `fail`."""
        entry = Entry(call) if self.recorder else None
        running.operation = self, entry
        return entry

    def succeed(self, call: str, entry: Entry | None, nbytes: int, path: str | None = None) -> None:
        """`path` is that of an operation for which no engine has called `took`."""
        self.calls[call] += 1
        self.bytes[call] += nbytes
        if path:
            self.paths[path] += 1
        if entry:
            entry.nbytes, entry.path = nbytes, path or entry.path
            self._record(entry)

    def fail(self, entry: Entry | None, error: BaseException) -> None:
        self.failures[type(error).__name__] += 1
        if entry:
            entry.failed = True
            self._record(entry)

    def _record(self, entry: Entry) -> None:
        if recorder := self.recorder:
            entry.end = perf_counter()
            recorder(entry)

    def forget(self, call: str) -> None:
        """Leave out a call that only reads the counters."""
        self.calls.pop(call, None)
        self.bytes.pop(call, None)

    def took(self, path: str, algorithm: str | None = None, predicted_seconds: float | None = None) -> None:
        """Note how the running collective moves its data. A fused one does so for each of its messages."""
        self.paths[path] += 1
        if entry := self.entry:
            entry.path, entry.algorithm = path, algorithm
            if predicted_seconds is not None:
                entry.predicted_seconds = (entry.predicted_seconds or 0) + predicted_seconds

    def descend_from(self, parent: "Counters") -> None:
        """Join the parent's family. A communicator makes its `host` first; later children are splits."""
        with _family_lock:
            self._step = "host" if parent._awaits_host else f"split {parent.calls['split'] + 1}"
            self._awaits_host, parent._awaits_host = not parent._awaits_host, False
            self._parent = parent
            parent._children.add(self)
            for listener, steps in parent._listeners.items():
                self.listen(listener, (*steps, self._step))
        for listener in self._listeners:  # a communicator makes its host once it has connected itself
            listener.on_growth()

    def listen(self, listener: Listener, steps: tuple[str, ...] = ()) -> None:
        """Report the operations of this communicator and of its descendants, present and future."""
        with _family_lock:
            self._set_listeners(self._listeners | {listener: steps})
            for child in self._children:
                child.listen(listener, (*steps, child._step))

    def stop_listening(self, listener: Listener) -> None:
        with _family_lock:
            self._set_listeners({other: s for other, s in self._listeners.items() if other != listener})
            for child in self._children:
                child.stop_listening(listener)

    def _set_listeners(self, listeners: dict[Listener, tuple[str, ...]]) -> None:
        self._listeners = listeners
        self.recorder = partial(_report, listeners) if listeners else None


def _report(listeners: dict[Listener, tuple[str, ...]], entry: Entry) -> None:
    entry.reported = True
    for listener, steps in listeners.items():
        listener.on_entry(steps, entry)
        if entry.call == "split":
            listener.on_growth()


class _Running(threading.local):
    operation: tuple[Counters, Entry | None] | None = None
    staged: object = None  # the last operation that was counted as staged


#: The operation that this thread is running, or ran last.
running = _Running()


def note_copy(kind: CopyKind, nbytes: int, start: float) -> None:
    """Charge a copy that began at `start` to the running operation."""
    if operation := running.operation:
        counters, entry = operation
        if kind != "strided" and running.staged is not operation:
            running.staged = operation
            counters.paths["staged"] += 1
        if entry and not entry.reported:
            entry.copies.append((kind, nbytes, start, perf_counter()))
