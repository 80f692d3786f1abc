"""The arithmetic of every host reduction: the C kernels, or the same bits from NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .dtypes import OP_CODES, DType, ReduceOp
from .extension import HAVE_CORE, core

_UFUNCS: dict[ReduceOp, np.ufunc] = {
    ReduceOp.SUM: np.add,
    ReduceOp.MEAN: np.add,
    ReduceOp.PROD: np.multiply,
    ReduceOp.MIN: np.minimum,
    ReduceOp.MAX: np.maximum,
}
_PIECE = 1 << 16  # elements; bounds NumPy's temporaries


def reduce_into(out: NDArray[Any], inputs: list[Any], dtype: DType, op: ReduceOp, divisor: int = 1) -> None:
    """Set `out` to (inputs[0] op inputs[1] op ...) / divisor, left to right, rounding narrow floats once.

    `out` is flat and dense, and may be one of the inputs. Each input is an array like it, or its bytes.
    """
    if HAVE_CORE and len(inputs) <= core.MOST_INPUTS:
        core.reduce(out, inputs, dtype.id, OP_CODES[op], divisor)
    else:
        reduce_with_numpy(out, inputs, dtype, op, divisor)


def reduce_with_numpy(out: NDArray[Any], inputs: list[Any], dtype: DType, op: ReduceOp, divisor: int) -> None:
    arrays = [np.frombuffer(item, dtype.numpy) for item in inputs]
    wide = np.float32 if dtype.narrow else dtype.numpy
    with np.errstate(all="ignore"):
        for at in range(0, len(out), _PIECE):
            total = arrays[0][at : at + _PIECE].astype(wide)
            for array in arrays[1:]:
                piece = array[at : at + _PIECE].astype(wide, copy=False)
                if dtype.kind == "complex" and op is ReduceOp.PROD:
                    _multiply_unfused(total, piece)
                else:
                    _UFUNCS[op](total, piece, out=total)
            if divisor != 1:
                parts = total.view(total.real.dtype)
                parts /= divisor
            out[at : at + _PIECE] = total


def _multiply_unfused(a: NDArray[Any], b: NDArray[Any]) -> None:
    """NumPy's own complex product uses fused multiply-add on some CPUs only."""
    a.real, a.imag = a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real
