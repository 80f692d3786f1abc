"""The general path of the message calls. Their bodies run under the guard."""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from collectives._arrays import try_wrap
from collectives._arrays.tensor import Tensor
from collectives.comm._api.base import (
    Buffer,
    Communicator,
    Entry,
    Envelope,
    GpuWork,
    Meanwhile,
    Timeout,
    checked_rank,
    checked_tag,
    checked_timeout,
)
from collectives.comm._api.group import (
    Attempt,
    EndedHandle,
    Handle,
    JointHandle,
    WorkQueue,
    queue_of,
)

from .containers import leaves_of, tensors_among
from .header import Header
from .parcels import Piece, pieces_of_container
from .peers import NO_RANK
from .placement import DEVICE, placement
from .receiving import Landing, Status

#: Gives the messages that carry a call's value, for its checked tag.
Pack = Callable[[WorkQueue, int], list[Piece]]


def send_pieces(call: str, comm: Communicator, pack: Pack, dest: Any, tag: Any, async_op: bool) -> Any:
    """The general path of `send` and `send_object`."""
    queue = queue_of(comm, call)
    if async_op:
        return queue.messages.start(call, _start_send, comm, queue, pack, dest, tag)
    return queue.messages.run(call, _send, comm, queue, pack, dest, tag)


def pieces_of(x: Any, queue: WorkQueue, tag: int) -> list[Piece]:
    tensor = try_wrap(x)
    return [_piece_of(tensor, queue, tag)] if tensor else pieces_of_container(x, queue, tag)


def _piece_of(tensor: Tensor, queue: WorkQueue, tag: int) -> Piece:
    return Piece(Header.pack(tensor), tensor.read(placement(queue, tensor) == DEVICE), tag)


def _send(
    attempt: Attempt,
    entry: Entry | None,
    comm: Communicator,
    queue: WorkQueue,
    pack: Pack,
    dest: Any,
    tag: Any,
) -> tuple[None, int]:
    dest, pieces = checked_rank("dest", dest, comm.size), pack(queue, checked_tag(tag))
    attempt.has_effect = True
    return None, _send_each(comm, pieces, dest)


def _send_each(comm: Communicator, pieces: list[Piece], dest: int, meanwhile: Meanwhile = None) -> int:
    """Returns the bytes sent. `meanwhile` may overwrite the arrays of a parcel, so it comes after those."""
    nbytes = 0
    for header, data, tag in pieces:
        comm.send(header, data, dest, tag, meanwhile if len(pieces) == 1 else None)
        nbytes += data.nbytes
    if meanwhile and len(pieces) > 1:
        meanwhile()
    return nbytes


def _start_send(
    attempt: Attempt, comm: Communicator, queue: WorkQueue, pack: Pack, dest: Any, tag: Any
) -> Handle[None]:
    dest, gpu_work = checked_rank("dest", dest, comm.size), GpuWork(is_running=True)
    pieces = gpu_work.collect(pack, queue, checked_tag(tag))
    handles: list[Handle[None]] = [
        queue.messages.isend(attempt, header, data, dest, tag, gpu_work) for header, data, tag in pieces
    ]
    return handles[0] if len(handles) == 1 else JointHandle(handles, None)


def receive(
    call: str,
    comm: Communicator,
    source: Any,
    tag: Any,
    out: Any,
    timeout: Any,
    async_op: bool,
    return_status: bool,
) -> Any:
    """The general path of `recv` and `recv_object`."""
    if source is NO_RANK:
        result = from_nobody(out, tag, return_status)
        return EndedHandle.of(result) if async_op else result
    queue = queue_of(comm, call)
    make_landing = partial(Landing, comm, queue, out, return_status, call == "recv_object")
    if async_op:
        return queue.messages.start(call, _start_recv, comm, queue, make_landing, source, tag, timeout)
    return queue.messages.run(call, run_recv, comm, make_landing, source, tag, timeout)


def from_nobody(out: Any, tag: Any, return_status: bool) -> Any:
    return (out, Status(NO_RANK, tag)) if return_status else out  # type: ignore[arg-type]


def run_recv(
    attempt: Attempt,
    entry: Entry | None,
    comm: Communicator,
    make_landing: Callable[[], Landing],
    source: Any,
    tag: Any,
    timeout: Any,
) -> tuple[Any, int]:
    source, tag = checked_pattern(comm, source, tag)
    return _receive(attempt, entry, comm, make_landing(), source, tag, _checked_timeout(timeout))


def _receive(
    attempt: Attempt,
    entry: Entry | None,
    comm: Communicator,
    landing: Landing,
    source: int | None,
    tag: int | None,
    timeout: Timeout,
) -> tuple[Any, int]:
    def accept(envelope: Envelope) -> Buffer:
        if entry:
            entry.met = perf_counter()
        buffer = landing.reserve(envelope)
        attempt.has_effect = True
        landing.post_rest()
        return buffer

    comm.recv(source, tag, accept, timeout)
    return landing.finish()


def _start_recv(
    attempt: Attempt,
    comm: Communicator,
    queue: WorkQueue,
    make_landing: Callable[[], Landing],
    source: Any,
    tag: Any,
    timeout: Any,
) -> Handle[Any]:
    source, tag = checked_pattern(comm, source, tag)
    timeout, gpu_work = _checked_timeout(timeout), GpuWork(is_running=True)
    landing = gpu_work.collect(make_landing)
    accept = landing.accept_on_any_thread
    return queue.messages.irecv(attempt, source, tag, accept, landing.finish, timeout, gpu_work)


def run_send_recv(
    attempt: Attempt,
    entry: Entry | None,
    comm: Communicator,
    queue: WorkQueue,
    x: Any,
    dest: Any,
    source: Any,
    tag: Any,
    out: Any,
    return_status: bool,
) -> tuple[Any, int]:
    tensors, landing = tensors_among(leaves_of(x)), Landing(comm, queue, out, return_status)
    dest, (source, _) = checked_rank("dest", dest, comm.size), checked_pattern(comm, source, tag)
    for path, tensor in tensors.items() if out is None else ():
        tensor.check_detached(f"x{path}")
    tag, alone = checked_tag(tag), tensors.get("")
    pieces = [_piece_of(alone, queue, tag)] if alone else pieces_of_container(x, queue, tag)
    if alone and any(target.may_overlap(alone) for target in landing.targets.values()):
        pieces = [pieces[0]._replace(data=pieces[0].data.copy())]
    received: list[tuple[Any, int]] = []

    def receive() -> None:
        received.append(_receive(attempt, entry, comm, landing, source, tag, ...))

    attempt.has_effect = True
    sent = _send_each(comm, pieces, dest, receive)
    result, nbytes = received[0]
    return result, nbytes + sent


def run_probe(
    attempt: Attempt, entry: Entry | None, comm: Communicator, source: Any, tag: Any, timeout: Any
) -> tuple[tuple[int, int], int]:
    envelope = comm.recv(*checked_pattern(comm, source, tag), lambda _: None, _checked_timeout(timeout))
    if entry:
        entry.met = perf_counter()
    return (envelope.source, envelope.tag), 0


def run_poll(
    attempt: Attempt, comm: Communicator, queue: WorkQueue, source: Any, tag: Any
) -> tuple[int, int] | None:
    envelope = queue.messages.peek(*checked_pattern(comm, source, tag))
    return envelope and (envelope.source, envelope.tag)


def checked_pattern(comm: Communicator, source: Any, tag: Any) -> tuple[int | None, int | None]:
    source = None if source is None else checked_rank("source", source, comm.size)
    return source, None if tag is None else checked_tag(tag)


def _checked_timeout(timeout: Any) -> Timeout:
    return timeout if timeout is ... else checked_timeout(timeout)
