"""What `op=` may be. The engines have the five `ReduceOp`s, and any other op is a function."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from collectives._arrays.tensor import Tensor
from collectives.comm._api.base import OP_CODES, DType, ReduceOp, UsageError, checked_op

OpLike: TypeAlias = ReduceOp | str | Callable[[Any, Any], Any]


class Function(NamedTuple):
    name: str  # what ranks must agree on
    combine: Callable[[Any, Any], Any]
    is_users: bool

    def __str__(self) -> str:
        return self.name


Op: TypeAlias = ReduceOp | Function

_BITWISE = {
    name: Function(name, ufunc, False)
    for name, ufunc in (("band", np.bitwise_and), ("bor", np.bitwise_or), ("bxor", np.bitwise_xor))
}


def checked(op: Any) -> Op:
    if isinstance(op, str) and (op in OP_CODES or op in _BITWISE):
        return _BITWISE.get(op) or checked_op(op)
    if type(op).__module__.startswith("mpi4py") or not callable(op):  # mpi4py's ops can be called too
        raise UsageError(f"op must be one of {', '.join([*OP_CODES, *_BITWISE])} or a function, not {op!r}")
    named = getattr(op, "func", op)  # of a `functools.partial`
    return Function(f"the function {getattr(named, '__name__', type(named).__name__)}", op, True)


def check_tensor(op: Op, tensor: Tensor) -> None:
    if isinstance(op, ReduceOp):
        tensor.checked_op(op)
    else:
        check_dtype(op, tensor.dtype)


def check_dtype(op: Function, dtype: DType) -> None:
    if not op.is_users and dtype.kind not in ("int", "bool"):
        raise UsageError(
            f'op "{op}" is not defined for {dtype}: only integers and bools have bits to combine'
        )


def identity(op: Op, dtype: DType) -> NDArray[Any] | None:
    """The value that changes no other, if the op is known to have one."""
    value: Any
    if isinstance(op, Function):
        value = op.combine.identity if isinstance(op.combine, np.ufunc) and dtype.kind != "opaque" else None
    elif op in (ReduceOp.MIN, ReduceOp.MAX):
        value = _limits(dtype)[op is ReduceOp.MIN]
    else:
        value = {ReduceOp.SUM: 0, ReduceOp.PROD: 1}.get(op)
    return None if value is None else np.array(value).astype(dtype.numpy)


def _limits(dtype: DType) -> tuple[Any, Any]:
    if dtype.kind == "int":
        return np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    if dtype.kind == "bool":
        return False, True
    largest = 448 if dtype.name == "float8_e4m3fn" else math.inf  # that one has no infinity
    return -largest, largest
