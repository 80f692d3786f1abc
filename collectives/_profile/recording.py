"""The `with` block: starts and stops the recording, and gathers the ranks' records."""

import os
import pickle
import threading
from collections.abc import Callable
from time import perf_counter
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from collectives.comm._api.base import Communicator, Listener, UsageError, checked_int
from collectives.comm._api.group import Backend, WorkItem, group_of, queue_of

from .advice import advise
from .clocks import Clock, Readings, align, take_readings
from .facts import cpu_times, facts_of
from .records import Record, Recorder
from .report import Report
from .trace import save_trace

if TYPE_CHECKING:
    from collectives.comm._api.base import core

T = TypeVar("T")

_RANK_EVENTS, _JOB_EVENTS, _FEWEST_EVENTS = 20_000, 400_000, 100
_TOTALS = (
    "calls",
    "failures",
    "bytes",
    "smallest",
    "largest",
    "waiting",
    "moving",
    "copying",
    "strided_bytes",
    "to_host_bytes",
    "to_device_bytes",
)


def profile(comm: Communicator, *, max_events: int | None = None) -> "Profile":
    """A `with` block that records the operations on `comm` and on the communicators derived from it.

    Entering and leaving are collective. Totals cover every operation; the trace keeps each rank's last
    `max_events`, by default 20,000, or fewer in a job of over 20 ranks.
    """
    return Profile(comm, max_events)


class Profile:
    """After its block, every rank holds all ranks' records, and no method is collective."""

    def __init__(self, comm: Communicator, max_events: int | None) -> None:
        self._comm, self._queue, self._max_events = comm, queue_of(comm, "profile"), max_events
        self._recorder: Recorder | None = None
        self._report: Report | None = None
        self._held: list[core.FastPath] = []
        self._lock = threading.Lock()
        self._recording = False

    def __enter__(self) -> Self:
        if self._recorder:
            raise UsageError("profile: a profile records one block. Call collectives.profile(comm) again")

        def begin() -> Callable[[], tuple[Recorder, Readings]]:
            limit = self._max_events
            if limit is None:
                limit = max(min(_RANK_EVENTS, _JOB_EVENTS // self._comm.size), _FEWEST_EVENTS)
            recorder = Recorder(checked_int("max_events", limit, 0, 1 << 31))
            return lambda: (recorder, take_readings(self._queue.all_gather))

        self._recorder, self._before = self._together("entering", begin)
        self._recording = True
        self._hold_fast_paths()
        self._cpu, self._start = cpu_times(), perf_counter()
        self._listener = Listener(self._recorder.add, self._hold_fast_paths)
        self._queue.counters.listen(self._listener)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        comm = self._comm
        gathers = error is None and (not isinstance(comm, Backend) or group_of(comm).is_open)
        try:
            if gathers:
                self._queue.drain()
                if isinstance(comm, Backend):
                    queue_of(comm.host).drain()
        finally:
            record = self._stop()
            self._report = Report(comm.size, [record], [Clock()])
        if gathers:
            self._report = self._together("leaving", lambda: lambda: self._gather(record))

    def _together(self, side: str, prepare: Callable[[], Callable[[], T]]) -> T:
        """Run what `prepare` returns, as a checked collective that `stats` leaves out."""

        def item() -> WorkItem:
            run = prepare()
            return WorkItem({"entering or leaving the block": side}, lambda piggybacks: run())

        result: T = self._queue.run("profile", item)
        self._queue.counters.forget("profile")
        return result

    def _hold_fast_paths(self) -> None:
        """The fast path records nothing."""
        if not isinstance(self._comm, Backend):
            return
        fast_paths = group_of(self._comm).fast_paths_of_rank()
        with self._lock:
            if self._recording:
                self._hold_only(fast_paths)

    def _hold_only(self, fast_paths: "list[core.FastPath]") -> None:
        """Holding one keeps its memory, so those of closed communicators are let go."""
        for fast_path in fast_paths:
            fast_path.holds += 1
        for fast_path in self._held:
            fast_path.holds -= 1
        self._held = fast_paths

    def _stop(self) -> Record:
        assert self._recorder
        self._queue.counters.stop_listening(self._listener)
        end = perf_counter()
        with self._lock:
            self._recording = False
            self._hold_only([])
        return self._recorder.finish(self._comm.rank, facts_of(self._comm, self._cpu), self._start, end)

    def _gather(self, record: Record) -> Report:
        all_gather = self._queue.all_gather
        blobs = all_gather(pickle.dumps((record, self._before, take_readings(all_gather))))
        records, before, after = zip(*map(pickle.loads, blobs), strict=True)
        return Report(len(records), records, align([each.facts.host for each in records], before, after))

    def _finished(self, what: str) -> Report:
        if self._report is None:
            raise UsageError(f"profile.{what}: there are no results until the `with` block has ended")
        return self._report

    def totals(self) -> list[dict[str, Any]]:
        """The table's figures, exact and rank by rank. Sizes are in bytes and times in seconds."""
        return [
            {"rank": record.rank, "communicator": key.communicator, "operation": key.operation}
            | {"path": key.path, "algorithm": key.algorithm}
            | {name: getattr(totals, name) for name in _TOTALS}
            for record in self._finished("totals").records
            for key, totals in record.totals.items()
        ]

    def advice(self) -> list[str]:
        """A sentence or two for each problem that the measurements show; empty for a healthy run."""
        return advise(self._finished("advice"))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all ranks' operations as one Chrome trace, for https://ui.perfetto.dev."""
        save_trace(self._finished("save"), path)

    def __str__(self) -> str:
        if self._report is None:
            return repr(self)
        from .table import render

        return render(self._report, self.advice())

    def __repr__(self) -> str:
        state = "finished" if self._report else "recording" if self._recording else "not started"
        return f"<profile of rank {self._comm.rank} of {self._comm.size}: {state}>"
