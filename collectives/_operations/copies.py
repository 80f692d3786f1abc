"""broadcast and barrier."""

from typing import Any

from collectives._arrays import try_wrap
from collectives.comm._api.base import Communicator, Timeout, checked_algorithm, checked_rank, checked_timeout
from collectives.comm._api.group import Pattern, WorkItem, WorkQueue

from . import containers
from .placement import DEVICE, everywhere, placement
from .recipes import with_fast_path
from .runner import collective


def broadcast(
    comm: Communicator, x: Any, root: int = 0, *, algorithm: str | None = None, async_op: bool = False
) -> Any:
    """Give `x` the root's values, in place, and return it. Scalars and containers work as in all_reduce."""
    return collective("broadcast", async_op, _broadcast, comm, x, root, algorithm)


def _broadcast(comm: Communicator, queue: WorkQueue, x: Any, root: Any, algorithm: Any) -> WorkItem:
    tensor = try_wrap(x)
    root, algorithm = checked_rank("root", root, comm.size), checked_algorithm(algorithm)
    if tensor is None:
        return containers.broadcast(comm, queue, x, root, algorithm)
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
