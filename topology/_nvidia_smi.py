"""Reads the output of `nvidia-smi topo -m`, as people save it: one host, with a rank on each GPU."""

import re
from itertools import dropwhile, takewhile
from typing import NamedTuple

from ._errors import UsageError
from ._links import Place, Tables, checked_places
from ._nvidia_smi_text import CELL, LINK, PEER_STATUS, Line, Table, line_number, tables
from ._quoting import quote
from ._shapes import network, within_hosts

MAX_GPUS = 256
_WRAPPED_WITHIN = 4096  # characters from the start of the titles

_AFFINITY = re.compile(r"N/A|[0-9](?:[0-9,-]*[0-9])?")  # a list of CPUs or of NUMA nodes
# Only nvidia-smi's own tabs show which cell is empty. By the number of affinity columns: the end of a row,
# from its last link on. The group is the NUMA Affinity cell.
_CELLS_BY_TABS = {
    2: re.compile(r"[A-Z][0-9]{0,2} ?\t[0-9,-]*\t([0-9,-]*)$"),
    3: re.compile(r"[A-Z][0-9]{0,2} ?\t[0-9,-]*\t([0-9,-]*|N/A)\t\t(?:[0-9,-]*|N/A) *$"),
}
_SAVE_AGAIN = "Save it again with `nvidia-smi topo -m > FILE`."


class _Host(NamedTuple):
    """What one matrix says."""

    gpus: list[str]
    links: list[list[str]]
    nodes: list[int | None]


class _BadLine(Exception):
    """Its arguments are the line and the cause."""


def read(text: str) -> Tables:
    """Other output, NIC rows and columns, and the legend are skipped."""
    try:
        gpus, links, nodes = _only_host(text)
    except _BadLine as error:
        line, cause = error.args
        raise UsageError(f"line {line_number(text, line)}: {cause}") from None
    places = checked_places(
        Place("localhost", node, f"cuda:{gpu[3:]}") for gpu, node in zip(gpus, nodes, strict=True)
    )
    within = within_hosts(places, {}, {"localhost": links})
    for a, row in enumerate(links):
        for b, label in enumerate(row[:a]):
            if label != links[b][a]:
                raise UsageError(f"{gpus[a]} to {gpus[b]} is {label}, but the way back is {links[b][a]}.")
    return Tables(places, within, network(1, None, None))


def _only_host(text: str) -> _Host:
    """Several ranks may each have printed the matrix, if their copies agree."""
    first, *others = _link_tables(tables(text))
    host, prefixes = _host(first, text), {first.titles.prefix}
    for table in others:
        prefix = table.titles.prefix
        if prefix in prefixes:
            raise _BadLine(table.titles, "a second matrix starts here; keep only one in the file.")
        prefixes.add(prefix)
        if _host(table, text) != host:
            raise _BadLine(
                table.titles,
                f"a second matrix, behind {quote(prefix)}, differs from the one behind "
                f"{quote(first.titles.prefix)}. The file can describe one host; keep only that one's lines.",
            )
    return host


def _link_tables(found: list[Table]) -> list[Table]:
    """Those of `topo -m`. Failing that, the likeliest table, so that its fault can be named."""
    if sure := [table for table in found if _shows_links(table)]:
        return sure
    if any(PEER_STATUS.fullmatch(row.first_cell) for table in found for row in table.rows):
        raise UsageError(f"this is the output of `nvidia-smi topo -p2p`, which has no links. {_SAVE_AGAIN}")
    if likely := [table for table in found if table.rows or len(table.gpus) > 1]:
        return [max(likely, key=lambda table: len(table.rows))]
    raise UsageError(
        "this is neither a JSON topology nor `nvidia-smi topo -m` output: "
        "no line holds the column titles (GPU0 GPU1 ...), parted by tabs or spaces, with rows under it."
    )


def _shows_links(table: Table) -> bool:
    """One GPU has no links, so its table is known by its titles."""
    titled = "Affinity" in table.titles.rest
    return any(row.is_row and (titled or LINK.fullmatch(row.first_cell)) for row in table.rows)


def _host(table: Table, text: str) -> _Host:
    gpus, titles = table.gpus, table.titles
    if len(gpus) > MAX_GPUS:
        raise UsageError(f"the matrix has {len(gpus)} GPUs; the limit is {MAX_GPUS}.")
    joined = "".join((titles.gpu + titles.rest).split())  # the gaps between titles may be lost
    if not joined.startswith("".join(gpus)) or len(set(gpus)) < len(gpus):
        raise _BadLine(titles, "the titles must start with each GPU, once.")
    # Of CPU Affinity, NUMA Affinity and GPU NUMA ID, older drivers print only the first one or two.
    columns = 3 if "GPUNUMAID" in joined else 2 if "NUMAAffinity" in joined else 1
    if columns == 1 and _has_numa_title(table, text):
        raise _BadLine(titles, f"the NUMA titles are wrapped or cut short. {_SAVE_AGAIN}")

    links: dict[str, list[str]] = {}
    nodes: dict[str, int | None] = {}
    for row in table.rows:
        if row.gpu not in gpus or row.gpu in links:
            raise _BadLine(row, f"{row.gpu} has {'a second row' if row.gpu in links else 'no column'}.")
        cells = CELL.findall(row.rest)
        if len(cells) < len(gpus):
            raise _BadLine(row, f"{row.gpu} has {len(cells)} links, but there are {len(gpus)} GPUs.")
        links[row.gpu] = cells[: len(gpus)]
        if [label == "X" for label in links[row.gpu]] != [gpu == row.gpu for gpu in gpus]:
            raise _BadLine(row, f"the row of {row.gpu} must have X in its own column, and no other.")
        nodes[row.gpu] = _numa(row, cells[len(gpus) :], columns)
    for gpu in gpus:
        if gpu not in links:
            raise _BadLine(titles, f"the row of {gpu} is missing. Was the output cut short?")
    return _Host(gpus, [links[gpu] for gpu in gpus], [nodes[gpu] for gpu in gpus])


def _has_numa_title(table: Table, text: str) -> bool:
    """Anywhere above the rows, since a narrow terminal may have wrapped the titles, even within a word."""
    start = table.titles.start
    end = min(table.rows[0].start, start + _WRAPPED_WITHIN) if table.rows else start
    return "NUMA" in "".join(text[start:end].split())


def _numa(row: Line, cells: list[str], columns: int) -> int | None:
    """`cells` follow the GPUs' columns. None is a node that the driver does not know, or several nodes."""
    cells = list(dropwhile(lambda cell: cell[0].isupper() and cell != "N/A", cells))  # the NICs' columns
    affinities = list(takewhile(_AFFINITY.fullmatch, cells))
    if set(affinities[:-columns]) == {"N/A"}:  # NICs whose links are unknown
        affinities = affinities[-columns:]
    if columns == 1 and len(affinities) <= 1:
        return None
    if columns > 1 and columns <= len(affinities) <= 3:
        node = affinities[1]
    elif cells and set(cells) == {"N/A"}:
        return None
    elif columns > 1 and (by_tabs := _CELLS_BY_TABS[columns].search(row.rest)):
        node = by_tabs[1]
    else:
        raise _BadLine(
            row,
            f"the NUMA node of {row.gpu} cannot be told from {quote(' '.join(cells))}: its CPU Affinity and "
            f"NUMA Affinity cells have merged, or a cell or title is missing. {_SAVE_AGAIN}",
        )
    return int(node) if node.isdecimal() and len(node) < 5 else None
