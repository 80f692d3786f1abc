"""All-gathers of plain values, over any all-gather of bytes.

Values travel by `marshal`, so they are made of numbers, strings, bytes and the built-in containers.
"""

import marshal
from collections.abc import Callable
from typing import Any

from .errors import name_ranks

AllGather = Callable[[bytes], list[bytes]]


def all_gather_values(all_gather: AllGather, value: Any) -> list[Any]:
    return [marshal.loads(blob) for blob in all_gather(marshal.dumps(value))]


def all_gather_or_raise(
    all_gather: AllGather, value: Any, problem: str, make_error: Callable[[str, str], Exception]
) -> list[Any]:
    """Every rank's value, unless some rank has a `problem`. Then all ranks raise `make_error(ranks, problem)`
    for the first problem, with the names of the ranks that have it."""
    values, problems = zip(*all_gather_values(all_gather, (value, problem)), strict=True)
    if first := next(filter(None, problems), None):
        raise make_error(name_ranks(rank for rank, text in enumerate(problems) if text == first), first)
    return list(values)
