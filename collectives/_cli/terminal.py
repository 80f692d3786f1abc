"""All output. Only rank 0 prints, and no text is ever read as markup or as terminal codes."""

import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import Literal

import psutil
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from collectives.comm._api.system import launchers

_LAUNCHERS = ("mpirun", "mpiexec", "prterun", "orterun", "srun")
_UNWRAPPED = 1000  # columns, for a file or a pipe


def speaks() -> bool:
    launcher = launchers.detect()
    return launcher is None or launcher.rank == 0


def on_two_ranks(command: str) -> str:
    return f"`torchrun --nproc-per-node 2 -m collectives {command}` or `mpirun -n 2 collectives {command}`"


def printable(text: str) -> str:
    """Spell out control characters, and the bytes of a file name that are not UTF-8."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def say(text: str = "", style: str = "") -> None:
    if speaks():
        console().print(plain(text, style))


def complain(text: str, *, from_any_rank: bool = False) -> None:
    if from_any_rank or speaks():
        console(stderr=True).print(
            Text.assemble(("collectives: error: ", "bold red"), plain(text)), soft_wrap=True
        )


def table(*headers: str, left: int = 0) -> Table:
    """The first `left` columns hold words, and the others figures."""

    def column(index: int, header: str) -> Column:
        justify: Literal["left", "right"] = "left" if index < left else "right"
        return Column(plain(header), justify=justify, overflow="fold")

    columns = (column(*numbered) for numbered in enumerate(headers))
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)


def add_row(table: Table, *cells: str | Text) -> None:
    table.add_row(*(plain(cell) if isinstance(cell, str) else cell for cell in cells))


def show(table: Table) -> None:
    if speaks():
        console().print(table)


@contextmanager
def progress(total: int) -> Iterator[Callable[[str], None]]:
    """A bar on standard error. Call the result with the name of each step as it starts.

    It is drawn only then, so that no drawing thread disturbs a timing.
    """
    errors = console(stderr=True)
    bar = Progress(
        BarColumn(30),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=errors,
        auto_refresh=False,
        transient=errors.is_terminal,
        disable=not (speaks() and total),
    )
    task, steps = bar.add_task("", total=total), iter(range(total))
    with bar if not bar.disable else nullcontext():
        yield lambda name: bar.update(task, description=printable(name), completed=next(steps), refresh=True)
        bar.update(task, description="done", completed=total)


def console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    relayed = None if stream.isatty() else _launcher_columns(2 if stderr else 1)
    width = relayed or (None if stream.isatty() or "COLUMNS" in os.environ else _UNWRAPPED)
    return Console(
        stderr=stderr,
        force_terminal=True if relayed else None,
        width=width,
        markup=False,
        emoji=False,
        highlight=False,
    )


@cache
def _launcher_columns(descriptor: int) -> int | None:
    """A launcher gives its ranks pipes. This is the width of the terminal to which it relays one."""
    with suppress(OSError, psutil.Error):
        if launchers.detect() is None or not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            return None
        for parent in psutil.Process().parents():
            if parent.name().startswith(_LAUNCHERS):
                path = os.readlink(f"/proc/{parent.pid}/fd/{descriptor}")
                if not path.startswith(("/dev/pts/", "/dev/tty")):
                    return None
                with open(os.open(path, os.O_WRONLY | os.O_NOCTTY), "wb") as device:
                    return os.get_terminal_size(device.fileno()).columns or 80
    return None
