"""send, recv, send_recv, probe and poll."""

from functools import cache, partial
from time import perf_counter
from typing import Any, Literal, overload

from collectives._arrays import wrap
from collectives._arrays.tensor import Tensor
from collectives.comm._api.base import (
    Buffer,
    Communicator,
    Entry,
    Envelope,
    Timeout,
    checked_rank,
    checked_tag,
    checked_timeout,
)
from collectives.comm._api.group import Attempt, Handle, WorkQueue, queue_of

from .header import Header
from .placement import DEVICE, placement
from .receiving import Landing, Status
from .recipes import Fields, prototype, with_fast_path


@overload
def send(
    comm: Communicator, x: Any, dest: int, tag: int = 0, *, async_op: Literal[False] = False
) -> None: ...
@overload
def send(comm: Communicator, x: Any, dest: int, tag: int = 0, *, async_op: Literal[True]) -> Handle[None]: ...
@overload
def send(comm: Communicator, x: Any, dest: int, tag: int = 0, *, async_op: bool) -> Handle[None] | None: ...
def send(comm: Communicator, x: Any, dest: int, tag: int = 0, *, async_op: bool = False) -> Any:
    """Send `x` with its shape, dtype and library. It may be reused on return, or once its handle is done."""
    queue = queue_of(comm, "send")
    if async_op:
        return queue.messages.start("send", _start_send, comm, queue, x, dest, tag)
    return queue.messages.run("send", _send, comm, queue, x, dest, tag)


def recv(
    comm: Communicator,
    source: int | None,
    tag: int | None = 0,
    *,
    out: Any = None,
    timeout: Timeout = ...,
    async_op: bool = False,
    return_status: bool = False,
) -> Any:
    """The oldest message from `source` with this tag: as a new tensor, or in `out`, which must match it.

    None matches any source or tag. With `return_status` the result is `(x, status)`, and `status` has the
    message's `source` and `tag`.
    """
    queue = queue_of(comm, "recv")
    if async_op:
        return queue.messages.start(
            "recv", _start_recv, comm, queue, source, tag, out, timeout, return_status
        )
    return queue.messages.run("recv", _recv, comm, queue, source, tag, out, timeout, return_status)


def send_recv(
    comm: Communicator,
    x: Any,
    dest: int,
    source: int | None,
    tag: int = 0,
    *,
    out: Any = None,
    return_status: bool = False,
) -> Any:
    """Send `x` to `dest` while receiving from `source`, as rings and halos do. `out` may be `x`."""
    queue = queue_of(comm, "send_recv")
    return queue.messages.run("send_recv", _send_recv, comm, queue, x, dest, source, tag, out, return_status)


def probe(
    comm: Communicator, source: int | None = None, tag: int | None = None, *, timeout: Timeout = ...
) -> tuple[int, int]:
    """Wait for a message and return its (source, tag), without receiving it. None matches any."""
    return queue_of(comm, "probe").messages.run("probe", _probe, comm, source, tag, timeout)


def poll(comm: Communicator, source: int | None = None, tag: int | None = None) -> tuple[int, int] | None:
    """The (source, tag) of a message that is waiting, or None, at once. None matches any."""
    queue = queue_of(comm, "poll")
    return queue.messages.start("poll", _poll, comm, queue, source, tag)


def _send(
    attempt: Attempt, entry: Entry | None, comm: Communicator, queue: WorkQueue, x: Any, dest: Any, tag: Any
) -> tuple[None, int]:
    tensor, dest, tag = wrap(x), checked_rank("dest", dest, comm.size), checked_tag(tag)
    header, data = Header.pack(tensor), _outgoing(queue, tensor)
    attempt.has_effect = True
    comm.send(header, data, dest, tag, None)
    return None, data.nbytes


def _start_send(
    attempt: Attempt, comm: Communicator, queue: WorkQueue, x: Any, dest: Any, tag: Any
) -> Handle[None]:
    tensor, dest, tag = wrap(x), checked_rank("dest", dest, comm.size), checked_tag(tag)
    return queue.messages.isend(attempt, Header.pack(tensor), _outgoing(queue, tensor), dest, tag)


def _outgoing(queue: WorkQueue, tensor: Tensor) -> Buffer:
    return tensor.read(placement(queue, tensor) == DEVICE)


def _recv(
    attempt: Attempt,
    entry: Entry | None,
    comm: Communicator,
    queue: WorkQueue,
    source: Any,
    tag: Any,
    out: Any,
    timeout: Any,
    return_status: bool,
) -> tuple[Any, int]:
    source, tag = _checked_pattern(comm, source, tag)
    timeout = _checked_timeout(timeout)
    return _receive(attempt, entry, comm, Landing(comm, queue, out, return_status), source, tag, timeout)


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
        buffer = landing.accept(envelope)
        attempt.has_effect = True
        return buffer

    comm.recv(source, tag, accept, timeout)
    return landing.finish()


def _start_recv(
    attempt: Attempt,
    comm: Communicator,
    queue: WorkQueue,
    source: Any,
    tag: Any,
    out: Any,
    timeout: Any,
    return_status: bool,
) -> Handle[Any]:
    source, tag = _checked_pattern(comm, source, tag)
    timeout, landing = _checked_timeout(timeout), Landing(comm, queue, out, return_status)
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
    tensor, landing, tag = wrap(x), Landing(comm, queue, out, return_status), checked_tag(tag)
    dest, (source, _) = checked_rank("dest", dest, comm.size), _checked_pattern(comm, source, tag)
    if landing.out is None:
        tensor.check_detached()
    data = _outgoing(queue, tensor)
    if landing.out and landing.out.may_overlap(tensor):
        data = data.copy()
    received: list[tuple[Any, int]] = []

    def receive() -> None:
        received.append(_receive(attempt, entry, comm, landing, source, tag, ...))

    attempt.has_effect = True
    comm.send(Header.pack(tensor), data, dest, tag, receive)
    result, nbytes = received[0]
    return result, nbytes + data.nbytes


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
    fields = {"out_header": Header.without_shape(target)} if target else {"prototype": prototype}
    return fields | {"status_type": Status, "make_handle": _make_handle} if timeout in (..., None) else None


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
    return _sending(comm, queue, x) | (_receiving(comm, queue, out) or {}) | {"receive": _finish_send_recv}


def _finish_send_recv(
    comm: Communicator, send: Any, sent: int, source: Any, tag: Any, out: Any, return_status: bool
) -> Any:
    """The fast path has begun to send that many bytes, and cannot receive. `send` is the request, or None if
    it has ended."""
    queue, received = queue_of(comm), []

    def finish(attempt: Attempt, entry: Entry | None) -> tuple[Any, int]:
        def receive() -> None:
            received.append(_recv(attempt, entry, comm, queue, source, tag, out, ..., return_status))

        attempt.has_effect = True
        if not send:
            receive()
        elif error := queue.messages.messages.finish_send(send, receive):
            raise error
        result, nbytes = received[0]
        return result, nbytes + sent

    return queue.messages.run("send_recv", finish)


send = with_fast_path(send, _sending)
recv = with_fast_path(recv, _receiving)
send_recv = with_fast_path(send_recv, _sending_and_receiving)
