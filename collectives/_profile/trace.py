"""A report in Chrome's trace event format: a process for each rank, and a track for each of its threads."""

import json
import os
import uuid
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from collectives.comm._api.base import UsageError

from .clocks import Clock
from .records import Event, Record
from .report import Report

_COPIES = {"strided": "strided copy", "to_host": "copy to host", "to_device": "copy to device"}


def save_trace(report: Report, path: str | os.PathLike[str]) -> None:
    """Several ranks may save to one path at once: a reader sees one whole file."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"profile.save: path must be a string or a Path, not {path!r}")
    target = Path(path).resolve()
    in_place = os.path.exists(path) and not os.path.isfile(path)  # a pipe or a device is not to be replaced
    draft = Path(path) if in_place else target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("w") as file:
            file.writelines(_text(report))
        if not in_place:
            draft.replace(target)
    except OSError as error:
        raise UsageError(
            f"profile.save: cannot write {os.fspath(path)!r}: {error.strerror}. The profile is intact; "
            "save it to another path"
        ) from error
    finally:
        if not in_place and os.path.exists(draft):
            draft.unlink()


def _text(report: Report) -> Iterator[str]:
    tracks = count(report.size)  # viewers take thread ids as global, and one equal to a pid as special
    separator, dropped = "", 0
    yield '{"traceEvents": ['
    for record, clock in zip(report.records, report.clocks, strict=True):
        events = record.events
        dropped += int(record.total("calls")) - len(events)
        for item in _process(record, events, clock, report.start, tracks):
            yield f"{separator}\n{json.dumps(item | {'pid': record.rank})}"
            separator = ","
    about = {
        "ranks": report.size,
        "gathered": report.complete,
        "dropped_events": dropped,
        "clock_error_us": round(max(clock.error for clock in report.clocks) * 1e6, 3),
    }
    yield f'\n], "displayTimeUnit": "ns", "otherData": {json.dumps(about)}}}\n'


def _process(
    record: Record, events: list[Event], clock: Clock, zero: float, tracks: Iterator[int]
) -> Iterator[dict[str, Any]]:
    def nanoseconds(reading: float) -> int:
        return round((clock.aligned(reading) - zero) * 1e9)

    def span(name: str, category: str, start: float, end: float, args: dict[str, Any]) -> dict[str, Any]:
        first, last = nanoseconds(start), nanoseconds(end)
        times = {"ts": first / 1000, "dur": (last - first) / 1000}
        return {"name": name, "cat": category, "ph": "X", **times, "tid": tid, "args": args}

    def metadata(kind: str, tid: int, **args: object) -> dict[str, Any]:
        return {"name": kind, "ph": "M", "ts": 0, "tid": tid, "args": args}

    facts = record.facts
    tids = {thread: next(tracks) for thread in dict.fromkeys(event.thread for event in events)}
    tid = min(tids.values()) if tids else next(tracks)
    yield metadata("process_name", tid, name=f"rank {record.rank} ({facts.host}, {facts.device})")
    yield metadata("process_sort_index", tid, sort_index=record.rank)
    for (_, name), tid in tids.items():
        yield metadata("thread_name", tid, name=name)
    for event in sorted(events, key=lambda event: event.start):
        tid = tids[event.thread]
        yield span(event.operation, "operation", event.start, event.end, _arguments(event))
        if event.met > event.start:
            yield span("waiting", "waiting", event.start, event.met, {})
        for kind, nbytes, start, end in event.copies:
            yield span(_COPIES[kind], "copy", start, end, {"bytes": nbytes})


def _arguments(event: Event) -> dict[str, Any]:
    arguments = {
        "communicator": event.communicator,
        "bytes": event.nbytes,
        "path": event.path,
        "algorithm": event.algorithm,
        "predicted_us": event.predicted_seconds and round(event.predicted_seconds * 1e6, 3),
        "failed": event.failed or None,
        **{f"{kind}_bytes": nbytes for kind, nbytes in event.copied.items()},
    }
    return {name: value for name, value in arguments.items() if value is not None}
