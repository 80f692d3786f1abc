"""Blocking point-to-point calls over the matcher."""

from collections.abc import Callable, Sequence

from collectives.comm._base.buffer import Buffer
from collectives.comm._base.errors import UsageError
from collectives.comm._transport.interface import Request
from collectives.comm.protocol import Accept, Envelope, Meanwhile

from .endpoint import Endpoint
from .matching import Message
from .waiting import TRANSFER, Wait, spin


def send(endpoint: Endpoint, header: bytes, data: Buffer, dest: int, tag: int, meanwhile: Meanwhile) -> None:
    endpoint.check("send")
    with endpoint.progress.lock:
        endpoint.matcher.collect()
        gone = dest in endpoint.close_notices
        requests, payload_tag = ([], 0) if gone else endpoint.matcher.post(header, data, dest, tag)
    if gone:
        _raise_loss(endpoint, f"send to rank {dest} (tag {tag})", dest)
    try:
        if meanwhile:
            meanwhile()
    except BaseException:
        if endpoint.failure:
            _give_up_sending(endpoint, requests, data, dest, payload_tag)
            requests = []
        raise
    finally:
        if not spin(requests, endpoint.transport):
            try:
                what = f"send to rank {dest} (tag {tag})"
                Wait(endpoint, what, endpoint.timeout, [dest], TRANSFER).for_requests(requests)
            except BaseException as error:
                _give_up_sending(endpoint, requests, data, dest, payload_tag)
                endpoint.fail(error)
                raise


def _give_up_sending(
    endpoint: Endpoint, requests: list[Request], data: Buffer, dest: int, payload_tag: int
) -> None:
    with endpoint.progress.lock:
        if not all(request.Test() for request in requests):
            endpoint.abandon([], requests, data)
            if payload_tag and not endpoint.closed:
                endpoint.matcher.cancel(dest, payload_tag)


def _raise_loss(endpoint: Endpoint, what: str, peer: int) -> None:
    _wait_for_message(endpoint, what, None, [peer], lambda: None)


def recv(
    endpoint: Endpoint, source: int | None, tag: int | None, accept: Accept, timeout: float | None
) -> Envelope:
    endpoint.check("recv")
    matcher, lock, polls = endpoint.matcher, endpoint.progress.lock, endpoint.transport.spins
    while True:
        with lock:
            if message := matcher.find(source, tag):
                into = accept(message.envelope)
                if into is None:
                    return message.envelope
                requests = matcher.claim(message, into)
                break
        if polls:
            polls -= 1
            endpoint.transport.pause(0)
        else:
            _await_arrival(endpoint, source, tag, timeout)

    if not spin(requests, endpoint.transport):
        _finish_receiving(endpoint, message, requests, into if message.data is None else message.data)
    if message.payload_tag:
        with lock:
            spoiled = matcher.was_cancelled(message)
        if spoiled:
            sender, its_tag, _, _ = message.envelope
            _raise_loss(endpoint, _describe_recv(sender, its_tag), sender)
    if message.data is not None:
        into.memory().data[:] = message.data  # type: ignore[assignment]
    return message.envelope


def _describe_recv(source: int | None, tag: int | None) -> str:
    sender = "any rank" if source is None else f"rank {source}"
    return f"recv from {sender} ({'any tag' if tag is None else f'tag {tag}'})"


def _await_arrival(endpoint: Endpoint, source: int | None, tag: int | None, timeout: float | None) -> None:
    what = _describe_recv(source, tag)
    senders = [rank for rank in endpoint.peers if source in (None, rank)]
    if not senders:
        raise UsageError(f"{what}: this rank has sent itself no such message, so none can ever come")

    def arrived() -> Message | None:
        with endpoint.progress.lock:
            return endpoint.matcher.find(source, tag)

    _wait_for_message(endpoint, what, timeout, senders, arrived)


def _wait_for_message(
    endpoint: Endpoint, what: str, timeout: float | None, peers: Sequence[int], done: Callable[[], object]
) -> None:
    try:
        Wait(endpoint, what, timeout, peers).until(done)
    except BaseException as error:
        with endpoint.progress.lock:
            tags = sorted({message.tag for message in endpoint.matcher.pending() if message.source in peers})
        if tags:
            error.add_note(f"Messages not yet received from there have tags {tags[:16]}.")
        endpoint.fail(error)
        raise


def _finish_receiving(endpoint: Endpoint, message: Message, requests: list[Request], memory: object) -> None:
    sender = message.envelope.source
    what = _describe_recv(sender, message.envelope.tag)
    try:
        Wait(endpoint, what, endpoint.timeout, [sender], TRANSFER, sent=True).for_requests(requests)
    except BaseException as error:
        endpoint.abandon(requests, [], memory)
        endpoint.fail(error)
        raise
