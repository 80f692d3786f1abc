"""Tensors as rows along axis 0: their signature, their cuts, and the check of an `out`."""

from math import prod
from typing import Any

from collectives._arrays import wrap
from collectives._arrays.tensor import Tensor
from collectives.comm._api.base import UsageError, checked_int, even_counts
from collectives.comm._api.group import Signature, format_tensor


def rows_of(tensor: Tensor) -> int:
    return tensor.shape[0] if tensor.shape else 1


def row_signature(tensor: Tensor) -> Signature:
    """What ranks must agree on when their lengths may differ."""
    return tensor.signature(("*", *tensor.shape[1:]))


def elements(tensor: Tensor, rows: list[int]) -> list[int]:
    width = prod(tensor.shape[1:])
    return [count * width for count in rows]


def check_has_rows(shape: tuple[int, ...]) -> None:
    if not shape:
        raise UsageError("x is 0-d, so it has no rows to cut. Reshape it to one dimension")


def cut_rows(tensor: Tensor, counts: Any, size: int) -> list[int]:
    """The rows for each rank: `counts` if it fits, and by default as `numpy.array_split` cuts."""
    check_has_rows(tensor.shape)
    if counts is None:
        return even_counts(tensor.shape[0], size)
    given = counts.tolist() if hasattr(counts, "tolist") else counts
    if not isinstance(given, list | tuple | range) or len(given) != size:
        raise UsageError(f"counts must hold one number for each of the {size} ranks, not {counts!r}")
    rows = [checked_int("each count", count, 0) for count in given]
    if sum(rows) != tensor.shape[0]:
        raise UsageError(f"counts {rows} add up to {sum(rows)}, but x has {tensor.shape[0]} rows")
    return rows


def checked_out(out: object, like: Tensor, shape: tuple[int, ...]) -> Tensor:
    tensor = wrap(out, "out")
    if tensor.dtype is not like.dtype or tensor.shape != shape:
        raise UsageError(f"out is {tensor}, but the result is {format_tensor(like.dtype, shape)}")
    if tensor.unit and like.unit and tensor.unit != like.unit:
        raise UsageError(f"out is in {tensor.unit}, but the result is in {like.unit}")
    tensor.check_writable("out")
    return tensor
