"""Our versioned JSON: what its keys mean, read and written."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _json_reader
from ._errors import UsageError
from ._estimates import KINDS
from ._json_reader import FlatList
from ._links import MAX_RANKS, Links, Place, Tables, checked_places, integer, ranks_by_host
from ._matrices import ByPlace, common_value, rows_of
from ._quoting import clip, quote
from ._shapes import network, within_hosts

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from ._matrices import Matrix

FORMAT = "collectives-topology"
VERSION = 1

# Beyond this many links within hosts, those that only have their default estimates are not written out.
_MOST_ESTIMATES_WRITTEN = 1 << 20
_CONTEXT = 20  # characters that show where the syntax is bad
_KIND_CODES = {name: code for code, name in enumerate(KINDS)}


def read(text: str) -> Tables:
    start = text.lstrip()[:_CONTEXT]
    if not start.startswith("{"):
        raise UsageError(f"malformed JSON: it must start with {{, not with {quote(start)}.")
    try:
        return _tables(_json_reader.read(text))
    except json.JSONDecodeError as error:
        there = text[error.pos : error.pos + _CONTEXT]
        where = f"at {quote(there)}" if there else "at its end. Was the file cut short?"
        raise UsageError(f"malformed JSON: {error}, {where}") from None


def write(tables: Tables) -> Iterator[str]:
    """The text in pieces, with a line for each rank and each row of a matrix."""
    estimated = sum(len(links.kind) ** 2 for links in tables.within if isinstance(links.kind, ByPlace))
    brief = estimated > _MOST_ESTIMATES_WRITTEN

    def entry(links: Links, *keys: str) -> dict[str, object]:
        matrices = {key: getattr(links, key) for key in keys}
        return {
            key: _written(matrix, key)
            for key, matrix in matrices.items()
            if not (brief and isinstance(matrix, ByPlace))
        }

    within = {
        host: entry(links, "bandwidth", "latency", "kind")
        for host, links in zip(ranks_by_host(tables.places), tables.within, strict=True)
        if len(links.kind) > 1
    }
    document = {
        "format": FORMAT,
        "version": VERSION,
        "ranks": (place._asdict() for place in tables.places),
        "between_hosts": entry(tables.between, "bandwidth", "latency"),
        "within_hosts": {host: fields for host, fields in within.items() if fields},
    }
    yield from _layout(document, "")
    yield "\n"


def _written(matrix: Matrix, key: str) -> object:
    """One value if all links agree, or else the rows."""

    def plain(values: Any) -> object:
        return (np.array(KINDS)[values] if key == "kind" else values).tolist()

    common = common_value(matrix)
    return (plain(row) for rows in rows_of(matrix) for row in rows) if common is None else plain(common)


def _layout(value: object, indent: str) -> Iterator[str]:
    inner = indent + "  "
    if isinstance(value, dict) and any(isinstance(item, dict | Iterator) for item in value.values()):
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}\n{inner}{json.dumps(key)}: "
            yield from _layout(item, inner)
        yield f"\n{indent}}}"
    elif isinstance(value, Iterator):
        for index, item in enumerate(value):
            yield f"{',' if index else '['}\n{inner}{json.dumps(item)}"
        yield f"\n{indent}]"
    else:
        yield json.dumps(value)


def _tables(document: Any) -> Tables:
    """Matrices can be large, so everything else is checked first."""
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise UsageError(f'this JSON is not a topology: its "format" must be "{FORMAT}".')
    if document.get("version") != VERSION:
        raise UsageError(
            f"the format version is {quote(document.get('version'))}; expected the number {VERSION}."
        )
    _fields(document, "the file", ("format", "version", "ranks", "between_hosts"), ("within_hosts",))
    places = _places(document["ranks"])
    hosts = ranks_by_host(places)
    between = _fields(document["between_hosts"], '"between_hosts"', ("bandwidth", "latency"))
    _require_shapes(between, len(hosts), "")
    given = document.get("within_hosts", {})
    if not isinstance(given, dict):
        raise UsageError('"within_hosts" must be a JSON object.')
    for host, entry in given.items():
        if host not in hosts:
            raise UsageError(f'"within_hosts" has an unknown key "{clip(host)}"; no rank is on that host.')
        _fields(entry, f"host {clip(host)}", ("bandwidth", "latency"), ("kind",))
        _require_shapes(entry, len(hosts[host]), f"host {clip(host)}: ")

    within = within_hosts(places, {}, {})
    for index, (host, ranks) in enumerate(hosts.items()):
        if entry := given.get(host):
            what = f"host {clip(host)}: "
            kind = _kinds(entry["kind"], len(ranks), what) if "kind" in entry else within[index].kind
            within[index] = Links.build(len(ranks), *_figures(entry, what), kind, what)
    return Tables(places, within, network(len(hosts), *_figures(between, "")))


def _fields(value: object, what: str, required: Collection[str], optional: Collection[str] = ()) -> Any:
    if not isinstance(value, dict):
        raise UsageError(f"{what} must be a JSON object.")
    for key in required:
        if value.get(key) is None:
            raise UsageError(f'{what} has no "{key}".')
    for key in value:
        if key not in required and key not in optional:
            expected = ", ".join([*required, *optional])
            raise UsageError(f'{what} has an unknown key "{clip(key)}"; expected {expected}.')
    return value


def _places(entries: object) -> tuple[Place, ...]:
    if not isinstance(entries, list | FlatList):
        raise UsageError('"ranks" must be a list.')
    integer(len(entries), "the number of ranks", 1, MAX_RANKS)
    return checked_places(_place(rank, entry) for rank, entry in enumerate(entries))


def _place(rank: int, entry: object) -> Place:
    fields = _fields(entry, f"rank {rank}", ("host",), ("numa", "device"))
    numa = fields.get("numa")
    if isinstance(numa, float) and numa.is_integer():
        numa = int(numa)  # some JSON writers have only floats
    return Place(fields["host"], numa, fields.get("device", "cpu"))


def _require_shapes(entry: dict[str, Any], size: int, what: str) -> None:
    for key, rows in entry.items():
        if not isinstance(rows, list | FlatList):
            continue
        wanted = (
            f"{what}{key} must be {'a name' if key == 'kind' else 'a number'} or a {size} x {size} matrix"
        )
        if isinstance(rows, FlatList) or len(rows) != size:
            raise UsageError(f"{wanted}, not a list of length {len(rows)}.")
        for index, row in enumerate(rows):
            if not isinstance(row, FlatList) or len(row) != size:
                raise UsageError(f"{wanted}, but row {index} is {quote(row)}.")


def _figures(entry: dict[str, Any], what: str) -> tuple[ArrayLike, ArrayLike]:
    return _numbers(entry["bandwidth"], f"{what}bandwidth"), _numbers(entry["latency"], f"{what}latency")


def _numbers(value: object, what: str) -> ArrayLike:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value)
    if not isinstance(value, list):
        raise UsageError(f"{what} must hold only numbers, not {quote(value)}.")
    for index, row in enumerate(value):
        if not row.only_numbers:
            odd = next(cell for cell in row if not isinstance(cell, float))
            raise UsageError(f"{what} must hold only numbers, but row {index} has {quote(odd)}.")
    matrix = np.empty((len(value), len(value)))
    for index, row in enumerate(value):
        matrix[index] = np.fromiter(row, float, len(value))
    return matrix


def _kinds(value: object, size: int, what: str) -> ArrayLike:
    if isinstance(value, str) and value in _KIND_CODES:
        return _KIND_CODES[value]
    if isinstance(value, list):
        with suppress(KeyError):
            return np.array([bytearray(map(_KIND_CODES.__getitem__, row)) for row in value])
    raise UsageError(f"{what}kind must be one of {', '.join(KINDS)}, or a {size} x {size} matrix of them.")
