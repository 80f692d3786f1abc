"""shared_zeros and host_array."""

import sys
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from collectives.comm._api.backends import SharingError
from collectives.comm._api.base import (
    DTYPES,
    Bytes,
    Communicator,
    DType,
    UsageError,
    checked_int,
    dtype_of,
    in_call,
)
from collectives.comm._api.group import DTYPE, SHAPE, Backend, WorkItem, WorkQueue, group_of

from .header import MOST_DIMENSIONS
from .runner import collective


def shared_zeros(comm: Communicator, shape: Any, dtype: Any) -> Any:
    """Collective: this rank's own zeros, placed so that `all_reduce` on one host needs no copy.

    A torch dtype gives a tensor. The memory stays valid after the communicator closes.
    """
    return collective("shared_zeros", False, _shared_zeros, comm, shape, dtype)


def host_array(comm: Communicator, shape: Any, dtype: Any) -> Any:
    """Collective: one zeroed array for each host, which all its ranks see. A barrier orders writes and reads.

    A torch dtype gives a tensor. The memory stays valid after the communicator closes, and is freed with the
    host's last view of it. If some host's ranks cannot share it, all ranks get a UsageError.
    """
    return collective("host_array", False, _host_array, comm, shape, dtype)


def _resolve(dtype: Any) -> DType:
    if isinstance(dtype, str) and dtype in DTYPES:
        return DTYPES[dtype]
    try:
        return dtype_of(np.dtype(dtype))
    except TypeError as error:
        raise UsageError(f"dtype must be a NumPy or torch dtype, not {dtype!r}") from error


def _shared_zeros(comm: Communicator, queue: WorkQueue, shape: Any, dtype: Any) -> WorkItem:
    def allocate(nbytes: int) -> Bytes | None:
        return group_of(comm).engines.shared_bytes(nbytes) if isinstance(comm, Backend) else None

    return _zeros(shape, dtype, allocate)


def _host_array(comm: Communicator, queue: WorkQueue, shape: Any, dtype: Any) -> WorkItem:
    if comm.size > 1 and not isinstance(comm, Backend):
        raise UsageError(
            "this needs a built-in communicator, because the `Communicator` protocol cannot share memory"
        )

    def allocate(nbytes: int) -> Bytes | None:
        try:
            return group_of(comm).engines.host_bytes(nbytes) if isinstance(comm, Backend) else None
        except SharingError as error:
            problem = f"cannot share a {nbytes:,}-byte array: {error}"
            raise in_call("host_array", UsageError(problem)) from None

    return _zeros(shape, dtype, allocate)


def _zeros(shape: Any, dtype: Any, allocate: Callable[[int], Bytes | None]) -> WorkItem:
    """An array in the memory that `allocate` gives, or in private memory if that is None."""
    for_torch = type(dtype).__module__ == "torch"
    if for_torch:
        from collectives._arrays import torch_common
    ours = torch_common.dtype_of_torch(dtype) if for_torch else _resolve(dtype)
    lengths = tuple(checked_int("each length", n, 0) for n in (shape if np.iterable(shape) else [shape]))
    nbytes = prod(lengths) * ours.itemsize
    is_too_long = nbytes >= 1 << 47 or prod(filter(None, [*lengths, ours.itemsize])) > sys.maxsize
    if len(lengths) > MOST_DIMENSIONS or is_too_long:
        raise UsageError(f"no array can have the shape {lengths}")

    def run(piggybacks: list[bytes]) -> Any:
        memory = allocate(nbytes) if nbytes else None
        array = np.zeros(lengths, ours.numpy) if memory is None else np.ndarray(lengths, ours.numpy, memory)
        return torch_common.from_array(array) if for_torch else array

    return WorkItem({DTYPE: ours.name, SHAPE: lengths}, run)
