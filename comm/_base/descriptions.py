"""A NumPy dtype as text, and back: records, strings, datetimes and the like."""

from ast import literal_eval
from typing import Any

import numpy as np


def describe(dtype: np.dtype[Any]) -> str:
    """A Python literal. NumPy's own `descr` cannot tell of fields that overlap or are out of order."""
    return repr(_plain(dtype, True))


def described(text: str) -> np.dtype[Any]:
    import ml_dtypes  # noqa: F401 (gives NumPy the names of its dtypes)

    try:
        plain = literal_eval(text)
    except SystemError:  # Python 3.11's parser can raise it when two threads parse at once
        plain = literal_eval(text)
    dtype: np.dtype[Any] = np.dtype(plain)
    return dtype


def common_name(dtype: np.dtype[Any]) -> str:
    """The same for all dtypes that are equal, however they were spelt."""
    return str(np.dtype(_plain(dtype, False)))


def _plain(dtype: np.dtype[Any], keeps_align: bool) -> Any:
    if dtype.subdtype:
        return _plain(dtype.base, keeps_align), dtype.shape
    if dtype.names is None or dtype.fields is None:
        return dtype.name if dtype.type.__module__ == "ml_dtypes" else dtype.str
    fields = [dtype.fields[name] for name in dtype.names]
    record = {
        "names": list(map(str, dtype.names)),
        "formats": [_plain(field[0], keeps_align) for field in fields],
        "offsets": [field[1] for field in fields],
        "itemsize": dtype.itemsize,
    }
    if any(len(field) > 2 for field in fields):
        record["titles"] = [field[-1] if len(field) > 2 else None for field in fields]
    return record | {"aligned": True} if keeps_align and dtype.isalignedstruct else record


def has_gaps(dtype: np.dtype[Any]) -> bool:
    """Whether some of an element's bytes belong to no field. In `records[["x"]]` they hold other fields."""
    if (fields := dtype.base.fields) is None:
        return False
    end = 0
    for inner, offset, *_ in sorted(fields.values(), key=lambda field: field[1]):
        if offset > end or has_gaps(inner):
            return True
        end = max(end, offset + inner.itemsize)
    return end < dtype.base.itemsize
