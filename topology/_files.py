"""Topology files: our versioned JSON, and the choice between it and nvidia-smi's text."""

from __future__ import annotations

import hashlib
import json
import os
from typing import Any

import numpy as np

from . import _nvidia_smi
from ._errors import UsageError
from ._estimates import KINDS
from ._links import Links, Place, checked_places, is_constant, ranks_by_host
from ._model import Topology
from ._shapes import network, within_hosts

FORMAT = "collectives-topology"
VERSION = 1
MAX_FILE_BYTES = 64 << 20


def load(path: str | os.PathLike[str]) -> Topology:
    name = _name(path)
    try:
        with open(name, "rb") as file:
            too_large = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
            data = b"" if too_large else file.read(MAX_FILE_BYTES + 1)  # a pipe has no size
        if too_large or len(data) > MAX_FILE_BYTES:
            raise UsageError(f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB.")
        text = data.decode("utf-8-sig")
        if not text.strip():
            raise UsageError("the file is empty.")
        is_json = text.lstrip().startswith("{") or f'"{FORMAT}"' in text
        topology = _from_json(text) if is_json else _nvidia_smi.read(text)
    except OSError as error:
        raise UsageError(f"cannot read the topology {name}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{name}: byte {error.start} is not UTF-8 text. Save the file as UTF-8.") from None
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
    topology.source = name
    return topology


def save(topology: Topology, path: str | os.PathLike[str]) -> None:
    name = _name(path)
    data = _to_json(topology).encode()
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{name} would be over the limit of {MAX_FILE_BYTES >> 20} MiB that `load` accepts.")
    target = os.path.realpath(name)
    if os.path.exists(target) and not os.path.isfile(target):
        raise UsageError(f"cannot write the topology {name}: it is not a regular file.")
    draft = f"{target}.{os.urandom(6).hex()}.tmp"
    try:
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise UsageError(f"cannot write the topology {name}: {error.strerror}.") from None
    finally:
        if os.path.exists(draft):
            os.unlink(draft)


def digest(topology: Topology) -> str:
    """Equal for a topology and its saved copy."""
    state = hashlib.sha256(json.dumps(topology.places).encode())
    known: dict[int, bytes] = {}
    for links in (topology._between, *topology._within):
        if id(links) not in known:
            tables = (_compact(matrix).astype("<f8") + 0.0 for matrix in links)  # adding 0 turns -0 into 0
            known[id(links)] = b"".join(hashlib.sha256(table.tobytes()).digest() for table in tables)
        state.update(known[id(links)])
    return state.hexdigest()[:32]


def _name(path: object) -> str:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise UsageError(f"a topology's path must be a file name, not {path!r}.")
    return os.fsdecode(path)


def _compact(matrix: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """One number if all links agree, or else the matrix with a zero diagonal."""
    if len(matrix) == 1:
        return np.zeros((), matrix.dtype)
    if is_constant(matrix) or ((matrix == matrix[0, 1]) | np.eye(len(matrix), dtype=bool)).all():
        return np.asarray(matrix[0, 1])
    matrix = matrix.copy()
    np.fill_diagonal(matrix, 0)
    return matrix


def _to_json(topology: Topology) -> str:
    def figures(links: Links) -> dict[str, Any]:
        return {"bandwidth": _compact(links.bandwidth).tolist(), "latency": _compact(links.latency).tolist()}

    document = {
        "format": FORMAT,
        "version": VERSION,
        "ranks": [place._asdict() for place in topology.places],
        "between_hosts": figures(topology._between),
        "within_hosts": {
            host: figures(links) | {"kind": np.array(KINDS)[_compact(links.kind)].tolist()}
            for host, links in zip(topology.hosts, topology._within, strict=True)
            if len(links.kind) > 1
        },
    }
    return _layout(document, "") + "\n"


def _layout(value: object, indent: str) -> str:
    """JSON with a line for each rank and each row of a matrix."""
    inner = indent + "  "
    if isinstance(value, dict) and any(isinstance(item, dict | list) for item in value.values()):
        lines = [f"{inner}{json.dumps(key)}: {_layout(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + json.dumps(item) for item in value) + f"\n{indent}]"
    return json.dumps(value)


def _fields(value: object, what: str, required: tuple[str, ...], optional: tuple[str, ...] = ()) -> Any:
    if not isinstance(value, dict):
        raise UsageError(f"{what} must be a JSON object.")
    for key in required:
        if value.get(key) is None:
            raise UsageError(f'{what} has no "{key}".')
    for key in value:
        if key not in required + optional:
            raise UsageError(f'{what} has an unknown key "{key}"; expected {", ".join(required + optional)}.')
    return value


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise UsageError(f'the key "{key}" appears twice in one object.')
        found[key] = value
    return found


def _from_json(text: str) -> Topology:
    try:
        document = json.loads(text, object_pairs_hook=_no_repeats)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"malformed JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise UsageError(f'this JSON is not a topology: its "format" must be "{FORMAT}".')
    if document.get("version") != VERSION:
        raise UsageError(f"the format version is {document.get('version')!r}; expected the number {VERSION}.")
    _fields(document, "the file", ("format", "version", "ranks", "between_hosts"), ("within_hosts",))
    if not isinstance(document["ranks"], list):
        raise UsageError('"ranks" must be a list.')
    places = checked_places(_place(rank, entry) for rank, entry in enumerate(document["ranks"]))
    hosts = ranks_by_host(places)
    between = _fields(document["between_hosts"], '"between_hosts"', ("bandwidth", "latency"))
    given = _fields(document.get("within_hosts", {}), '"within_hosts"', (), tuple(hosts))
    within = within_hosts(places, {}, {})
    for index, (host, ranks) in enumerate(hosts.items()):
        if host in given:
            entry = _fields(given[host], f"host {host}", ("bandwidth", "latency"), ("kind",))
            kind = _kinds(entry["kind"], len(ranks), host) if "kind" in entry else within[index].kind
            within[index] = Links.build(
                len(ranks), entry["bandwidth"], entry["latency"], kind, f"host {host}: "
            )
    return Topology(places, within, network(len(hosts), between["bandwidth"], between["latency"]))


def _place(rank: int, entry: object) -> Place:
    fields = _fields(entry, f"rank {rank}", ("host",), ("numa", "device"))
    if isinstance(fields.get("numa"), float) and fields["numa"].is_integer():
        fields["numa"] = int(fields["numa"])  # some JSON writers have only floats
    return Place(**fields)


def _kinds(names: Any, size: int, host: str) -> int | list[list[int]]:
    try:
        if isinstance(names, str):
            return KINDS.index(names)
        if len(names) == size and all(len(row) == size for row in names):
            return [[KINDS.index(name) for name in row] for row in names]
    except (TypeError, ValueError):
        pass
    raise UsageError(
        f"host {host}: kind must be one of {', '.join(KINDS)}, or a {size} x {size} matrix of them."
    )
