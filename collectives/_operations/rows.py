"""Tensors as rows along an axis: their cuts, and the flat buffers in which the parts travel."""

from collections.abc import Sequence
from math import prod
from typing import Any

from collectives._arrays.tensor import Tensor
from collectives.comm._api.base import Block, Buffer, UsageError, checked_int, even_counts

Shape = tuple[int, ...]
AXIS = "the axis"


def checked_axis(name: str, axis: Any, ndim: int) -> int:
    """Counted from the front. A 0-d tensor is one row."""
    ndim = ndim or 1
    return checked_int(name, axis, -ndim, ndim - 1) % ndim


def with_length(shape: tuple[Any, ...], axis: int, length: Any) -> tuple[Any, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def elements(tensor: Tensor, rows: Sequence[int], axis: int = 0) -> list[int]:
    """How many of a buffer's elements those numbers of rows take."""
    in_row = prod(with_length(tensor.shape, axis, tensor.width))
    return [count * in_row for count in rows]


def check_has_rows(shape: Shape) -> None:
    if not shape:
        raise UsageError("x is 0-d, so it has no rows to cut. Reshape it to one dimension")


def cut_rows(tensor: Tensor, counts: Any, size: int, axis: int = 0) -> list[int]:
    """The rows for each rank: `counts` if it fits, and by default as `numpy.array_split` cuts."""
    check_has_rows(tensor.shape)
    length = tensor.shape[axis]
    if counts is None:
        return even_counts(length, size)
    given = counts.tolist() if hasattr(counts, "tolist") else counts
    if not isinstance(given, list | tuple | range) or len(given) != size:
        raise UsageError(f"counts must hold one number for each of the {size} ranks, not {counts!r}")
    rows = [checked_int("each count", count, 0) for count in given]
    if sum(rows) != length:
        along = f" along axis {axis}" * (axis > 0)
        raise UsageError(f"counts {rows} add up to {sum(rows)}, but x has {length} rows{along}")
    return rows


def lies_in_order(shape: Shape, axis: int) -> bool:
    """Whether the parts of a dense tensor, cut along that axis, follow each other in its memory."""
    return prod(shape[:axis]) == 1


def read_parts(tensor: Tensor, rows: Sequence[int], axis: int, on_device: bool = False) -> Buffer:
    """The tensor cut into those numbers of rows, with one part after another."""
    whole = tensor.read(on_device)
    if lies_in_order(tensor.shape, axis):
        return whole
    flat = whole.scratch(whole.count)
    copy_parts(tensor, whole, flat, [with_length(tensor.shape, axis, count) for count in rows], axis, False)
    return flat


def copy_parts(
    tensor: Tensor, whole: Buffer, flat: Buffer, shapes: Sequence[Shape], axis: int, joins: bool
) -> None:
    """Cut `whole`, which holds the tensor, into parts of those shapes in `flat`; or join them from there.
    The parts follow each other along `axis`, and begin at 0 along the other axes."""
    width, row, at = tensor.width, 0, 0
    layout = (*tensor.shape, width) if width > 1 else tensor.shape
    for shape in shapes:
        slices = with_length(tuple(map(slice, shape)), axis, slice(row, row := row + shape[axis]))
        whole.copy_block(Block(layout, slices), flat.slice(at, at := at + prod(shape) * width), joins)
