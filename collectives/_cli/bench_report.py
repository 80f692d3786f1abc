"""What `collectives bench` found: as a table, as JSON and as a picture."""

import json
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

from . import outputs, pictures, terminal, units
from .workloads import WORKLOADS

Report = dict[str, Any]


def publish(report: Report, json_path: str | None, plot_path: str | None) -> None:
    text = json.dumps(report, indent=2)
    if json_path == "-":
        print(text, flush=True)
    else:
        _show(report)
    if json_path and json_path != "-":
        with outputs.writing(json_path):
            Path(json_path).write_text(text + "\n")
    if plot_path:
        _draw(report, plot_path)
    if json_path != "-":
        for path in filter(None, (json_path, plot_path)):
            terminal.say(f"Saved {path}.")


def _title(report: Report) -> str:
    what = report["operation"]
    if what != "barrier":
        details = [report["dtype"], report["op"], report["algorithm"], f"{report['library']} arrays"]
        root = [] if report["root"] is None else [f"root {report['root']}"]
        what += f" ({', '.join([*filter(None, details), *root])})"
    where = f"{units.count(report['ranks'], 'rank')} on {units.count(report['hosts'], 'host')}"
    return f"{what}: {where}, {report['backend']} back end"


def _show(report: Report) -> None:
    rows = report["results"]
    rivals = list(rows[0]["compare"])
    terminal.say(_title(report), "bold")
    headers = ["size", "count", "time\n(us)", "algbw\n(GB/s)", "busbw\n(GB/s)", "#wrong"]
    table = terminal.table(*headers, *(text for name in rivals for text in (f"{name}\n(us)", "ratio")))
    for row in rows:
        cells = [terminal.plain(str(row["wrong"]), "bold red" if row["wrong"] else "")]
        for name in rivals:
            ratio = _ratio(row, name)
            cells.append(terminal.plain(_microseconds(row["compare"][name])))
            cells.append(terminal.plain(f"{units.figure(ratio)}x", "green" if ratio >= 1 else "yellow"))
        speeds = (f"{row[key]:.3f}" for key in ("algbw_GBps", "busbw_GBps"))
        terminal.add_row(
            table, units.size(row["bytes"]), str(row["count"]), _microseconds(row), *speeds, *cells
        )
    terminal.show(table)
    terminal.say()
    terminal.say(f"Average bus bandwidth: {units.figure(fmean(row['busbw_GBps'] for row in rows))} GB/s.")
    if wrong := sum(row["wrong"] for row in rows):
        terminal.say(f"FAILED: {units.count(wrong, 'wrong value')}.", "bold red")
    for name in rivals:
        mean = units.figure(geometric_mean(_ratio(row, name) for row in rows))
        wrong = units.count(sum(row["compare"][name]["wrong"] for row in rows), "wrong value")
        terminal.say(f"{name} takes {mean} times as long (geometric mean), with {wrong}.")
    if rivals and report["device"] != "cpu":
        terminal.say("Those rivals ran on host memory.")
    for name, reason in report["skipped"].items():
        terminal.say(f"{name} was left out: {reason}.", "yellow")
    if report["ranks"] == 1:
        terminal.say(f"One rank moves no data. Try {terminal.on_two_ranks('bench')}.", "yellow")


def _ratio(row: Report, rival: str) -> float:
    return float(row["compare"][rival]["time_us"] / row["time_us"])


def _microseconds(figures: Report) -> str:
    value = figures["time_us"]
    return f"{value:.{2 if value < 10 else 1 if value < 1000 else 0}f}"


def _draw(report: Report, path: str) -> None:
    rows = report["results"]
    curves = {"collectives": [row["time_us"] / 1e6 for row in rows]}
    curves |= {name: [row["compare"][name]["time_us"] / 1e6 for row in rows] for name in rows[0]["compare"]}
    bus_factor = WORKLOADS[report["operation"]].bus_factor(report["ranks"])
    pictures.draw_sweep(path, _title(report), [row["bytes"] for row in rows], curves, bus_factor)
