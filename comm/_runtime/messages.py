"""Blocking point-to-point calls over the mailbox."""

from collections.abc import Callable, Sequence

from collectives.comm._base.buffer import Buffer
from collectives.comm._base.errors import UsageError
from collectives.comm._transport.interface import Request
from collectives.comm.protocol import Accept, Envelope, Meanwhile

from .endpoint import Presence
from .matching import Message
from .waiting import TRANSFER, Wait, spin


def send(presence: Presence, header: bytes, data: Buffer, dest: int, tag: int, meanwhile: Meanwhile) -> None:
    presence.check("send")
    with presence.station.lock:
        presence.mailbox.collect()
        gone = dest in presence.goodbyes
        requests, channel = ([], 0) if gone else presence.mailbox.post(header, data, dest, tag)
    if gone:
        _raise_loss(presence, f"send to rank {dest} (tag {tag})", dest)
    try:
        if meanwhile:
            meanwhile()
    except BaseException:
        if presence.failure:
            _give_up_sending(presence, requests, data, dest, channel)
            requests = []
        raise
    finally:
        if not spin(requests, presence.wire):
            try:
                what = f"send to rank {dest} (tag {tag})"
                Wait(presence, what, presence.timeout, [dest], TRANSFER).for_requests(requests)
            except BaseException as error:
                _give_up_sending(presence, requests, data, dest, channel)
                presence.fail(error)
                raise


def _give_up_sending(
    presence: Presence, requests: list[Request], data: Buffer, dest: int, channel: int
) -> None:
    with presence.station.lock:
        if not all(request.Test() for request in requests):
            presence.abandon([], requests, data)
            if channel and not presence.closed:
                presence.mailbox.withdraw(dest, channel)


def _raise_loss(presence: Presence, what: str, peer: int) -> None:
    _wait_for_message(presence, what, None, [peer], lambda: None)


def recv(
    presence: Presence, source: int | None, tag: int | None, accept: Accept, timeout: float | None
) -> Envelope:
    presence.check("recv")
    mailbox, lock, polls = presence.mailbox, presence.station.lock, presence.wire.spins
    while True:
        with lock:
            if message := mailbox.find(source, tag):
                into = accept(message.envelope)
                if into is None:
                    return message.envelope
                requests = mailbox.claim(message, into)
                break
        if polls:
            polls -= 1
            presence.wire.pause(0)
        else:
            _await_arrival(presence, source, tag, timeout)

    if not spin(requests, presence.wire):
        _finish_receiving(presence, message, requests, into if message.data is None else message.data)
    if message.channel:
        with lock:
            spoiled = mailbox.was_withdrawn(message)
        if spoiled:
            sender, its_tag, _, _ = message.envelope
            _raise_loss(presence, _describe_recv(sender, its_tag), sender)
    if message.data is not None:
        into.memory().data[:] = message.data  # type: ignore[assignment]
    return message.envelope


def _describe_recv(source: int | None, tag: int | None) -> str:
    sender = "any rank" if source is None else f"rank {source}"
    return f"recv from {sender} ({'any tag' if tag is None else f'tag {tag}'})"


def _await_arrival(presence: Presence, source: int | None, tag: int | None, timeout: float | None) -> None:
    what = _describe_recv(source, tag)
    senders = [rank for rank in presence.peers if source in (None, rank)]
    if not senders:
        raise UsageError(f"{what}: this rank has sent itself no such message, so none can ever come")

    def arrived() -> Message | None:
        with presence.station.lock:
            return presence.mailbox.find(source, tag)

    _wait_for_message(presence, what, timeout, senders, arrived)


def _wait_for_message(
    presence: Presence, what: str, timeout: float | None, peers: Sequence[int], done: Callable[[], object]
) -> None:
    try:
        Wait(presence, what, timeout, peers).until(done)
    except BaseException as error:
        with presence.station.lock:
            tags = sorted({message.tag for message in presence.mailbox.pending() if message.source in peers})
        if tags:
            error.add_note(f"Messages not yet received from there have tags {tags[:16]}.")
        presence.fail(error)
        raise


def _finish_receiving(presence: Presence, message: Message, requests: list[Request], memory: object) -> None:
    sender = message.envelope.source
    what = _describe_recv(sender, message.envelope.tag)
    try:
        Wait(presence, what, presence.timeout, [sender], TRANSFER, sent=True).for_requests(requests)
    except BaseException as error:
        presence.abandon(requests, [], memory)
        presence.fail(error)
        raise
