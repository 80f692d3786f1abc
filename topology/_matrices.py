"""Square matrices of links, in the three forms that they are kept in.

A matrix is a dense array, one number that is broadcast to the full shape, or a `ByPlace`. The last two take
almost no room. All three can be indexed by `[a, b]` and by `np.ix_`, and `np.asarray` makes any an array.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from typing import TypeAlias

    from numpy.typing import NDArray

    Matrix: TypeAlias = "NDArray[Any] | ByPlace"

_CELLS_AT_ONCE = 1 << 16


class ByPlace:
    """A matrix over one host's ranks, whose entries follow from where the two ranks sit."""

    KINDS = ("shared_memory", "cross_numa", "pcie", "cross_pcie")

    def __init__(self, numa: NDArray[Any], gpu: NDArray[Any], values: NDArray[Any]) -> None:
        """`numa` is -1 for an unknown node. `values` has the entry for each of `KINDS`."""
        self.numa, self.gpu, self.values = numa, gpu, values

    def __len__(self) -> int:
        return len(self.numa)

    def __getitem__(self, at: tuple[Any, ...]) -> Any:
        a, b = at
        far = (self.numa[a] != self.numa[b]) & (self.numa[a] >= 0) & (self.numa[b] >= 0)
        return self.values[far + np.uint8(2) * (self.gpu[a] & self.gpu[b])]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[np.ix_(range(len(self)), range(len(self)))], dtype)


def is_constant(matrix: Matrix) -> bool:
    """Whether a matrix is stored as one number."""
    return isinstance(matrix, np.ndarray) and not any(matrix.strides)


def submatrix(matrix: Matrix, members: Sequence[int]) -> Matrix:
    """The links among some members, renumbered."""
    if isinstance(matrix, ByPlace):
        return ByPlace(matrix.numa.take(members), matrix.gpu.take(members), matrix.values)
    if is_constant(matrix):
        return np.broadcast_to(matrix[0, 0], (len(members), len(members)))
    return matrix[np.ix_(members, members)]


def rows_of(matrix: Matrix, diagonal: Any = 0) -> Iterator[NDArray[Any]]:
    """Copies of the rows, a few at a time, with the diagonal set."""
    members = np.arange(len(matrix))
    step = _CELLS_AT_ONCE // len(members)
    for first in range(0, len(members), step):
        chosen = members[first : first + step]
        rows = matrix[chosen[:, None], members] if isinstance(matrix, ByPlace) else matrix[chosen]
        rows[chosen - first, chosen] = diagonal
        yield rows


def common_value(matrix: Matrix) -> Any:
    """The entry that all links share, or None if they differ. One member has no links, and gives 0."""
    if len(matrix) == 1:
        return np.zeros_like(matrix[0, 0])
    first = matrix[0, 1]
    alike = is_constant(matrix) or all((rows == first).all() for rows in rows_of(matrix, first))
    return first if alike else None
