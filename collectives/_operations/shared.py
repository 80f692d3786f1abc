"""shared_zeros."""

from math import prod
from typing import Any

import numpy as np

from collectives.comm._api.base import DTYPES, Communicator, DType, UsageError, checked_int, dtype_of
from collectives.comm._api.group import DTYPE, SHAPE, Backend, WorkItem, WorkQueue, group_of

from .header import MOST_DIMENSIONS
from .runner import collective


def shared_zeros(comm: Communicator, shape: Any, dtype: Any) -> Any:
    """Collective: this rank's own zeros, placed so that `all_reduce` on one host needs no copy.

    A torch dtype gives a tensor. The memory stays valid after the communicator closes.
    """
    return collective("shared_zeros", False, _shared_zeros, comm, shape, dtype)


def _resolve(dtype: Any) -> DType:
    if isinstance(dtype, str) and dtype in DTYPES:
        return DTYPES[dtype]
    try:
        return dtype_of(np.dtype(dtype))
    except TypeError as error:
        raise UsageError(f"dtype must be a NumPy or torch dtype, not {dtype!r}") from error


def _shared_zeros(comm: Communicator, queue: WorkQueue, shape: Any, dtype: Any) -> WorkItem:
    for_torch = type(dtype).__module__ == "torch"
    if for_torch:
        from collectives._arrays import torch_common
    ours = torch_common.dtype_of_torch(dtype) if for_torch else _resolve(dtype)
    lengths = tuple(checked_int("each length", n, 0) for n in (shape if np.iterable(shape) else [shape]))
    nbytes = prod(lengths) * ours.itemsize
    if len(lengths) > MOST_DIMENSIONS or nbytes >= 1 << 47:
        raise UsageError(f"no array can have the shape {lengths}")

    def run(piggybacks: list[bytes]) -> Any:
        memory = group_of(comm).engines.shared_bytes(nbytes) if isinstance(comm, Backend) else None
        array = np.zeros(lengths, ours.numpy) if memory is None else memory.view(ours.numpy).reshape(lengths)
        return torch_common.from_array(array) if for_torch else array

    return WorkItem({DTYPE: ours.name, SHAPE: lengths}, run)
