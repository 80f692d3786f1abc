"""Pairs messages with receives by source and tag, oldest first, in constant time."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import count
from typing import Any, Protocol

from collectives.comm._base.arguments import LAST_TAG
from collectives.comm.protocol import Envelope

from .requests import Message, Receive

#: A receive's source and tag. None matches any.
Pattern = tuple[int | None, int | None]


_MOST_DEFERRED = 64  # the fast path searches them one by one


class DeferredReceive(Protocol):
    """One that the fast path has checked, and may serve by itself."""

    def as_request(self) -> Receive:
        """Its request, which is the same each time. From then on the fast path leaves the receive alone."""


def patterns_of(envelope: Envelope) -> tuple[Pattern, ...]:
    """Those that match the message. "Any tag" leaves out the package's own."""
    source, tag, _, _ = envelope
    if tag > LAST_TAG:
        return (source, tag), (None, tag)
    return (source, tag), (None, tag), (source, None), (None, None)


class Matcher:
    """One endpoint's unexpected messages and posted receives. No message in it matches a receive in it.

    A message is queued under every pattern that matches it, and a receive under its own. Call everything
    with the progress engine's lock held.

    Deferred receives are younger than the posted ones, and are posted before anything is matched or added.
    """

    def __init__(self) -> None:
        self.messages: dict[Pattern, OrderedDict[Message, None]] = {}
        self.receives: dict[Pattern, OrderedDict[Receive, int]] = {}  # with their places in the order
        self.deferred: list[DeferredReceive] = []
        self._places = count()
        self.eager_bytes = 0  # the data that came in the messages' packets

    @property
    def has_receives(self) -> bool:
        return bool(self.receives or self.deferred)

    def add_message(self, message: Message) -> None:
        for pattern in patterns_of(message.envelope):
            _queue_for(self.messages, pattern)[message] = None
        self.eager_bytes += 0 if message.payload_number else message.envelope.nbytes

    def remove_message(self, message: Message) -> None:
        for pattern in patterns_of(message.envelope):
            _discard(self.messages, pattern, message)
        self.eager_bytes -= 0 if message.payload_number else message.envelope.nbytes

    def oldest_message(self, source: int | None, tag: int | None) -> Message | None:
        queue = self.messages.get((source, tag))
        return next(iter(queue)) if queue else None

    def envelopes(self) -> Iterator[Envelope]:
        """Those of the user's messages."""
        return (message.envelope for message in self.messages.get((None, None), ()))

    def defer(self, receive: DeferredReceive) -> bool:
        """False if it must be posted."""
        if self.messages or self.receives or len(self.deferred) >= _MOST_DEFERRED:
            return False
        self.deferred.append(receive)
        return True

    def post_deferred(self) -> None:
        """If that is interrupted, it can be repeated."""
        while self.deferred:
            self._enqueue(self.deferred[0].as_request())
            del self.deferred[0]

    def add_receive(self, receive: Receive) -> None:
        self.post_deferred()
        self._enqueue(receive)

    def _enqueue(self, receive: Receive) -> None:
        _queue_for(self.receives, (receive.peer, receive.tag))[receive] = next(self._places)

    def remove_receive(self, receive: Receive) -> None:
        _discard(self.receives, (receive.peer, receive.tag), receive)

    def oldest_receive(self, envelope: Envelope) -> Receive | None:
        if not self.has_receives:
            return None
        self.post_deferred()
        queues = filter(None, map(self.receives.get, patterns_of(envelope)))
        firsts = [next(iter(queue.items())) for queue in queues]
        return min(firsts, key=lambda first: first[1])[0] if firsts else None

    def clear(self) -> None:
        self.post_deferred()
        self.messages.clear()
        self.receives.clear()


def _queue_for(queues: dict[Pattern, OrderedDict[Any, Any]], pattern: Pattern) -> OrderedDict[Any, Any]:
    if pattern not in queues:
        queues[pattern] = OrderedDict()
    return queues[pattern]


def _discard(queues: dict[Pattern, OrderedDict[Any, Any]], pattern: Pattern, item: object) -> None:
    if (queue := queues.get(pattern)) is not None:
        queue.pop(item, None)
        if not queue:
            del queues[pattern]
