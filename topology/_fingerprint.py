"""A digest of a topology's content, whatever form its matrices are kept in."""

from __future__ import annotations

import hashlib
import json
from typing import TYPE_CHECKING

import numpy as np

from ._matrices import common_value, rows_of

if TYPE_CHECKING:
    from ._links import Tables
    from ._matrices import Matrix


def fingerprint(tables: Tables) -> str:
    """Equal for a topology and its saved copy."""
    state = hashlib.sha256(json.dumps(tables.places).encode())
    known: dict[int, bytes] = {}
    for links in (tables.between, *tables.within):
        if id(links) not in known:
            known[id(links)] = b"".join(map(_digest, links))
        state.update(known[id(links)])
    return state.hexdigest()[:32]


def _digest(matrix: Matrix) -> bytes:
    state, common = hashlib.sha256(), common_value(matrix)
    for values in rows_of(matrix) if common is None else [common]:
        state.update((np.asarray(values, "<f8") + 0.0).tobytes())  # adding 0 turns -0 into 0
    return state.digest()
