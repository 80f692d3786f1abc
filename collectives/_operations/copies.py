"""broadcast and barrier."""

from typing import Any

from collectives._arrays import try_wrap
from collectives.comm._api.base import Communicator, Timeout, checked_algorithm, checked_rank, checked_timeout
from collectives.comm._api.group import Pattern, WorkItem, WorkQueue

from . import in_place
from .containers import is_container, leaves_of, matching_leaves, tensors_among, with_leaves
from .outs import checked_out, refuse_for_number
from .placement import DEVICE, everywhere, placement
from .recipes import with_fast_path
from .runner import collective


def broadcast(
    comm: Communicator,
    x: Any,
    root: int = 0,
    *,
    out: Any = None,
    algorithm: str | None = None,
    async_op: bool = False,
) -> Any:
    """Give `x` the root's values, in place, and return it. With `out`, that gets them, and only the root's
    `x` is read."""
    return collective("broadcast", async_op, _broadcast, comm, x, root, out, algorithm)


def _broadcast(comm: Communicator, queue: WorkQueue, x: Any, root: Any, out: Any, algorithm: Any) -> WorkItem:
    root, algorithm = checked_rank("root", root, comm.size), checked_algorithm(algorithm)
    if out is None or out is x:
        return _in_place(comm, queue, x, root, algorithm)
    item = (
        _from_copy(comm, queue, x, out, algorithm)
        if comm.rank == root
        else _in_place(comm, queue, out, root, algorithm)
    )
    item.pattern = None
    return item


def _from_copy(comm: Communicator, queue: WorkQueue, x: Any, out: Any, algorithm: str | None) -> WorkItem:
    """The root copies its tensors to `out`, and broadcasts from there."""
    leaves = leaves_of(x)
    outs, sources = matching_leaves(out, leaves), tensors_among(leaves)
    if not (sources or is_container(x)):
        refuse_for_number(out)
    targets = {path: checked_out(outs[path], source, source.shape) for path, source in sources.items()}
    leaves |= {path: outs[path] for path in targets}
    item = _in_place(comm, queue, with_leaves(x, leaves), comm.rank, algorithm)
    broadcast_copy = item.run

    def run(piggybacks: list[bytes]) -> Any:
        copies = {
            path: source.read(source.device == targets[path].device == queue.device).copy()
            for path, source in sources.items()
        }
        for path, data in copies.items():
            targets[path].commit(data)
        broadcast_copy(piggybacks)
        return with_leaves(out, leaves, in_place=True)

    item.run = run
    return item


def _in_place(comm: Communicator, queue: WorkQueue, x: Any, root: int, algorithm: str | None) -> WorkItem:
    tensor = try_wrap(x)
    if tensor is None:
        return in_place.broadcast(comm, queue, x, root, algorithm)
    is_root = comm.rank == root
    if not is_root:
        tensor.check_writable("x")

    def run(piggybacks: list[bytes]) -> Any:
        on_device = everywhere(piggybacks, DEVICE)
        buffer = tensor.read(on_device) if is_root else tensor.reserve(on_device)
        comm.broadcast(buffer, root, algorithm)
        if is_root:
            tensor.mark_written()
        else:
            tensor.commit(buffer)
        return x

    signature = tensor.signature() | {"the root": root, "the algorithm": algorithm}
    pattern = None if algorithm else Pattern(tensor.dtype, sender=root, in_place=True)
    return WorkItem(signature, run, placement(queue, tensor), tensor.nbytes, pattern=pattern)


def barrier(comm: Communicator, *, timeout: Timeout = ..., async_op: bool = False) -> Any:
    """Wait until every rank has called it."""
    return collective("barrier", async_op, _barrier, comm, timeout)


def _barrier(comm: Communicator, queue: WorkQueue, timeout: Timeout) -> WorkItem:
    def run(piggybacks: list[bytes]) -> None:  # the agreement round was the barrier
        queue.counters.took(queue.inline_path)

    if timeout is ...:
        return WorkItem({}, run, pattern=Pattern())
    return WorkItem({}, run, timeout=checked_timeout(timeout))


broadcast = with_fast_path(broadcast, _broadcast)
barrier = with_fast_path(barrier, _barrier)
