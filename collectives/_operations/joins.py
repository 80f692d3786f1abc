"""What all_gather, gather and all_to_all have in common: a rank joins one part from each rank."""

import marshal
import pickle
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from collectives._arrays import is_tensor, wrap
from collectives._arrays.host import buffer_of, elements_of
from collectives._arrays.tensor import Tensor
from collectives.comm._api.base import Buffer, Communicator, DType, UsageError, dtype_of, host_scratch
from collectives.comm._api.group import COUNTS, NOTHING, Pattern, Signature, WorkItem, WorkQueue, move, only

from . import scalars
from .leaf_by_leaf import leaf_by_leaf
from .outs import check_all_outs, checked_out, form_of, writable_out
from .placement import DEVICE, apart_from, everywhere, placement
from .rows import (
    AXIS,
    Shape,
    checked_axis,
    copy_parts,
    cut_rows,
    elements,
    lies_in_order,
    read_parts,
    with_length,
)


class Join(NamedTuple):
    """A call's options. `root` and `algorithm` have been checked."""

    axis: Any
    return_counts: bool
    root: int | None = None  # None gives every rank a result
    pad: Any = None
    algorithm: str | None = None
    is_cut: bool = False  # a rank's part for another is not its whole tensor, but a cut by the next two
    split_axis: Any = 0
    counts: Any = None


def prepare(comm: Communicator, queue: WorkQueue, x: Any, out: Any, join: Join) -> WorkItem:
    lengths = set()

    def prepare_leaf(leaf: Any, out: Any) -> WorkItem:
        if not (is_tensor(leaf) or join.is_cut):
            lengths.add(1)
            return _of_numbers(comm, queue, leaf, out, join)
        source = wrap(leaf)
        axis = checked_axis("concat_axis" if join.is_cut else "axis", join.axis, len(source.shape))
        lengths.add(source.shape[axis] if source.shape else 1)
        return _of_tensors(comm, queue, source, out, join, axis)

    def common_counts(counts: dict[str, Any]) -> Any:
        return next(iter(counts.values()), [0] * comm.size)

    item = leaf_by_leaf(
        prepare_leaf,
        x,
        out,
        {"the algorithm": join.algorithm} if join.root is None else {"the root": join.root},
        gets_result=join.root in (None, comm.rank),
        join_seconds=common_counts if join.return_counts else None,
    )
    if join.return_counts and len(lengths) > 1:
        raise UsageError(f"return_counts gives one list, but the leaves of x have {sorted(lengths)} rows")
    return item


def _of_tensors(
    comm: Communicator, queue: WorkQueue, source: Tensor, out: Any, join: Join, axis: int
) -> WorkItem:
    source.check_detached()
    own, root = source.shape or (1,), join.root
    pad = None if join.pad is None else _checked_pad(join.pad, source.dtype)
    agreed = result = with_length(own, axis, "*") if pad is None else ("*",) * len(own)
    signature: Signature = {AXIS: axis, "the padding": None if pad is None else str(pad)}
    split_axis, cuts = 0, None
    if join.is_cut:
        split_axis = checked_axis("split_axis", join.split_axis, len(own))
        cuts = cut_rows(source, join.counts, comm.size, split_axis)
        signature = {"split_axis": split_axis, "concat_axis": axis}
    signature |= source.signature(agreed)
    if cuts and split_axis != axis:  # the parts that a rank joins must be equally long along split_axis
        signature[COUNTS], result = tuple(cuts), with_length(agreed, split_axis, cuts[comm.rank])
    given = None if out is None else checked_out(out, source, result)
    pattern = Pattern(source.dtype, receiver=root, is_cut=join.is_cut)

    def run(piggybacks: list[bytes]) -> Any:
        told = [marshal.loads(piggyback[1:]) for piggyback in piggybacks]

        def parts_for(rank: int) -> list[Shape]:
            return [with_length(shape, split_axis, cuts[rank]) if cuts else shape for shape, cuts, _ in told]

        outs = [form for *_, form in told]
        check_all_outs(comm, queue, outs, lambda rank: (source.dtype.name, _joined(parts_for(rank), axis)))
        on_device, shapes = everywhere(piggybacks, DEVICE), parts_for(comm.rank)
        data = read_parts(source, cuts, split_axis, on_device) if cuts else source.read(on_device)
        sent = elements(source, cuts, split_axis) if cuts else only(root or 0, data.count, comm.size)
        if root not in (None, comm.rank):
            move(comm, pattern, data, NOTHING, sent, [0] * comm.size)
            return (None, None) if join.return_counts else None

        target = given or source.new(_joined(shapes, axis))
        whole, received = target.reserve(on_device), [prod(shape) * source.width for shape in shapes]
        is_direct = lies_in_order(target.shape, axis) and sum(received) == whole.count
        flat = whole if is_direct else whole.scratch(sum(received))
        if root is None and not cuts:
            item.nbytes = flat.nbytes
            comm.all_gather(
                apart_from(flat, data, sum(received[: comm.rank])), flat, received, join.algorithm
            )
        else:
            move(comm, pattern, apart_from(flat, data), flat, sent, received)
        if pad is not None and flat.count < whole.count:
            _fill(whole, pad, source.dtype)
        if not is_direct:
            copy_parts(target, whole, flat, shapes, axis, joins=True)
        target.commit(whole)
        return (target.source, [shape[axis] for shape in shapes]) if join.return_counts else target.source

    piggyback = placement(queue, source, given or source) + marshal.dumps((own, cuts, form_of(given)))
    is_plain = not (axis or split_axis or join.algorithm) and pad is None
    item = WorkItem(signature, run, piggyback, source.nbytes, pattern=pattern if is_plain else None)
    return item


def _joined(shapes: list[Shape], axis: int) -> Shape:
    longest = tuple(map(max, zip(*shapes, strict=True)))
    return with_length(longest, axis, sum(shape[axis] for shape in shapes))


def _checked_pad(value: Any, dtype: DType) -> NDArray[Any]:
    try:
        with np.errstate(invalid="raise"):
            pad = np.array(value, dtype.numpy)
    except (TypeError, ValueError, ArithmeticError):
        pad = None
    if pad is None or pad.ndim or (pad.dtype.kind in "iubSU" and pad.item() != value):
        raise UsageError(f"pad must be one value that {dtype} can hold, not {value!r}")
    return pad


def _fill(buffer: Buffer, value: NDArray[Any], dtype: DType) -> None:
    on_host = buffer if buffer.device == "cpu" else host_scratch(buffer.count, buffer.dtype)
    elements_of(on_host, dtype)[...] = value
    buffer.assign(on_host)


def _of_numbers(comm: Communicator, queue: WorkQueue, number: Any, out: Any, join: Join) -> WorkItem:
    """Each rank's number is one row of a NumPy array, whose dtype holds them all."""
    checked_axis("axis", join.axis, 0)
    given = None if out is None else writable_out(out)

    def run(piggybacks: list[bytes]) -> Any:
        queue.counters.took(queue.inline_path)
        numbers, outs = zip(*map(pickle.loads, piggybacks), strict=True)
        result = scalars.as_array(numbers)
        check_all_outs(comm, queue, outs, lambda rank: (dtype_of(result.dtype).name, result.shape))
        if join.root not in (None, comm.rank):
            return (None, None) if join.return_counts else None
        if given:
            given.commit(buffer_of(result))
            result = given.source
        return (result, [1] * comm.size) if join.return_counts else result

    return WorkItem({"x": scalars.A_SCALAR}, run, pickle.dumps((number, form_of(given))))
