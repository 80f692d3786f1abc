"""send, recv, send_recv, probe and poll."""

from collections.abc import Callable
from enum import Enum
from functools import cache, partial
from pickle import dumps
from time import perf_counter
from typing import Any, Final, Literal, TypeAlias, overload

from collectives._arrays import try_wrap, wrap
from collectives.comm._api.base import (
    Buffer,
    Communicator,
    DistributedError,
    Entry,
    Envelope,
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

from . import pickling
from .containers import leaves_of, tensors_among
from .header import CONTAINER, Header
from .parcels import Piece, pieces_of_container
from .placement import DEVICE, placement
from .receiving import Landing, Status
from .recipes import DECLINED, Fields, fast_path_of, prototype, with_fast_path
from .scalars import PLAIN_NUMBERS


class _Nobody(Enum):
    """As a `dest` or a `source`: nobody. Sending to it does nothing, and receiving gives `out`, or None."""

    NO_RANK = "nobody"

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


NO_RANK: Final = _Nobody.NO_RANK
Peer: TypeAlias = int | _Nobody
_NUMBER_HEADER = Header.of_parcel((), CONTAINER, b"")  # that of any container without tensors
#: Gives the messages that carry a call's value, for its checked tag.
Pack = Callable[[WorkQueue, int], list[Piece]]


@overload
def send(
    comm: Communicator, x: Any, dest: Peer, tag: int = 0, *, async_op: Literal[False] = False
) -> None: ...
@overload
def send(
    comm: Communicator, x: Any, dest: Peer, tag: int = 0, *, async_op: Literal[True]
) -> Handle[None]: ...
@overload
def send(comm: Communicator, x: Any, dest: Peer, tag: int = 0, *, async_op: bool) -> Handle[None] | None: ...
def send(comm: Communicator, x: Any, dest: Peer, tag: int = 0, *, async_op: bool = False) -> Any:
    """Send `x` with its shape, dtype and library. It may be reused on return, or once its handle is done."""
    if dest is NO_RANK:
        return EndedHandle() if async_op else None
    if (
        type(x) in PLAIN_NUMBERS
        and (sent := _send_number(comm, dumps(x), dest, tag, async_op)) is not DECLINED
    ):
        return sent
    return send_pieces("send", comm, partial(_pieces_of, x), dest, tag, async_op)


def recv(
    comm: Communicator,
    source: Peer | None,
    tag: int | None = 0,
    *,
    out: Any = None,
    timeout: Timeout = ...,
    async_op: bool = False,
    return_status: bool = False,
) -> Any:
    """The oldest message from `source` with this tag: as a new result, or in `out`, which must match it.

    None matches any source or tag. With `return_status` the result is `(x, status)`, and `status` has the
    message's `source` and `tag`.
    """
    return receive("recv", comm, source, tag, out, timeout, async_op, return_status)


def send_recv(
    comm: Communicator,
    x: Any,
    dest: Peer,
    source: Peer | None,
    tag: int = 0,
    *,
    out: Any = None,
    return_status: bool = False,
) -> Any:
    """Send `x` to `dest` while receiving from `source`, as rings and halos do. `out` may be `x`."""
    if source is NO_RANK:
        send(comm, x, dest, tag)
        return _from_nobody(out, tag, return_status)
    if dest is NO_RANK:
        return recv(comm, source, tag, out=out, return_status=return_status)
    queue = queue_of(comm, "send_recv")
    if type(x) in PLAIN_NUMBERS:
        result = _send_recv_number(comm, dumps(x), dest, source, tag, out, return_status)
        if result is not DECLINED:
            return result
    return queue.messages.run("send_recv", _send_recv, comm, queue, x, dest, source, tag, out, return_status)


def probe(
    comm: Communicator, source: Peer | None = None, tag: int | None = None, *, timeout: Timeout = ...
) -> tuple[int, int]:
    """Wait for a message and return its (source, tag), without receiving it. None matches any."""
    if source is NO_RANK:
        return _from_nobody(None, tag, True)[1]  # type: ignore[no-any-return]
    return queue_of(comm, "probe").messages.run("probe", _probe, comm, source, tag, timeout)


def poll(comm: Communicator, source: Peer | None = None, tag: int | None = None) -> tuple[int, int] | None:
    """The (source, tag) of a message that is waiting, or None, at once. None matches any."""
    queue = queue_of(comm, "poll")
    return None if source is NO_RANK else queue.messages.start("poll", _poll, comm, queue, source, tag)


def send_pieces(call: str, comm: Communicator, pack: Pack, dest: Any, tag: Any, async_op: bool) -> Any:
    """The general path of `send` and `send_object`."""
    queue = queue_of(comm, call)
    if async_op:
        return queue.messages.start(call, _start_send, comm, queue, pack, dest, tag)
    return queue.messages.run(call, _send, comm, queue, pack, dest, tag)


def _pieces_of(x: Any, queue: WorkQueue, tag: int) -> list[Piece]:
    if not (tensor := try_wrap(x)):
        return pieces_of_container(x, queue, tag)
    return [Piece(Header.pack(tensor), tensor.read(placement(queue, tensor) == DEVICE), tag)]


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
    dest, pieces = checked_rank("dest", dest, comm.size), pack(queue, checked_tag(tag))
    handles: list[Handle[None]] = [
        queue.messages.isend(attempt, header, data, dest, tag) for header, data, tag in pieces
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
        result = _from_nobody(out, tag, return_status)
        return EndedHandle.of(result) if async_op else result
    queue = queue_of(comm, call)
    make_landing = partial(Landing, comm, queue, out, return_status, call == "recv_object")
    if async_op:
        return queue.messages.start(call, _start_recv, comm, queue, make_landing, source, tag, timeout)
    return queue.messages.run(call, _recv, comm, make_landing, source, tag, timeout)


def _from_nobody(out: Any, tag: Any, return_status: bool) -> Any:
    return (out, Status(NO_RANK, tag)) if return_status else out  # type: ignore[arg-type]


def _recv(
    attempt: Attempt,
    entry: Entry | None,
    comm: Communicator,
    make_landing: Callable[[], Landing],
    source: Any,
    tag: Any,
    timeout: Any,
) -> tuple[Any, int]:
    source, tag = _checked_pattern(comm, source, tag)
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
        had_effect, attempt.has_effect = attempt.has_effect, True  # accepting a parcel posts receives
        try:
            return landing.accept(envelope)
        except (DistributedError, MemoryError):
            attempt.has_effect = had_effect
            raise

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
    source, tag = _checked_pattern(comm, source, tag)
    timeout, landing = _checked_timeout(timeout), make_landing()
    return queue.messages.irecv(attempt, source, tag, landing.accept_on_any_thread, landing.finish, timeout)


def _send_recv(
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
    dest, (source, _) = checked_rank("dest", dest, comm.size), _checked_pattern(comm, source, tag)
    for path, tensor in tensors.items() if out is None else ():
        tensor.check_detached(f"x{path}")
    pieces = _pieces_of(x, queue, tag := checked_tag(tag))
    if "" in tensors and any(target.may_overlap(tensors[""]) for target in landing.targets.values()):
        pieces = [pieces[0]._replace(data=pieces[0].data.copy())]
    received: list[tuple[Any, int]] = []

    def receive() -> None:
        received.append(_receive(attempt, entry, comm, landing, source, tag, ...))

    attempt.has_effect = True
    sent = _send_each(comm, pieces, dest, receive)
    result, nbytes = received[0]
    return result, nbytes + sent


def _probe(
    attempt: Attempt, entry: Entry | None, comm: Communicator, source: Any, tag: Any, timeout: Any
) -> tuple[tuple[int, int], int]:
    envelope = comm.recv(*_checked_pattern(comm, source, tag), lambda _: None, _checked_timeout(timeout))
    if entry:
        entry.met = perf_counter()
    return (envelope.source, envelope.tag), 0


def _poll(
    attempt: Attempt, comm: Communicator, queue: WorkQueue, source: Any, tag: Any
) -> tuple[int, int] | None:
    envelope = queue.messages.peek(*_checked_pattern(comm, source, tag))
    return envelope and (envelope.source, envelope.tag)


def _checked_pattern(comm: Communicator, source: Any, tag: Any) -> tuple[int | None, int | None]:
    source = None if source is None else checked_rank("source", source, comm.size)
    return source, None if tag is None else checked_tag(tag)


def _checked_timeout(timeout: Any) -> Timeout:
    return timeout if timeout is ... else checked_timeout(timeout)


# What the fast path must know about a kind of message call. It checks the ranks and the tag itself.


def _sending(comm: Communicator, queue: WorkQueue, x: Any) -> Fields:
    return {"header": Header.without_shape(wrap(x))}


def _receiving(comm: Communicator, queue: WorkQueue, out: Any, timeout: Any = ...) -> Fields | None:
    target = Landing(comm, queue, out, False).out
    fields: Fields = {"out_header": Header.without_shape(target)} if target else {"prototype": _prototype}
    fields |= {"status_type": Status, "make_handle": _make_handle, **pickling.FOR_RECIPES}
    return fields if timeout in (..., None) else None


def _prototype(header: bytes) -> Any:
    return b"" if header == _NUMBER_HEADER else prototype(header)


def _make_handle(
    comm: Communicator, source: Any, tag: Any, out: Any, timeout: Timeout, async_op: bool, return_status: bool
) -> Handle[Any]:
    """The `MessageHandle` for a deferred `recv` that Python takes over."""
    queue, (source, tag) = queue_of(comm), _checked_pattern(comm, source, tag)
    # It is made on arrival, so that an error in `out` ends this receive, and not the call that posts it.
    landing = cache(partial(Landing, comm, queue, out, return_status))

    def accept(envelope: Envelope) -> Buffer:
        return landing().accept_on_any_thread(envelope)

    return queue.messages.make_handle(source, tag, accept, lambda: landing().finish(), timeout)


def _sending_and_receiving(comm: Communicator, queue: WorkQueue, x: Any, out: Any) -> Fields:
    return _sending(comm, queue, x) | _exchanging(comm, queue, out)


def _exchanging(comm: Communicator, queue: WorkQueue, out: Any) -> Fields:
    return (_receiving(comm, queue, out) or {}) | {"receive": _finish_send_recv}


def _finish_send_recv(
    comm: Communicator, send: Any, sent: int, source: Any, tag: Any, out: Any, return_status: bool
) -> Any:
    """The fast path has begun to send that many bytes, and cannot receive. `send` is the request, or None if
    it has ended."""
    queue, received = queue_of(comm), []
    make_landing = partial(Landing, comm, queue, out, return_status)

    def finish(attempt: Attempt, entry: Entry | None) -> tuple[Any, int]:
        def receive() -> None:
            received.append(_recv(attempt, entry, comm, make_landing, source, tag, ...))

        attempt.has_effect = True
        if not send:
            receive()
        elif error := queue.messages.messages.finish_send(send, receive):
            raise error
        result, nbytes = received[0]
        return result, nbytes + sent

    return queue.messages.run("send_recv", finish)


# To the fast path, a number's pickle is a tensor of bytes.


@fast_path_of("send", lambda comm, queue: {"header": _NUMBER_HEADER})
def _send_number(comm: Communicator, x: bytes, dest: Any, tag: Any, async_op: bool) -> Any:
    return DECLINED


@fast_path_of(
    "send_recv", lambda comm, queue, out: _exchanging(comm, queue, out) | {"header": _NUMBER_HEADER}
)
def _send_recv_number(
    comm: Communicator, x: bytes, dest: Any, source: Any, tag: Any, out: Any, return_status: bool
) -> Any:
    return DECLINED


send = with_fast_path(send, _sending)
recv = with_fast_path(recv, _receiving)
send_recv = with_fast_path(send_recv, _sending_and_receiving)
