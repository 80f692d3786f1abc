"""broadcast and barrier."""

from typing import Any

from collectives._arrays import try_wrap
from collectives.comm._api.base import Communicator, Timeout, checked_algorithm, checked_rank, checked_timeout
from collectives.comm._api.group import WorkItem, WorkQueue

from . import containers
from .placement import DEVICE, INLINE, can_inline, everywhere, placement
from .runner import collective, with_fast_path


@with_fast_path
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
    inlines = is_root and can_inline(queue, tensor, algorithm)
    piggyback = INLINE + tensor.read().owner.tobytes() if inlines else placement(queue, tensor)

    def run(piggybacks: list[bytes]) -> Any:
        on_device = everywhere(piggybacks, DEVICE)
        buffer = tensor.read(on_device) if is_root else tensor.reserve(on_device)
        if not piggybacks[root].startswith(INLINE):
            comm.broadcast(buffer, root, algorithm)
        else:
            queue.counters.took(queue.inline_path, "all_to_all")
            if not is_root:
                buffer.memory().data[:] = piggybacks[root][1:]
        if is_root:
            tensor.mark_written()
        else:
            tensor.commit(buffer)
        return x

    signature = tensor.signature() | {"the root": root, "the algorithm": algorithm}
    return WorkItem(signature, run, piggyback, tensor.nbytes)


@with_fast_path
def barrier(comm: Communicator, *, timeout: Timeout = ..., async_op: bool = False) -> Any:
    """Wait until every rank has called it."""
    return collective("barrier", async_op, _barrier, comm, timeout)


def _barrier(comm: Communicator, queue: WorkQueue, timeout: Timeout) -> WorkItem:
    def run(piggybacks: list[bytes]) -> None:  # the agreement round was the barrier
        queue.counters.took(queue.inline_path)

    return WorkItem({}, run, timeout=timeout if timeout is ... else checked_timeout(timeout))
