"""broadcast, all_gather and barrier: every rank ends up with the same data."""

import struct
from typing import Any

from collectives._arrays import try_wrap, wrap
from collectives.comm._base.arguments import checked_algorithm, checked_rank, checked_timeout
from collectives.comm._base.errors import MismatchError, UsageError, name_ranks
from collectives.comm._group.work_queue import Calls, Job
from collectives.comm.protocol import Communicator, Timeout

from . import containers
from .placement import CARRIED, DEVICE, apart_from, can_carry, everywhere, placement
from .rows import checked_out, elements, row_terms, rows_of
from .runner import collective, with_shortcut

_LENGTHS = struct.Struct("<cqq")  # placement, the rows of x, the rows of out or -1


@with_shortcut
def broadcast(
    comm: Communicator, x: Any, root: int = 0, *, algorithm: str | None = None, async_op: bool = False
) -> Any:
    """Give `x` the root's values, in place, and return it. Scalars and containers work as in all_reduce."""
    return collective("broadcast", async_op, _broadcast, comm, x, root, algorithm)


def _broadcast(comm: Communicator, calls: Calls, x: Any, root: Any, algorithm: Any) -> Job:
    tensor = try_wrap(x)
    root, algorithm = checked_rank("root", root, comm.size), checked_algorithm(algorithm)
    if tensor is None:
        return containers.broadcast(comm, calls, x, root, algorithm)
    is_root = comm.rank == root
    if not is_root:
        tensor.check_writable("x")
    carries = is_root and can_carry(calls, tensor, algorithm)
    note = CARRIED + tensor.read().owner.tobytes() if carries else placement(calls, tensor)

    def run(notes: list[bytes]) -> Any:
        on_device = everywhere(notes, DEVICE)
        buffer = tensor.read(on_device) if is_root else tensor.reserve(on_device)
        if not notes[root].startswith(CARRIED):
            comm.broadcast(buffer, root, algorithm)
        else:
            calls.ledger.took(calls.carry_path, "all_to_all")
            if not is_root:
                buffer.memory().data[:] = notes[root][1:]
        if is_root:
            tensor.mark_written()
        else:
            tensor.commit(buffer)
        return x

    terms = tensor.terms() | {"the root": root, "the algorithm": algorithm}
    return Job(terms, run, note, tensor.nbytes)


@with_shortcut
def all_gather(
    comm: Communicator,
    x: Any,
    *,
    out: Any = None,
    return_counts: bool = False,
    algorithm: str | None = None,
    async_op: bool = False,
    differentiable: bool = False,
) -> Any:
    """All ranks' tensors joined along axis 0; with `return_counts`, also the rows that each rank gave."""
    if differentiable:
        from . import autograd

        return autograd.all_gather(comm, x, out, return_counts, algorithm, async_op)
    return collective("all_gather", async_op, _all_gather, comm, x, out, return_counts, algorithm)


def _all_gather(
    comm: Communicator, calls: Calls, x: Any, out: Any, return_counts: bool, algorithm: Any
) -> Job:
    source, algorithm = wrap(x), checked_algorithm(algorithm)
    source.check_detached()
    given = None if out is None else checked_out(out, source, (rows_of(wrap(out, "out")), *source.shape[1:]))
    place = CARRIED if can_carry(calls, source, algorithm) else placement(calls, source, given or source)
    note = _LENGTHS.pack(place, rows_of(source), given.shape[0] if given else -1)
    if place == CARRIED:
        note += source.read().owner.tobytes()

    def run(notes: list[bytes]) -> Any:
        told = [_LENGTHS.unpack_from(note) for note in notes]
        rows = [count for _, count, _ in told]
        _check_room(comm.rank, rows, [room for _, _, room in told])
        target = given or source.new((sum(rows), *source.shape[1:]))
        on_device = everywhere(notes, DEVICE)
        result = target.reserve(on_device)
        job.nbytes = result.nbytes
        if everywhere(notes, CARRIED):
            calls.ledger.took(calls.carry_path, "all_to_all")
            result.memory().data[:] = b"".join([note[_LENGTHS.size :] for note in notes])
        else:
            lengths = elements(source, rows)
            data = apart_from(result, source.read(on_device), sum(lengths[: comm.rank]))
            comm.all_gather(data, result, lengths, algorithm)
        target.commit(result)
        return (target.source, rows) if return_counts else target.source

    job = Job(row_terms(source) | {"the algorithm": algorithm}, run, note)
    return job


def _check_room(rank: int, rows: list[int], rooms: list[int]) -> None:
    """Only now is the result's length known. Every rank sees every `out`, so all of them stop."""
    total = sum(rows)
    if wrong := [peer for peer, room in enumerate(rooms) if room not in (-1, total)]:
        room = rooms[rank if rank in wrong else wrong[0]]
        problem = f"out has {room} rows, but the ranks gave {total} ({rows})"
        if rank in wrong:
            raise UsageError(f"all_gather: {problem}")
        raise MismatchError(f"all_gather: {name_ranks(wrong)} passed invalid arguments: {problem}")


@with_shortcut
def barrier(comm: Communicator, *, timeout: Timeout = ..., async_op: bool = False) -> Any:
    """Wait until every rank has called it."""
    return collective("barrier", async_op, _barrier, comm, timeout)


def _barrier(comm: Communicator, calls: Calls, timeout: Timeout) -> Job:
    def run(notes: list[bytes]) -> None:  # the agreement round was the barrier
        calls.ledger.took(calls.carry_path)

    return Job({}, run, timeout=timeout if timeout is ... else checked_timeout(timeout))
