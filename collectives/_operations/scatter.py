"""scatter. The other ranks learn all about the root's `x` from its piggyback."""

import marshal
from collections.abc import Sequence
from typing import Any

from collectives._arrays import current_streams, is_tensor
from collectives._arrays.tensor import Tensor
from collectives.comm._api.base import Communicator, DistributedError, UsageError, checked_int, checked_rank
from collectives.comm._api.group import NOTHING, Pattern, WorkItem, WorkQueue, move, only

from . import pickling
from .containers import filled, frame_of, is_constant, leaves_of, tensors_among
from .header import Header, device_of
from .outs import Form, check_all_outs, form_of
from .placement import DEVICE, apart_from, everywhere, placement
from .recipes import with_fast_path
from .rows import AXIS, checked_axis, cut_rows, elements, read_parts, with_length
from .runner import collective, raise_on_all_ranks


def scatter(
    comm: Communicator,
    x: Any,
    root: int = 0,
    *,
    out: Any = None,
    counts: Sequence[int] | None = None,
    axis: int = 0,
    async_op: bool = False,
) -> Any:
    """This rank's rows of the root's `x`: `counts[rank]` of them, or as `array_split` cuts. Only the root's
    `x` and `counts` are read."""
    return collective("scatter", async_op, _scatter, comm, x, root, out, counts, axis)


def _scatter(
    comm: Communicator, queue: WorkQueue, x: Any, root: Any, out: Any, counts: Any, axis: Any
) -> WorkItem:
    root, axis = checked_rank("root", root, comm.size), checked_int("axis", axis)
    sources, offers, frame = _offer(x, counts, axis, comm.size) if comm.rank == root else ({}, {}, b"")
    outs = {} if out is None else tensors_among(leaves_of(out, "out"))
    for path, tensor in outs.items():
        tensor.check_writable(f"out{path}")
    streams = None if sources else current_streams(device_of(comm))
    dtypes = {tensor.dtype for tensor in (*sources.values(), *outs.values())}
    pattern = Pattern(next(iter(dtypes), None), sender=root, is_cut=True)

    def run(piggybacks: list[bytes]) -> Any:
        told = [marshal.loads(piggyback[1:]) for piggyback in piggybacks]
        offers, frame, _ = told[root]
        _check_outs(comm, queue, offers, axis, [forms for *_, forms in told])
        on_device = everywhere(piggybacks, DEVICE)
        targets = {}
        for path, (packed, rows) in offers.items():
            source, header = sources.get(path), _header_for(comm.rank, packed, rows, axis)
            try:
                target = outs.get(path) or (
                    source.new(header.shape) if source else header.allocate(comm, streams)
                )
            except UsageError as error:  # the other ranks go on, so this one must give up
                raise DistributedError(f"scatter: {error}") from error
            result, data, sent = target.reserve(on_device), NOTHING, [0] * comm.size
            if source:
                own_axis = axis % len(source.shape)
                data = apart_from(result, read_parts(source, rows, own_axis, on_device))
                sent = elements(source, rows, own_axis)
            move(comm, pattern, data, result, sent, only(root, result.count, comm.size))
            target.commit(result)
            targets[path] = target.source
        return filled(pickling.loads(queue, frame, root), targets, out) if frame else targets[""]

    forms = None if out is None else {path: form_of(tensor) for path, tensor in outs.items()}
    piggyback = placement(queue, *sources.values(), *outs.values()) + marshal.dumps((offers, frame, forms))
    nbytes = sum(source.nbytes for source in sources.values())
    is_plain = len(dtypes) < 2 and not axis
    return WorkItem(
        {"the root": root, AXIS: axis}, run, piggyback, nbytes, pattern=pattern if is_plain else None
    )


#: For each of the root's tensors, by its path: its header, and the rows for each rank.
_Offers = dict[str, tuple[bytes, list[int]]]


def _offer(x: Any, counts: Any, axis: int, size: int) -> tuple[dict[str, Tensor], _Offers, bytes]:
    """The root's tensors, what it tells of them, and the pickle of their container without them."""
    leaves = leaves_of(x, "the root's x")
    for path, leaf in leaves.items():
        if not (is_tensor(leaf) or is_constant(leaf)):
            raise UsageError(
                f"the root's x{path} is a number, which has no rows to cut. To give each rank one item of a "
                "list, use scatter_object"
            )
    sources, offers = tensors_among(leaves), {}
    for path, source in sources.items():
        source.check_detached(f"x{path}")
        rows = cut_rows(source, counts, size, checked_axis("axis", axis, len(source.shape)))
        offers[path] = Header.pack(source), rows
    frame = b"" if is_tensor(x) else pickling.dumps(frame_of(x, sources), "the container x")
    return sources, offers, frame


def _header_for(rank: int, packed: bytes, rows: list[int], axis: int) -> Header:
    header = Header.unpack(packed)
    return header._replace(shape=with_length(header.shape, axis % len(header.shape), rows[rank]))


def _check_outs(
    comm: Communicator, queue: WorkQueue, offers: _Offers, axis: int, outs: list[dict[str, Form] | None]
) -> None:
    odd = [rank for rank, forms in enumerate(outs) if forms is not None and forms.keys() != offers.keys()]
    problem = f"out= needs the same tensors as the root's x: {', '.join(f'x{path}' for path in offers)}"
    raise_on_all_ranks(comm, queue, dict.fromkeys(odd, problem), "passed invalid arguments")
    for path, offer in offers.items():

        def result_on(rank: int, offer: tuple[bytes, list[int]] = offer) -> Form:
            header = _header_for(rank, *offer, axis)
            return header.dtype.name, header.shape

        check_all_outs(comm, queue, [forms[path] if forms else None for forms in outs], result_on, "the root")


scatter = with_fast_path(scatter, _scatter)
