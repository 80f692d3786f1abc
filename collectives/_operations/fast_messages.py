"""What the fast path must know about a kind of message call. It checks the ranks and the tag itself."""

from functools import cache, partial
from typing import Any

from collectives._arrays import wrap
from collectives.comm._api.base import (
    Buffer,
    Communicator,
    Entry,
    Envelope,
    Timeout,
)
from collectives.comm._api.group import (
    Attempt,
    Handle,
    WorkQueue,
    queue_of,
)

from . import pickling
from .general_messages import checked_pattern, run_recv
from .header import CONTAINER, Header
from .receiving import Landing, Status
from .recipes import DECLINED, Fields, fast_path_of, prototype

_NUMBER_HEADER = Header.of_parcel((), CONTAINER, b"")  # that of any container without tensors


def sending(comm: Communicator, queue: WorkQueue, x: Any) -> Fields:
    return {"header": Header.without_shape(wrap(x))}


def receiving(comm: Communicator, queue: WorkQueue, out: Any, timeout: Any = ...) -> Fields | None:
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
    queue, (source, tag) = queue_of(comm), checked_pattern(comm, source, tag)
    # It is made on arrival, so that an error in `out` ends this receive, and not the call that posts it.
    landing = cache(partial(Landing, comm, queue, out, return_status))

    def accept(envelope: Envelope) -> Buffer:
        return landing().accept_on_any_thread(envelope)

    return queue.messages.make_handle(source, tag, accept, lambda: landing().finish(), timeout)


def sending_and_receiving(comm: Communicator, queue: WorkQueue, x: Any, out: Any) -> Fields:
    return sending(comm, queue, x) | _exchanging(comm, queue, out)


def _exchanging(comm: Communicator, queue: WorkQueue, out: Any) -> Fields:
    return (receiving(comm, queue, out) or {}) | {"receive": _finish_send_recv}


def _finish_send_recv(
    comm: Communicator, send: Any, sent: int, source: Any, tag: Any, out: Any, return_status: bool
) -> Any:
    """The fast path has begun to send that many bytes, and cannot receive. `send` is the request, or None if
    it has ended."""
    queue, received = queue_of(comm), []
    make_landing = partial(Landing, comm, queue, out, return_status)

    def finish(attempt: Attempt, entry: Entry | None) -> tuple[Any, int]:
        def receive() -> None:
            received.append(run_recv(attempt, entry, comm, make_landing, source, tag, ...))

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
def send_number(comm: Communicator, x: bytes, dest: Any, tag: Any, async_op: bool) -> Any:
    return DECLINED


@fast_path_of(
    "send_recv", lambda comm, queue, out: _exchanging(comm, queue, out) | {"header": _NUMBER_HEADER}
)
def send_recv_number(
    comm: Communicator, x: bytes, dest: Any, source: Any, tag: Any, out: Any, return_status: bool
) -> Any:
    return DECLINED
