"""A call's fingerprint, and the pure function that describes a mismatch.

A call's signature is what all ranks must have in common, and its fingerprint is a digest of that.
Ranks gather the signatures themselves only when their fingerprints differ.
"""

import sys
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import lru_cache
from os.path import basename
from types import FrameType
from typing import Any, NamedTuple

from collectives.comm._base.errors import MismatchError, name_ranks

#: From a phrase that completes "ranks disagree on" to a hashable value whose `repr` is alike on all ranks.
Signature = dict[str, Any]
DTYPE, SHAPE = "the dtype", "the shape"

FINGERPRINT_BYTES = 12
LOCAL_ERROR = bytes(FINGERPRINT_BYTES)  # the fingerprint of a rank whose arguments are wrong
FAST_PATH = b"\xff" * FINGERPRINT_BYTES  # what comes before a fingerprint that the fast path made
_LONGEST_LIST = 8


def fingerprint_of(call: str, signature: Signature) -> bytes:
    return _digest((call, *signature, *signature.values()))


@lru_cache(maxsize=512)
def _digest(key: tuple[Hashable, ...]) -> bytes:
    from hashlib import blake2b

    return blake2b(repr(key).encode(errors="backslashreplace"), digest_size=FINGERPRINT_BYTES).digest()


class CallInfo(NamedTuple):
    """What one rank was doing when the fingerprints differed."""

    call: str
    signature: Signature
    site: str
    local_error: str | None = None


def call_site() -> str:
    """The user's line that led here."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in (
        "collectives",
        "torch",
        "contextlib",
    ):
        frame = frame.f_back
    return f"{basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "(no Python caller)"


def format_tensor(dtype: object, shape: Sequence[object]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def describe_mismatch(what: str, infos: Sequence[CallInfo]) -> MismatchError:
    """The error for ranks whose fingerprints differ."""
    refused = [rank for rank, info in enumerate(infos) if info.local_error is not None]
    if refused:
        values = {rank: f"UsageError: {infos[rank].local_error}" for rank in refused}
        return _error(f"{what}: {name_ranks(refused)} passed invalid arguments.", values, infos)
    if len({info.call for info in infos}) > 1:
        calls = dict(enumerate(info.call for info in infos))
        advice = "Every rank must make the same collective calls in the same order."
        return _error(f"{what}: ranks disagree on the call.", calls, infos, advice)

    subjects = dict.fromkeys(subject for info in infos for subject in info.signature)
    disputed = [s for s in subjects if len({info.signature.get(s, ...) for info in infos}) > 1]
    subject = disputed[0] if disputed else "the order of the tensors"
    values = {rank: _format(info.signature, subject) for rank, info in enumerate(infos)}
    others = ", ".join(disputed[1:_LONGEST_LIST]) + ", ..." * (len(disputed) > _LONGEST_LIST)
    also = f"They also differ on {others}." if others else ""
    return _error(f"{what}: ranks disagree on {subject}.", values, infos, also)


def _format(signature: Signature, subject: str) -> str:
    if subject not in signature:
        return "(none)"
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
