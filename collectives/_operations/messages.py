"""send, recv, send_recv, probe and poll."""

from functools import partial
from pickle import dumps
from typing import Any, Literal, overload

from collectives.comm._api.base import (
    Communicator,
    Timeout,
)
from collectives.comm._api.group import (
    EndedHandle,
    Handle,
    queue_of,
)

from .fast_messages import receiving, send_number, send_recv_number, sending, sending_and_receiving
from .general_messages import from_nobody, pieces_of, receive, run_poll, run_probe, run_send_recv, send_pieces
from .peers import NO_RANK, Peer
from .recipes import DECLINED, with_fast_path
from .scalars import PLAIN_NUMBERS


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
    if type(x) in PLAIN_NUMBERS:
        sent = send_number(comm, dumps(x), dest, tag, async_op)
        if sent is not DECLINED:
            return sent
    return send_pieces("send", comm, partial(pieces_of, x), dest, tag, async_op)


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
        return from_nobody(out, tag, return_status)
    if dest is NO_RANK:
        return recv(comm, source, tag, out=out, return_status=return_status)
    queue = queue_of(comm, "send_recv")
    if type(x) in PLAIN_NUMBERS:
        result = send_recv_number(comm, dumps(x), dest, source, tag, out, return_status)
        if result is not DECLINED:
            return result
    return queue.messages.run(
        "send_recv", run_send_recv, comm, queue, x, dest, source, tag, out, return_status
    )


def probe(
    comm: Communicator, source: Peer | None = None, tag: int | None = None, *, timeout: Timeout = ...
) -> tuple[int, int]:
    """Wait for a message and return its (source, tag), without receiving it. None matches any."""
    if source is NO_RANK:
        return from_nobody(None, tag, True)[1]  # type: ignore[no-any-return]
    return queue_of(comm, "probe").messages.run("probe", run_probe, comm, source, tag, timeout)


def poll(comm: Communicator, source: Peer | None = None, tag: int | None = None) -> tuple[int, int] | None:
    """The (source, tag) of a message that is waiting, or None, at once. None matches any."""
    queue = queue_of(comm, "poll")
    return None if source is NO_RANK else queue.messages.start("poll", run_poll, comm, queue, source, tag)


send = with_fast_path(send, sending)
recv = with_fast_path(recv, receiving)
send_recv = with_fast_path(send_recv, sending_and_receiving)
