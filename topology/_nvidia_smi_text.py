"""Finds the GPU matrices in saved terminal output.

Whatever stands before a line's first GPU is its *prefix*: a launcher's rank, a host's name, a quotation
mark. Rows belong to the last titles that had the same prefix, which parts the copies of several ranks.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ._errors import UsageError

MAX_LINES = 30_000  # that name a GPU
MAX_CHARACTERS = 4 << 20  # in those lines

GPU = re.compile(r"GPU[0-9]{1,6}")
LINK = re.compile(r"NV[0-9]+(?![0-9,-])|PIX|PXB|PHB|NODE|SYS|SOC")
PEER_STATUS = re.compile(r"OK|[CGT]?NS|DR|U")  # the cells of `nvidia-smi topo -p2p`

_REST_OF_LINE = re.compile(r"GPU[0-9][^\r\n]*")
# Colour codes, with or without the escape character, which copying from a terminal often drops.
_COLOUR = re.compile(r"(?:\x1b|\^\[)?\[[0-9;]{0,16}m")
_FIRST_GPU = re.compile(rf"(?<![^\W_])({GPU.pattern})(?![^\sA-Z])")
_CLOCK = re.compile(r"[0-9]{2}:[0-9]{2}:[0-9]{2}(?:[.,][0-9]+)?")
# A terminal can drop the tab between two cells, so a known cell ends where its spelling does.
CELL = re.compile(rf"(?:X|N/A|{LINK.pattern})(?![a-z])|[0-9][0-9,-]*(?=N/A)|\S+")


class Line(NamedTuple):
    """A line from its first GPU on."""

    start: int  # in the whole text
    prefix: str
    gpu: str
    rest: str

    @property
    def first_cell(self) -> str:
        found = CELL.search(self.rest)
        return found[0] if found else ""

    @property
    def is_row(self) -> bool:
        """Whether it goes on as a whole row does: with links, one of them X."""
        first = self.first_cell
        return first == "X" or bool(
            LINK.fullmatch(first) and any(cell[0] == "X" for cell in CELL.finditer(self.rest))
        )

    @property
    def is_titles(self) -> bool:
        first = self.first_cell
        return not first or bool(GPU.match(first)) or ("Affinity" in self.rest and not self.is_row)


@dataclass
class Table:
    """A line of titles, and the lines under it that may be its rows."""

    titles: Line
    gpus: list[str]
    rows: list[Line] = field(default_factory=list)

    def continues_with(self, line: Line) -> bool:
        """Where lines are cut at the right edge, the last GPUs lose their titles and their X."""
        if len(self.rows) < len(self.gpus) or line.is_row:
            return True
        return bool(LINK.fullmatch(line.first_cell)) and line.gpu not in self.gpus


def tables(text: str) -> list[Table]:
    found: list[Table] = []
    by_prefix: dict[str, Table] = {}
    for line in _lines(text):
        table = by_prefix.get(line.prefix)
        if line.is_titles:
            found.append(Table(line, GPU.findall(line.gpu + line.rest)))
            by_prefix[line.prefix] = found[-1]
        elif table and table.continues_with(line):
            table.rows.append(line)
        elif found and line.is_row:  # the titles follow a prompt, or each line has a prefix of its own
            found[-1].rows.append(line)
    return found


def line_number(text: str, line: Line) -> int:
    return 1 + (text.count("\n", 0, line.start) or text.count("\r", 0, line.start))


def _lines(text: str) -> Iterator[Line]:
    """Lines that name no GPU are passed over without being split off, as there may be millions."""
    searched = characters = 0
    for count, found in enumerate(_REST_OF_LINE.finditer(text), 1):
        start = 1 + max(text.rfind(mark, searched, found.start()) for mark in "\r\n")
        searched = found.end()
        characters += searched - start
        if count > MAX_LINES or characters > MAX_CHARACTERS:
            raise UsageError(
                f"the lines that name a GPU are over the limit of {MAX_LINES} lines or "
                f"{MAX_CHARACTERS >> 20} MiB. Keep only the output of `nvidia-smi topo -m` in the file."
            )
        line = _COLOUR.sub("", text[start:searched])
        if searched == len(text):
            line = line.rstrip()  # a tab at the very end starts a cell that was cut off, not an empty one
        if gpu := _FIRST_GPU.search(line):
            prefix = " ".join(_CLOCK.sub("", line[: gpu.start()]).split())
            yield Line(start, prefix, gpu[1], line[gpu.end() :])
