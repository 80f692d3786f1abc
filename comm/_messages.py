"""Blocking point-to-point calls over the mailbox."""

from collections.abc import Callable, Sequence

from ._buffer import Buffer
from ._errors import UsageError
from ._mailbox import Message
from ._presence import Presence
from ._protocol import Accept, Envelope, Meanwhile
from ._waiting import TRANSFER, Wait, spin
from ._wire import Request


def send(presence: Presence, header: bytes, data: Buffer, dest: int, tag: int, meanwhile: Meanwhile) -> None:
    presence.check("send")
    with presence.station.lock:
        presence.mailbox.collect()
        gone = dest in presence.goodbyes
        requests = [] if gone else presence.mailbox.post(header, data, dest, tag)
    if gone:
        _wait_for_message(presence, f"send to rank {dest} (tag {tag})", None, [dest], lambda: None)
    try:
        if meanwhile:
            meanwhile()
    finally:
        if not spin(requests, presence.wire.spins):
            _finish(presence, f"send to rank {dest} (tag {tag})", requests, data, dest, receiving=False)


def recv(
    presence: Presence, source: int | None, tag: int | None, accept: Accept, timeout: float | None
) -> Envelope:
    presence.check("recv")
    mailbox, lock = presence.mailbox, presence.station.lock
    while True:
        with lock:
            message = mailbox.find(source, tag)
            for _ in range(presence.wire.spins):
                if message:
                    break
                message = mailbox.find(source, tag)
            if message:
                into = accept(message.envelope)
                if into is None:
                    return message.envelope
                requests = mailbox.claim(message, into)
                break
        _await_arrival(presence, source, tag, timeout)

    if not spin(requests, presence.wire.spins):
        sender = message.envelope.source
        memory = into if message.data is None else message.data
        _finish(presence, _describe_recv(sender, tag), requests, memory, sender, receiving=True)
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


def _finish(
    presence: Presence, what: str, requests: list[Request], memory: object, peer: int, receiving: bool
) -> None:
    try:
        Wait(presence, what, presence.timeout, [peer], TRANSFER).for_requests(requests)
    except BaseException as error:
        presence.abandon(requests if receiving else [], [] if receiving else requests, memory)
        presence.fail(error)
        raise
