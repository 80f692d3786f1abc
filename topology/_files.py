"""Topology files: their bytes, and the choice between our JSON and nvidia-smi's text."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import BinaryIO, TypeVar

from . import _json_format, _nvidia_smi
from ._errors import UsageError
from ._links import Links, Place, Tables
from ._quoting import clip_path, quote

T = TypeVar("T")
_Build = Callable[[tuple[Place, ...], Sequence[Links], Links, str], T]  # the constructor of `Topology`

MAX_FILE_BYTES = 64 << 20
_OVER_THE_LIMIT = f"over the limit of {MAX_FILE_BYTES >> 20} MiB"


def load(path: str | os.PathLike[str], build: _Build[T]) -> T:
    name = _name(path)
    return parse(read(name), name, build)


def read(name: str, stream: BinaryIO | None = None) -> bytes:
    """The named file's bytes, or an open stream's. Reading stops at the limit, so a pipe need not end."""
    try:
        with nullcontext(stream) if stream else open(name, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the topology {clip_path(name)}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{clip_path(name)}: the file is {_OVER_THE_LIMIT}.")
    return data


def parse(data: bytes, name: str, build: _Build[T]) -> T:
    """`build(*tables, name)`. `name` says where the bytes came from, and heads every error, `build`'s too."""
    try:
        text = data.decode("utf-8-sig")
        if not text or text.isspace():
            raise UsageError("the file is empty.")
        tables = _json_format.read(text) if _is_json(text) else _nvidia_smi.read(text)
        return build(*tables, name)
    except UnicodeDecodeError as error:
        cause = f"byte {error.start} is not UTF-8 text. Save the file as UTF-8."
        raise UsageError(f"{clip_path(name)}: {cause}") from None
    except UsageError as error:
        raise UsageError(f"{clip_path(name)}: {error}") from None


def _is_json(text: str) -> bool:
    """A job's log may start with a line of JSON, and go on with nvidia-smi's output."""
    return f'"{_json_format.FORMAT}"' in text or (text.lstrip().startswith("{") and "Affinity" not in text)


def save(tables: Tables, path: str | os.PathLike[str]) -> None:
    name = _name(path)
    data = bytearray()
    for piece in _json_format.write(tables):
        data += piece.encode()
        if len(data) > MAX_FILE_BYTES:
            raise UsageError(f"{clip_path(name)} would be {_OVER_THE_LIMIT} that `load` accepts.")
    target = os.path.realpath(name)
    if os.path.exists(target) and not os.path.isfile(target):
        raise UsageError(f"cannot write the topology {clip_path(name)}: it is not a regular file.")
    draft = f"{target}.{os.urandom(6).hex()}.tmp"
    try:
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise UsageError(f"cannot write the topology {clip_path(name)}: {error.strerror}.") from None
    finally:
        if os.path.exists(draft):
            os.unlink(draft)


def _name(path: object) -> str:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise UsageError(f"a topology's path must be a file name, not {quote(path)}.")
    return os.fsdecode(path)
