"""The agreement round's record, and the pure function that words a disagreement.

A call's terms are what all ranks must have in common. The record is their digest; only when digests
differ do the ranks share the terms themselves.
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
Terms = dict[str, Any]
DTYPE, SHAPE = "the dtype", "the shape"

RECORD_BYTES = 12
REFUSAL = bytes(RECORD_BYTES)  # the record of a rank whose arguments are wrong
RELAYED = b"\xff" * RECORD_BYTES  # what comes before the record of a C entry point
_LONGEST_LIST = 8


def record_of(call: str, terms: Terms) -> bytes:
    return _digest((call, *terms, *terms.values()))


@lru_cache(maxsize=512)
def _digest(key: tuple[Hashable, ...]) -> bytes:
    from hashlib import blake2b

    return blake2b(repr(key).encode(errors="backslashreplace"), digest_size=RECORD_BYTES).digest()


class Statement(NamedTuple):
    """What one rank was doing when the records differed."""

    call: str
    terms: Terms
    site: str
    refusal: str | None = None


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


def spell_tensor(dtype: object, shape: Sequence[object]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def judge(what: str, statements: Sequence[Statement]) -> MismatchError:
    """The error for ranks whose records differ."""
    refused = [rank for rank, statement in enumerate(statements) if statement.refusal is not None]
    if refused:
        values = {rank: f"UsageError: {statements[rank].refusal}" for rank in refused}
        return _error(f"{what}: {name_ranks(refused)} passed invalid arguments.", values, statements)
    if len({statement.call for statement in statements}) > 1:
        calls = dict(enumerate(statement.call for statement in statements))
        advice = "Every rank must make the same collective calls in the same order."
        return _error(f"{what}: ranks disagree on the call.", calls, statements, advice)

    subjects = dict.fromkeys(subject for statement in statements for subject in statement.terms)
    disputed = [s for s in subjects if len({statement.terms.get(s, ...) for statement in statements}) > 1]
    subject = disputed[0] if disputed else "the order of the tensors"
    values = {rank: _spell(statement.terms, subject) for rank, statement in enumerate(statements)}
    others = ", ".join(disputed[1:_LONGEST_LIST]) + ", ..." * (len(disputed) > _LONGEST_LIST)
    also = f"They also differ on {others}." if others else ""
    return _error(f"{what}: ranks disagree on {subject}.", values, statements, also)


def _spell(terms: Terms, subject: str) -> str:
    if subject not in terms:
        return "(none)"
    if subject in (DTYPE, SHAPE) and DTYPE in terms and SHAPE in terms:
        return spell_tensor(terms[DTYPE], terms[SHAPE])
    return str(terms[subject])


def _error(
    title: str, values: dict[int, str], statements: Sequence[Statement], last: str = ""
) -> MismatchError:
    groups: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for rank, value in values.items():
        groups[value, statements[rank].site].append(rank)
    rows = [(f"{name_ranks(ranks)}:", value, site) for (value, site), ranks in groups.items()]
    who_width, value_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [f"  {who:{who_width}} {value:{value_width}}   {site}" for who, value, site in rows]
    return MismatchError("\n".join(filter(None, [title, *lines, last])))
