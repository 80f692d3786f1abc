"""A report as text: a table of operations, one of ranks, and the advice."""

import io
import textwrap
from collections.abc import Sequence
from statistics import fmean

from rich.box import Box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from collectives.topology._units import size as format_bytes

from .records import Key, Record, Totals
from .report import Report, format_rate, format_seconds

_MOST_RANKS = 16
_TEXT_WIDTH = 80
# Only a rule under the header, in ASCII, so that any log or terminal can take it.
_BOX = Box("    \n    \n -  \n    \n    \n    \n    \n    \n", ascii=True)
_WORDS = {"operation", "on", "path", "algorithm", "host", "device"}  # these columns are aligned left
_NOTHING = "-"


def render(report: Report, advice: Sequence[str]) -> str:
    title = f"Profile of {report.size} rank{'s' * (report.size > 1)} over {format_seconds(report.seconds)}"
    if not report.complete:
        title += f" (rank {report.records[0].rank} only: the records could not be gathered)"
    rows: dict[Key, list[Totals]] = {}
    for record in report.records:
        for key, totals in record.totals.items():
            rows.setdefault(key, []).append(totals)
    if not rows:
        return f"{title}: no operations."
    order = sorted(rows, key=lambda key: -sum(totals.seconds for totals in rows[key]))
    parts = [
        f"{title}. Figures are means per rank.",
        _table([_operation_row(key, rows[key], len(report.records)) for key in order]),
    ]
    if len(report.records) > 1:
        parts.append(_ranks(report))
    if advice:
        lines = [
            textwrap.fill(text, _TEXT_WIDTH, initial_indent="* ", subsequent_indent="  ") for text in advice
        ]
        parts.append("\n".join(["Advice", *lines]))
    return "\n\n".join(parts)


def _operation_row(key: Key, ranks: list[Totals], size: int) -> dict[str, str]:
    """Cells that say nothing are empty, and so is a column of them."""
    nbytes, moving = fmean(t.bytes for t in ranks), fmean(t.moving for t in ranks)
    smallest, largest = min(t.smallest for t in ranks), max(t.largest for t in ranks)
    copying, failures = fmean(t.copying for t in ranks), max(t.failures for t in ranks)
    staged = fmean(t.to_host_bytes + t.to_device_bytes for t in ranks)
    # Small tensors travel while the ranks meet, and NCCL's move after the call has returned.
    has_rate = smallest >= 64 << 10 and moving > 0 and key.path != "nccl"
    return {
        "operation": key.operation,
        "on": "" if key.communicator == "comm" else key.communicator,
        "ranks": "" if len(ranks) == size else str(len(ranks)),
        "size": _span(format_bytes(smallest), format_bytes(largest)) if largest else _NOTHING,
        "path": key.path or _NOTHING,
        "algorithm": key.algorithm or _NOTHING,
        "calls": _span(f"{min(t.calls for t in ranks):,}", f"{max(t.calls for t in ranks):,}"),
        "failed": f"{failures:,}" if failures else "",
        "bytes": format_bytes(nbytes) if nbytes else _NOTHING,
        "waiting": format_seconds(fmean(t.waiting for t in ranks)),
        "moving": format_seconds(moving),
        "copying": format_seconds(copying) if copying else "",
        "staged": format_bytes(staged) if staged else "",
        "GB/s": format_rate(nbytes, moving) if has_rate else "",
    }


def _span(low: str, high: str) -> str:
    number, _, unit = low.partition(" ")
    return low if low == high else f"{number if high.partition(' ')[2] == unit else low}-{high}"


def _ranks(report: Report) -> str:
    records = list(report.records)
    if len(records) <= _MOST_RANKS:
        return _table([_rank_row(record) for record in records])
    records.sort(key=lambda record: record.total("waiting"))
    half = _MOST_RANKS // 2
    shown = _table([_rank_row(record) for record in records[:half] + records[-half:]])
    return f"The {half} ranks that waited least, and the {half} that waited most:\n{shown}"


def _rank_row(record: Record) -> dict[str, str]:
    copying = record.total("copying")
    return {
        "rank": str(record.rank),
        "host": record.facts.host,
        "device": record.facts.device,
        "calls": f"{record.total('calls'):,}",
        "bytes": format_bytes(record.total("bytes")),
        "waiting": format_seconds(record.total("waiting")),
        "moving": format_seconds(record.total("moving")),
        "copying": format_seconds(copying) if copying else "",
        "other work": format_seconds(record.end - record.start - record.total("seconds")),
    }


def _table(rows: list[dict[str, str]]) -> str:
    table = Table(box=_BOX, show_edge=False, pad_edge=False, padding=0)
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    for name in columns:
        table.add_column(name, justify="left" if name in _WORDS else "right", no_wrap=True)
    blanks = {"on": "comm", "ranks": "all"}
    for row in rows:
        table.add_row(*(Text(row[name] or blanks.get(name, _NOTHING)) for name in columns))
    text = io.StringIO()
    Console(file=text, width=1000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
