"""The fast path for calls that are not plain exchanges along axis 0, but can be put as one.

Each function takes only the usual case, and otherwise returns `DECLINED`. The call then takes the general
path, which raises every error. A rank's `form`, a text, stands for all that the ranks must agree on besides
the dtype and the shape.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from collectives._arrays import wrap
from collectives.comm._api.base import Communicator, ReduceOp
from collectives.comm._api.group import DTYPE, Pattern, WorkItem, WorkQueue, queue_of

from .outs import checked_out
from .recipes import DECLINED, fast_path_of
from .rows import Shape, with_length

_OPS: dict[Any, ReduceOp] = {op: op for op in ReduceOp}


def _exchange(call: str) -> Callable[..., Any]:
    """A join along axis 0 that counts as `call`."""

    def check(comm: Communicator, queue: WorkQueue, x: Any, form: str, out: Any) -> WorkItem:
        source = wrap(x)
        if out is not None:
            checked_out(out, source, out.shape)
        pattern = Pattern(source.dtype, is_cut=call == "all_to_all")
        return WorkItem({DTYPE: source.dtype.name, "the form": form}, list, pattern=pattern)

    @fast_path_of(call, check)
    def exchange(comm: Communicator, x: Any, form: str, out: Any = None) -> Any:
        return DECLINED

    return exchange


_EXCHANGES = {
    call: _exchange(call) for call in ("all_gather", "gather", "all_to_all", "all_reduce", "reduce", "scan")
}


# Numbers. If all ranks' have one type, they are gathered as an array.


def gather_number(comm: Communicator, call: str, x: Any, root: Any = 0, detail: object = "") -> Any:
    """All ranks' numbers as an array, on every rank."""
    if not (queue_of(comm, call).is_fast_path_free and type(root) is int and 0 <= root < comm.size):
        return DECLINED
    if (mine := np.array(x)).dtype.kind in "uO":  # an integer that int64 cannot hold
        return DECLINED
    return _EXCHANGES[call](comm, mine, f"{isinstance(x, np.generic)} {root} {detail}")


def fold_number(
    comm: Communicator,
    call: str,
    x: Any,
    op: Any,
    fold: Callable[[list[Any], ReduceOp], Any],
    root: Any = 0,
    exclusive: bool = False,
) -> Any:
    """`fold(all ranks' numbers, op)`."""
    if not (isinstance(op, str) and op in _OPS):
        return DECLINED
    numbers = DECLINED
    try:
        if (numbers := gather_number(comm, call, x, root, op + " exclusive" * exclusive)) is DECLINED:
            return DECLINED
        return fold(list(numbers) if isinstance(x, np.generic) else numbers.tolist(), _OPS[op])
    except BaseException as error:
        if numbers is not DECLINED:  # the call is made, so repeating it would put the ranks out of step
            queue_of(comm).fail(error)
        raise


# Other axes. If all parts are equally long, an array can be seen as a stack of them.


class _Stacking(NamedTuple):
    """`x.reshape(shape).transpose(axes)` is a view in which item r is the part that belongs to rank r."""

    shape: Shape
    axes: Shape

    @staticmethod
    def of(shape: Shape, axis: int, parts: int) -> "_Stacking":
        split = (*shape[:axis], parts, shape[axis] // parts, *shape[axis + 1 :])
        return _Stacking(split, (axis, *range(axis), *range(axis + 1, len(split))))


@lru_cache(maxsize=256)
def _plan(
    shape: Shape, split_axis: int, axis: int, parts: int, size: int
) -> tuple[_Stacking, _Stacking, Shape, str] | None:
    """How x and the result are stacked, the result's shape, and the form."""
    ndim = len(shape)
    if not (-ndim <= split_axis < ndim and -ndim <= axis < ndim) or shape[split_axis] % parts:
        return None
    split_axis, axis = split_axis % ndim, axis % ndim
    part = with_length(shape, split_axis, shape[split_axis] // parts)
    joined = with_length(part, axis, part[axis] * size)
    form = f"cut along {split_axis}, joined along {axis}"
    return _Stacking.of(shape, split_axis, parts), _Stacking.of(joined, axis, size), joined, form


def join(comm: Communicator, call: str, x: Any, out: Any, split_axis: Any, axis: Any) -> Any:
    """all_to_all, or all_gather."""
    are_usual = type(x) is np.ndarray and type(split_axis) is type(axis) is int
    if not (are_usual and queue_of(comm, call).is_fast_path_free):
        return DECLINED
    if not (plan := _plan(x.shape, split_axis, axis, comm.size if call == "all_to_all" else 1, comm.size)):
        return DECLINED
    parts, places, shape, form = plan
    result = np.empty(shape, x.dtype) if out is None else out
    if type(result) is not np.ndarray or result.shape != shape:
        return DECLINED
    source = x.reshape(parts.shape).transpose(parts.axes)
    target = result.reshape(places.shape).transpose(places.axes)
    return DECLINED if _EXCHANGES[call](comm, source, form, target) is DECLINED else result
