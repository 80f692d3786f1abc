"""The 17 numeric dtypes, the opaque ones, the 5 reductions of the engines, and which go together."""

from enum import StrEnum
from functools import cache, cached_property
from importlib import import_module
from itertools import count
from typing import Any, Literal

import numpy as np

from . import descriptions
from .errors import UsageError

Kind = Literal["float", "int", "bool", "complex", "opaque"]


class DType:
    """An element type. There is one object for each, so compare them with `is`."""

    has_gaps = False
    description = ""

    def __init__(self, name: str, id: int, itemsize: int, kind: Kind):
        self.name, self.id, self.itemsize, self.kind = name, id, itemsize, kind
        self.narrow = kind == "float" and itemsize < 4  # accumulates in float32
        self.carrier: DType = self  # the dtype of the buffers that hold such elements

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        library = np if hasattr(np, self.name) else import_module("ml_dtypes")
        scalar_type: type[np.generic] = getattr(library, self.name)
        return np.dtype(scalar_type)

    def __repr__(self) -> str:
        return self.name


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float64", 0, 8, "float"),
        DType("float32", 1, 4, "float"),
        DType("float16", 2, 2, "float"),
        DType("bfloat16", 3, 2, "float"),
        DType("float8_e4m3fn", 4, 1, "float"),
        DType("float8_e5m2", 5, 1, "float"),
        *(DType(f"int{64 >> i}", 10 + i, 8 >> i, "int") for i in range(4)),
        *(DType(f"uint{64 >> i}", 20 + i, 8 >> i, "int") for i in range(4)),
        DType("bool", 30, 1, "bool"),
        DType("complex64", 40, 8, "complex"),
        DType("complex128", 41, 16, "complex"),
    )
}
FLOAT32, UINT8 = DTYPES["float32"], DTYPES["uint8"]
OPAQUE_ID = 50

#: For the C core: the number of each opaque dtype that has been met. It is odd if the dtype has gaps.
OPAQUE_NUMBERS: dict[np.dtype[Any], int] = {}
_serials = count(1)


class OpaqueDType(DType):
    """Any other NumPy dtype that holds no objects, such as a record's. Back ends see only its bytes."""

    def __init__(self, name: str, native: np.dtype[Any]) -> None:
        super().__init__(name, OPAQUE_ID, native.itemsize, "opaque")
        self._native, self.carrier = native, UINT8
        self.description, self.has_gaps = descriptions.describe(native), descriptions.has_gaps(native)
        self.number = 2 * next(_serials) + self.has_gaps

    @property
    def numpy(self) -> np.dtype[Any]:
        """A copy, because a user can rename the fields of an array's dtype."""
        return self._native.newbyteorder("=")


_opaque: dict[str, OpaqueDType] = {}


def dtype_named(name: str) -> DType:
    if name not in DTYPES:
        raise UsageError(f"dtype {name} is not supported; convert to one of {', '.join(DTYPES)}")
    return DTYPES[name]


@cache
def dtype_of(numpy_dtype: np.dtype[Any]) -> DType:
    """Our dtype for NumPy's, in either byte order."""
    if numpy_dtype.name in DTYPES:
        return DTYPES[numpy_dtype.name]
    if numpy_dtype.hasobject:
        raise UsageError(
            f"dtype {numpy_dtype} holds references to Python's memory, which mean nothing to another rank. "
            "Convert the array, or use the calls for objects"
        )
    if not numpy_dtype.itemsize or numpy_dtype.subdtype:
        raise UsageError(f"dtype {numpy_dtype} is not supported, because it is no array's element")
    native = numpy_dtype.newbyteorder("=")
    name = descriptions.common_name(native)
    dtype = _opaque.setdefault(name, OpaqueDType(name, native))
    if native == numpy_dtype:
        OPAQUE_NUMBERS[numpy_dtype] = dtype.number
    return dtype


class ReduceOp(StrEnum):
    """How values combine. Every call also takes the plain string."""

    SUM = "sum"
    PROD = "prod"
    MIN = "min"
    MAX = "max"
    MEAN = "mean"


OP_CODES: dict[str, int] = {op: code for code, op in enumerate(ReduceOp)}
_OPS: dict[str, ReduceOp] = {op: op for op in ReduceOp}
_USE_LOGIC = 'use "max" for or and "min" for and, or convert to an integer dtype'
_REFUSED = {
    ("bool", ReduceOp.SUM): _USE_LOGIC,
    ("bool", ReduceOp.PROD): _USE_LOGIC,
    ("bool", ReduceOp.MEAN): "convert to a float dtype",
    ("int", ReduceOp.MEAN): 'convert to a float dtype, or use "sum" and divide',
    ("complex", ReduceOp.MIN): "complex numbers have no order",
    ("complex", ReduceOp.MAX): "complex numbers have no order",
    **{("opaque", op): "pass a function as the op, or reduce a field or a numeric view" for op in ReduceOp},
}


def checked_op(op: object, dtype: DType | None = None) -> ReduceOp:
    """The ReduceOp that `op` names, if it is defined for `dtype`."""
    if not isinstance(op, str) or op not in _OPS:
        raise UsageError(f"op must be one of {', '.join(_OPS)}, not {op!r}")
    known = _OPS[op]
    if dtype is not None and (dtype.kind, known) in _REFUSED:
        raise UsageError(f'op "{op}" is not defined for {dtype} tensors: {_REFUSED[dtype.kind, known]}')
    return known
