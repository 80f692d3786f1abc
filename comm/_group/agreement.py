"""The agreement round, which begins every collective, and the error for ranks that disagree.

A call's signature is what all ranks must have in common, and its fingerprint is a digest of that. Ranks
gather the signatures themselves only when their fingerprints differ.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from os.path import basename
from types import CodeType, FrameType
from typing import Any, NamedTuple

from collectives.comm._base.errors import MismatchError, in_call, name_ranks, named
from collectives.comm._base.gather import all_gather_values

from .control import Control

#: From a phrase that completes "ranks disagree on" to a hashable value whose `repr` is alike on all ranks.
Signature = dict[str, Any]
DTYPE, SHAPE, COUNTS = "the dtype", "the shape", "the counts"

FINGERPRINT_BYTES = 8
_LOCAL_ERROR = bytes(FINGERPRINT_BYTES)  # the fingerprint of a rank whose arguments are wrong
_ABSENT = "", "(none)"
_LONGEST_LIST = 8
_LONGEST_CACHED = 32  # a container's signature has an item for each leaf, and the cache would keep them all
_NOT_THE_USERS = ("collectives", "torch", "contextlib")


class CallInfo(NamedTuple):
    """What one rank was doing when the fingerprints differed."""

    call: str
    signature: dict[str, tuple[str, str]]  # each value's `repr`, and the text that shows it to the user
    site: str
    local_error: str | None = None


def agree(
    control: Control, call: str, signature: Signature, piggyback: bytes = b"", site: str | None = None
) -> list[bytes]:
    """Collective: every rank's piggyback, or a MismatchError on all ranks. `site` is the user's line, if
    this thread is not the one that made the call."""
    fingerprint = fingerprint_of(call, signature)
    blobs = control.all_gather(fingerprint + piggyback)
    piggybacks = [blob[FINGERPRINT_BYTES:] for blob in blobs if blob.startswith(fingerprint)]
    if len(piggybacks) < len(blobs):
        shown = {subject: (repr(value), _format(signature, subject)) for subject, value in signature.items()}
        infos = _gather_infos(control, CallInfo(call, shown, site or call_site()))
        raise in_call(control.describe(), describe_mismatch(infos))
    return piggybacks


def report_local_error(control: Control, call: str, error: Exception, site: str | None = None) -> None:
    """In place of `agree`, on a rank whose arguments are wrong. The others' MismatchError quotes it."""
    control.all_gather(_LOCAL_ERROR)
    _gather_infos(control, CallInfo(call, {}, site or call_site(), str(error)))


def agree_at_start(control: Control, check_arguments: Callable[[], Signature]) -> None:
    """The round of a constructor, which is not counted as a call."""
    control.call = "init"
    try:
        signature = check_arguments()
    except Exception as error:
        report_local_error(control, "init", named("init", error))
        raise
    agree(control, "init", signature)
    control.call = None


def _gather_infos(control: Control, mine: CallInfo) -> list[CallInfo]:
    return [CallInfo(*fields) for fields in all_gather_values(control.all_gather, tuple(mine))]


def fingerprint_of(call: str, signature: Signature) -> bytes:
    key = call, *signature, *signature.values()
    return _cached_digest(key) if len(signature) <= _LONGEST_CACHED else _digest(key)


def _digest(key: tuple[Hashable, ...]) -> bytes:
    from hashlib import blake2b

    return blake2b(repr(key).encode(errors="backslashreplace"), digest_size=FINGERPRINT_BYTES).digest()


_cached_digest = lru_cache(maxsize=512)(_digest)


def call_site() -> str:
    """The user's line that led here."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frame = frame.f_back
    return format_site(frame.f_code, frame.f_lineno) if frame else format_site(None, 0)


def format_site(code: CodeType | None, line: int) -> str:
    return f"{basename(code.co_filename)}:{line}" if code else "(no Python caller)"


def format_tensor(dtype: object, shape: Sequence[object]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def describe_mismatch(infos: Sequence[CallInfo]) -> MismatchError:
    """The error for ranks whose fingerprints differ."""
    refused = [rank for rank, info in enumerate(infos) if info.local_error is not None]
    if refused:
        values = {rank: f"UsageError: {infos[rank].local_error}" for rank in refused}
        return _error(f"{name_ranks(refused)} passed invalid arguments.", values, infos)
    if len({info.call for info in infos}) > 1:
        calls = dict(enumerate(info.call for info in infos))
        advice = "Every rank must make the same collective calls in the same order."
        return _error("ranks disagree on the call.", calls, infos, advice)

    subjects = dict.fromkeys(subject for info in infos for subject in info.signature)
    disputed = [s for s in subjects if len({info.signature.get(s, _ABSENT)[0] for info in infos}) > 1]
    subject = disputed[0] if disputed else "the order of the tensors"
    values = {rank: info.signature.get(subject, _ABSENT)[1] for rank, info in enumerate(infos)}
    others = ", ".join(disputed[1:_LONGEST_LIST]) + ", ..." * (len(disputed) > _LONGEST_LIST)
    also = f"They also differ on {others}." if others else ""
    return _error(f"ranks disagree on {subject}.", values, infos, also)


def _format(signature: Signature, subject: str) -> str:
    if subject in (DTYPE, SHAPE) and DTYPE in signature and SHAPE in signature:
        return format_tensor(signature[DTYPE], signature[SHAPE])
    return str(signature[subject])


def _error(title: str, values: dict[int, str], infos: Sequence[CallInfo], last: str = "") -> MismatchError:
    groups: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for rank, value in values.items():
        groups[value, infos[rank].site].append(rank)
    rows = [(f"{name_ranks(ranks)}:", value, site) for (value, site), ranks in groups.items()]
    who_width, value_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [f"  {who:{who_width}} {value:{value_width}}   {site}" for who, value, site in rows]
    return MismatchError("\n".join(filter(None, [title, *lines, last])))
