"""The fast path for joins along other axes than the first.

If all parts are equally long, a NumPy array can be seen as a stack of them, and the call is then one along
axis 0. Each function returns None if the call must take the general path, which raises every error.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from collectives._arrays import wrap
from collectives.comm._api.base import Communicator
from collectives.comm._api.group import DTYPE, Pattern, WorkItem, WorkQueue, queue_of

from .outs import checked_out
from .recipes import fast_path_of
from .rows import with_length


def all_gather(comm: Communicator, x: Any, out: Any, axis: Any) -> NDArray[Any] | None:
    if not _applies(comm, "all_gather", x, axis):
        return None
    return _join(_all_gather_stacks, comm, x[None], out, 0, axis % x.ndim)


def all_to_all(
    comm: Communicator, x: Any, out: Any, split_axis: Any, concat_axis: Any
) -> NDArray[Any] | None:
    if not _applies(comm, "all_to_all", x, split_axis, concat_axis) or x.shape[split_axis] % comm.size:
        return None
    split_axis, concat_axis = split_axis % x.ndim, concat_axis % x.ndim
    return _join(_all_to_all_stacks, comm, _stack(x, split_axis, comm.size), out, split_axis, concat_axis)


def _applies(comm: Communicator, call: str, x: Any, *axes: Any) -> bool:
    if type(x) is not np.ndarray or not queue_of(comm, call).is_fast_path_free:
        return False
    return all(type(axis) is int and -x.ndim <= axis < x.ndim for axis in axes)


def _stack(x: NDArray[Any], axis: int, size: int) -> NDArray[Any]:
    """A view in which item r is the part that belongs to rank r."""
    shape = x.shape
    parts = x.reshape(*shape[:axis], size, shape[axis] // size, *shape[axis + 1 :])
    return parts.transpose(axis, *range(axis), *range(axis + 1, parts.ndim))


def _join(
    exchange: Any, comm: Communicator, parts: NDArray[Any], out: Any, split_axis: int, axis: int
) -> NDArray[Any] | None:
    part = parts.shape[1:]
    shape = with_length(part, axis, part[axis] * comm.size)
    result = np.empty(shape, parts.dtype) if out is None else out
    if type(result) is not np.ndarray or result.shape != shape:
        return None
    joined = exchange(comm, parts, _stack(result, axis, comm.size), split_axis, axis)
    return None if joined is None else result


def _item(x: Any, out: Any, split_axis: int, axis: int, is_cut: bool) -> WorkItem:
    source = wrap(x)
    checked_out(out, source, out.shape)
    signature = {DTYPE: source.dtype.name, "the axes of stacks": (split_axis, axis)}
    return WorkItem(signature, list, pattern=Pattern(source.dtype, is_cut=is_cut))


def _check_all_gather(comm: Any, queue: WorkQueue, x: Any, out: Any, split_axis: int, axis: int) -> WorkItem:
    return _item(x, out, split_axis, axis, is_cut=False)


def _check_all_to_all(comm: Any, queue: WorkQueue, x: Any, out: Any, split_axis: int, axis: int) -> WorkItem:
    return _item(x, out, split_axis, axis, is_cut=True)


@fast_path_of("all_gather", _check_all_gather)
def _all_gather_stacks(comm: Communicator, x: Any, out: Any, split_axis: int, axis: int) -> Any:
    return None


@fast_path_of("all_to_all", _check_all_to_all)
def _all_to_all_stacks(comm: Communicator, x: Any, out: Any, split_axis: int, axis: int) -> Any:
    return None
