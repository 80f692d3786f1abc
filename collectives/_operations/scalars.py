"""Python and NumPy scalars, which every rank combines from all ranks' values."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from collectives.comm._api.base import (
    DTYPES,
    DType,
    ReduceOp,
    UsageError,
    checked_op,
    dtype_of,
    reduce_into,
)

#: The types that the shortcuts take. Every `ReduceOp` is defined for them.
PLAIN_NUMBERS = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_})
A_SCALAR = "a scalar"  # all that a signature says of one


def is_scalar(value: object) -> bool:
    return isinstance(value, int | float | complex | np.generic) and not isinstance(value, str | bytes)


def dtype_of_number(value: Any) -> DType:
    if isinstance(value, np.generic):
        return dtype_of(value.dtype)
    return dtype_of(np.dtype(next(kind for kind in (bool, int, float, complex) if isinstance(value, kind))))


def spelling(constant: str | bytes | None) -> str:
    """How a signature shows a string or None, whether it is Python's string or NumPy's."""
    return repr(constant.item() if isinstance(constant, np.generic) else constant)


def check_reducible(value: Any, op: ReduceOp) -> None:
    """Unlike tensors, scalars may change type, so integers have a mean, and bools a sum."""
    if (dtype := dtype_of_number(value)).kind in ("complex", "opaque"):
        checked_op(op, dtype)


def as_array(values: Sequence[Any]) -> NDArray[Any]:
    """One value from each rank, in the dtype that holds them all."""
    try:
        # A record stands for its dtype, and a Python integer of any size for a small one.
        kinds = (
            each.dtype if isinstance(each, np.generic) else 0 if type(each) is int else each
            for each in values
        )
        return np.array(list(values), np.result_type(*kinds))
    except (OverflowError, TypeError) as error:
        raise _no_common_type(values, error) from None


def _no_common_type(values: Sequence[Any], error: Exception) -> UsageError:
    """Every rank has the same values, so all raise it."""
    return UsageError(f"the scalars {list(values)} have no common type: {error}")


def reduce(values: Sequence[Any], op: ReduceOp) -> Any:
    """Combine one value from each rank, in the type that holds them all. Python's integers stay exact."""
    try:
        if op is ReduceOp.SUM and set(map(type, values)) in ({int}, {float}):  # the usual case, at once
            return functools.reduce(operator.add, values)
        if any(isinstance(value, np.generic) for value in values):
            return _reduce_numpy(values, op)
        return _reduce_python(values, op)
    except (OverflowError, TypeError) as error:
        raise _no_common_type(values, error) from None


def best_and_rank(values: Sequence[Any], op: ReduceOp) -> tuple[Any, int]:
    """The minimum or the maximum, and the first rank that has it. Any NaN is that."""
    nans = [rank for rank, value in enumerate(values) if value != value]
    return reduce(values, op), nans[0] if nans else values.index((min if op is ReduceOp.MIN else max)(values))


def _reduce_python(values: Sequence[Any], op: ReduceOp) -> Any:
    kind = next(k for k in (complex, float, int) if any(isinstance(value, k) for value in values))
    if op in (ReduceOp.MIN, ReduceOp.MAX):
        if any(value != value for value in values):
            return math.nan
        best = min(values) if op is ReduceOp.MIN else max(values)
        return best if all(isinstance(value, bool) for value in values) else kind(best)
    total = functools.reduce(operator.mul if op is ReduceOp.PROD else operator.add, map(kind, values))
    return total / len(values) if op is ReduceOp.MEAN else total


def widened(dtype: DType, op: ReduceOp | None) -> DType:
    """The dtype of a result: the mean of integers is a float, and the sum of bools is a count."""
    if op is ReduceOp.MEAN and dtype.kind in ("int", "bool"):
        return DTYPES["float64"]
    return DTYPES["int64"] if dtype.kind == "bool" and op in (ReduceOp.SUM, ReduceOp.PROD) else dtype


def _reduce_numpy(values: Sequence[Any], op: ReduceOp) -> Any:
    dtype = widened(dtype_of(np.result_type(*values)), op)
    inputs = [np.array([value], dtype.numpy) for value in values]
    reduce_into(inputs[0], inputs, dtype, op, len(values) if op is ReduceOp.MEAN else 1)
    return inputs[0][0]


class Carrier(NamedTuple):
    """How the fast path gets the result of `reduce`, if all ranks' values have one type: as a tensor's."""

    dtype: DType
    python_type: type | None  # what the result is turned into; None leaves it a NumPy scalar
    largest_integer: int  # past this a Python integer might not stay exact


def carrier_for(value: Any, op: ReduceOp | None, size: int) -> Carrier | None:
    """For values of this one's type. `op` is None in a broadcast."""
    if isinstance(value, np.generic):
        dtype = dtype_of(value.dtype)
        return None if dtype.kind == "opaque" else Carrier(widened(dtype, op), None, 0)
    if type(value) is int and op is ReduceOp.PROD:
        return None
    dtype = widened(dtype_of(np.dtype(type(value))), op)
    exact = 2**53 if dtype.kind == "float" else 2**63 - 1
    return Carrier(dtype, {"float": float, "int": int, "bool": bool}[dtype.kind], exact // size)
