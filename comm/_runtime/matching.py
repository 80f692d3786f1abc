"""Incoming and outgoing mail: messages, matched by source and tag, and notices between the ranks.

A letter is a fixed envelope, a header and, if it is short, the data. Longer data follows as a body on
a channel of its own. All letters share one channel, so a rank's goodbye comes after its messages.
"""

import pickle
import struct
from collections import deque
from collections.abc import Callable
from itertools import cycle
from time import monotonic
from typing import Any

import numpy as np

from collectives.comm._base.arguments import LAST_TAG
from collectives.comm._base.buffer import Buffer
from collectives.comm._base.pool import POOL, Bytes
from collectives.comm._transport.interface import BODIES, MAIL, Request, Wire, post_pieces
from collectives.comm.protocol import Envelope

from .progress import Station

_FRONT = struct.Struct("<iiIIQ")  # source, tag, header length, body channel or 0, data length
_NOTICE, _WITHDRAWAL = -1, -2  # in place of a tag
INLINE_BYTES = 3 << 10  # with its header, a letter is then short enough for any MPI to send at once
_LETTER_BYTES = 1 << 16
_BACKLOG_SECONDS, _BACKLOG_PROBES = 0.05, 32

#: A waiting rank takes in another message while it holds less than this.
PARKING_LIMIT = 1 << 30


class Message:
    """One that has been announced. `data` is None until its body is asked for."""

    __slots__ = ("arriving", "channel", "data", "envelope", "noticed")

    def __init__(self, envelope: Envelope, channel: int, data: Bytes | bytes | None) -> None:
        self.envelope, self.channel, self.data = envelope, channel, data
        self.arriving: list[Request] = []
        self.noticed = False


class Mailbox:
    """Call everything with the station's lock held. Nothing here waits."""

    def __init__(self, wire: Wire, station: Station, on_notice: Callable[[int, Any], None]) -> None:
        self._wire, self._station, self._on_notice = wire, station, on_notice
        self._channels = cycle(BODIES)
        self._messages: deque[Message] = deque()
        self._unparked: list[Message] = []
        self._withdrawn: set[tuple[int, int]] = set()  # (source, channel)
        self._caught_up = 0.0
        self._letter = np.empty(_LETTER_BYTES, np.uint8).data
        self._unfinished: list[tuple[Request, object]] = []

    def post(self, header: bytes, data: Buffer, dest: int, tag: int) -> tuple[list[Request], int]:
        """Start sending; the data is reusable once the requests are done. Also gives the body's channel."""
        wire, nbytes = self._wire, data.nbytes
        if dest == wire.rank:
            self._messages.append(Message(Envelope(dest, tag, header, nbytes), 0, data.memory().copy()))
            return [], 0
        channel = next(self._channels) if nbytes > INLINE_BYTES else 0
        letter = _FRONT.pack(wire.rank, tag, len(header), channel, nbytes) + header
        if not channel:
            return [wire.isend(letter + data.owner.tobytes(), dest, MAIL)], 0
        return [
            wire.isend(letter, dest, MAIL),
            *post_pieces(wire.isend, data.memory(), dest, channel),
        ], channel

    def withdraw(self, dest: int, channel: int) -> None:
        """Take back a message whose body is still on offer: its owner may now write to that memory."""
        letter = _FRONT.pack(self._wire.rank, _WITHDRAWAL, 0, channel, 0)
        self.see_through(self._wire.isend(letter, dest, MAIL), letter)

    def notify(self, dest: int, notice: object) -> None:
        text = pickle.dumps(notice)
        letter = _FRONT.pack(self._wire.rank, _NOTICE, len(text), 0, 0) + text
        self.see_through(self._wire.isend(letter, dest, MAIL), letter)

    def see_through(self, request: Request, memory: object) -> None:
        """Keep the memory of a request that nobody will wait for, until it ends."""
        self._unfinished.append((request, memory))

    def collect(self, wanted: tuple[int | None, int | None] | None = None) -> Message | None:
        """Take in the letters that have arrived, stopping at a whole message of the wanted source and tag."""
        letter = self._letter
        while self._wire.next_letter(letter):
            source, tag, header_bytes, channel, nbytes = _FRONT.unpack_from(letter)
            end = _FRONT.size + header_bytes
            header = letter[_FRONT.size : end].tobytes()
            data = None if channel else letter[end : end + nbytes].tobytes()
            if tag < 0:
                if tag == _NOTICE:
                    self._on_notice(source, pickle.loads(header))
                else:
                    self._forget(source, channel)
                continue
            message = Message(Envelope(source, tag, header, nbytes), channel, data)
            self._messages.append(message)
            if channel:
                self._unparked.append(message)
            elif wanted == (source, tag):
                return message
        return None

    def _forget(self, source: int, channel: int) -> None:
        self._withdrawn.add((source, channel))
        sent = [m for m in self._messages if (m.envelope.source, m.channel) == (source, channel)]
        for message in sent[-1:]:
            self._release(message)
            self._messages.remove(message)
            if message in self._unparked:
                self._unparked.remove(message)

    def was_withdrawn(self, message: Message) -> bool:
        """Whether a body that has arrived may have been overwritten on the way. MPI works through
        a backlog one packet a probe, so a rank that has been away must look many times."""
        if (now := monotonic()) - self._caught_up > _BACKLOG_SECONDS:
            self._caught_up = now
            for _ in range(_BACKLOG_PROBES):
                self.collect()
        return (message.envelope.source, message.channel) in self._withdrawn

    def find(self, source: int | None, tag: int | None) -> Message | None:
        if not self._messages:  # the usual wait: the next letter is the one
            if (message := self.collect((source, tag))) and len(self._messages) == 1:
                return message
        else:
            self.collect()
        for message in self._messages:
            its_source, its_tag, _, _ = message.envelope
            if source in (None, its_source) and (its_tag <= LAST_TAG if tag is None else its_tag == tag):
                return message
        return None

    def claim(self, message: Message, into: Buffer) -> list[Request]:
        """Take the message out of the box. Once the requests are done, its data is in `message.data`
        if that is set, and otherwise in `into`."""
        self._messages.remove(message)
        if not message.channel:
            return []
        if message in self._unparked:
            self._unparked.remove(message)
        if message.data is None:
            return post_pieces(self._wire.irecv, into.memory(), message.envelope.source, message.channel)
        self._station.parked_bytes -= message.envelope.nbytes
        return message.arriving

    def park(self) -> bool:
        """Take in bodies that nobody has asked for, to free their senders. True while one is arriving."""
        for message in self._unparked:
            if message.data is None and message.noticed and self._station.parked_bytes < PARKING_LIMIT:
                source, _, _, nbytes = message.envelope
                message.data = space = POOL.scratch(nbytes)
                message.arriving = post_pieces(self._wire.irecv, space, source, message.channel)
                self._station.parked_bytes += nbytes
            message.noticed = True  # a `recv` that is waiting for it gets one turn first
            while message.arriving and message.arriving[0].Test():
                del message.arriving[0]
        self._unparked = [message for message in self._unparked if message.data is None or message.arriving]
        return any(message.arriving for message in self._unparked)

    def pending(self) -> list[Envelope]:
        return [message.envelope for message in self._messages]

    def drop_messages(self) -> None:
        for message in self._messages:
            self._release(message)
        self._messages.clear()
        self._unparked.clear()

    def _release(self, message: Message) -> None:
        if message.channel and message.data is not None:
            self._station.parked_bytes -= message.envelope.nbytes
            for request in message.arriving:
                self.see_through(request, message.data)

    def settled(self) -> bool:
        """Whether all the requests that nobody waits for have ended."""
        self._unfinished = [pair for pair in self._unfinished if not pair[0].Test()]
        return not self._unfinished
