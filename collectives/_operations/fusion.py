"""Runs one in-place collective over many tensors, in few messages."""

from collections.abc import Callable, Iterator, Sequence

from collectives._arrays.tensor import Tensor
from collectives.comm._api.base import Buffer, DType
from collectives.comm._api.group import WorkQueue

_ALONE_BYTES = 1 << 20  # above this, packing costs more than a message of its own
_BATCH_BYTES = 8 << 20


def _batches(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    filling: dict[DType, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        nbytes = tensor.nbytes
        if nbytes > _ALONE_BYTES:
            yield [tensor]
            continue
        batch, filled = filling.pop(tensor.dtype, ([], 0))
        batch.append(tensor)
        if filled + nbytes >= _BATCH_BYTES:
            yield batch
        else:
            filling[tensor.dtype] = batch, filled + nbytes
    yield from (batch for batch, _ in filling.values())


def _overlapping(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """The tensors whose memory may overlap another's, such as two columns of a matrix."""
    spans = sorted(((t.device, *t.extent(), t) for t in tensors if t.count), key=lambda span: span[:3])
    device, end, last = "", 0, tensors[0]
    for its_device, start, stop, tensor in spans:
        if its_device == device and start < end:
            yield from (last, tensor)
        if its_device != device or stop > end:
            device, end, last = its_device, stop, tensor


def run_fused(
    queue: WorkQueue,
    tensors: Sequence[Tensor],
    on_device: bool,
    operate: Callable[[Buffer], None],
    reads: bool = True,
    writes: bool = True,
) -> None:
    """Call `operate` on buffers that together hold all the tensors."""
    if not tensors:
        return queue.counters.took(queue.inline_path)
    # What overlaps is read before anything is written, so that no element is reduced twice.
    saved = {id(t): t.read(on_device).copy() for t in set(_overlapping(tensors))} if reads and writes else {}
    for batch in _batches(tensors):
        parts = [saved.get(id(t)) or (t.read(on_device) if reads else t.reserve(on_device)) for t in batch]
        whole = parts[0]
        if len(parts) > 1:
            whole, at = whole.scratch(sum(part.count for part in parts)), 0
            for index, part in enumerate(parts):
                parts[index] = whole.slice(at, at := at + part.count)
                if reads:
                    parts[index].assign(part)
        operate(whole)
        if writes:
            for tensor, part in zip(batch, parts, strict=True):
                tensor.commit(part)
