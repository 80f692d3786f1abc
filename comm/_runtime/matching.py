"""Matches messages by source and tag, and carries the ranks' control messages.

A packet is a fixed envelope, a header and, if it is short, the data. Longer data follows as a rendezvous
payload, under a transport tag of its own. All packets have one tag, so a rank's close notice arrives after
its messages.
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
from collectives.comm._transport.interface import PACKET_TAG, PAYLOAD_TAGS, Request, Transport, post_pieces
from collectives.comm.protocol import Envelope

from .progress import ProgressEngine

_FRONT = struct.Struct("<iiIIQ")  # source, tag, header length, payload tag or 0, data length
_CONTROL, _CANCELLATION = -1, -2  # in place of a tag
INLINE_BYTES = 3 << 10  # with its header, a packet is then short enough for any MPI to send at once
_PACKET_BYTES = 1 << 16
_BACKLOG_SECONDS, _BACKLOG_PROBES = 0.05, 32

#: A waiting rank takes in another message while it holds less than this.
BUFFER_LIMIT = 1 << 30


class Message:
    """One that has been announced. `data` is None until its payload is asked for."""

    __slots__ = ("arriving", "data", "envelope", "noticed", "payload_tag")

    def __init__(self, envelope: Envelope, payload_tag: int, data: Bytes | bytes | None) -> None:
        self.envelope, self.payload_tag, self.data = envelope, payload_tag, data
        self.arriving: list[Request] = []
        self.noticed = False


class Matcher:
    """One endpoint's messages that have arrived and have not been received, oldest first.

    A message is announced (its packet is here), arriving (its payload is being buffered) or whole. It leaves
    when it is claimed, cancelled or dropped. Call everything with the progress engine's lock held; nothing
    here waits.
    """

    def __init__(
        self, transport: Transport, progress: ProgressEngine, on_control: Callable[[int, Any], None]
    ) -> None:
        self._transport, self._progress, self._on_control = transport, progress, on_control
        self._payload_tags = cycle(PAYLOAD_TAGS)
        self._messages: deque[Message] = deque()
        self._unbuffered: list[Message] = []
        self._cancelled: set[tuple[int, int]] = set()  # (source, payload tag)
        self._caught_up = 0.0
        self._packet = np.empty(_PACKET_BYTES, np.uint8).data
        self._unfinished: list[tuple[Request, object]] = []

    def post(self, header: bytes, data: Buffer, dest: int, tag: int) -> tuple[list[Request], int]:
        """Start sending; the data is reusable once the requests are done. Also gives the payload's tag."""
        transport, nbytes = self._transport, data.nbytes
        if dest == transport.rank:
            self._messages.append(Message(Envelope(dest, tag, header, nbytes), 0, data.memory().copy()))
            return [], 0
        payload_tag = next(self._payload_tags) if nbytes > INLINE_BYTES else 0
        packet = _FRONT.pack(transport.rank, tag, len(header), payload_tag, nbytes) + header
        if not payload_tag:
            return [transport.isend(packet + data.owner.tobytes(), dest, PACKET_TAG)], 0
        return [
            transport.isend(packet, dest, PACKET_TAG),
            *post_pieces(transport.isend, data.memory(), dest, payload_tag),
        ], payload_tag

    def cancel(self, dest: int, payload_tag: int) -> None:
        """Take back a message whose payload is still on offer: its owner may now write to that memory."""
        packet = _FRONT.pack(self._transport.rank, _CANCELLATION, 0, payload_tag, 0)
        self.detach(self._transport.isend(packet, dest, PACKET_TAG), packet)

    def send_control(self, dest: int, message: object) -> None:
        text = pickle.dumps(message)
        packet = _FRONT.pack(self._transport.rank, _CONTROL, len(text), 0, 0) + text
        self.detach(self._transport.isend(packet, dest, PACKET_TAG), packet)

    def detach(self, request: Request, memory: object) -> None:
        """Keep the memory of a request that nobody will wait for, until it ends."""
        self._unfinished.append((request, memory))

    def collect(self, wanted: tuple[int | None, int | None] | None = None) -> Message | None:
        """Take in the packets that have arrived, stopping at a whole message of the wanted source and tag."""
        packet = self._packet
        while self._transport.poll(packet):
            source, tag, header_bytes, payload_tag, nbytes = _FRONT.unpack_from(packet)
            end = _FRONT.size + header_bytes
            header = packet[_FRONT.size : end].tobytes()
            data = None if payload_tag else packet[end : end + nbytes].tobytes()
            if tag < 0:
                if tag == _CONTROL:
                    self._on_control(source, pickle.loads(header))
                else:
                    self._forget(source, payload_tag)
                continue
            message = Message(Envelope(source, tag, header, nbytes), payload_tag, data)
            self._messages.append(message)
            if payload_tag:
                self._unbuffered.append(message)
            elif wanted == (source, tag):
                return message
        return None

    def _forget(self, source: int, payload_tag: int) -> None:
        self._cancelled.add((source, payload_tag))
        sent = [m for m in self._messages if (m.envelope.source, m.payload_tag) == (source, payload_tag)]
        for message in sent[-1:]:
            self._release(message)
            self._messages.remove(message)
            if message in self._unbuffered:
                self._unbuffered.remove(message)

    def was_cancelled(self, message: Message) -> bool:
        """Whether a payload that has arrived may have been overwritten on the way. MPI works through
        a backlog one packet a probe, so a rank that has been away must look many times."""
        if (now := monotonic()) - self._caught_up > _BACKLOG_SECONDS:
            self._caught_up = now
            for _ in range(_BACKLOG_PROBES):
                self.collect()
        return (message.envelope.source, message.payload_tag) in self._cancelled

    def find(self, source: int | None, tag: int | None) -> Message | None:
        if not self._messages:  # the usual wait: the next packet is the one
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
        """Take the message out of the queue. Once the requests are done, its data is in `message.data`
        if that is set, and otherwise in `into`."""
        self._messages.remove(message)
        if not message.payload_tag:
            return []
        if message in self._unbuffered:
            self._unbuffered.remove(message)
        if message.data is None:
            return post_pieces(
                self._transport.irecv, into.memory(), message.envelope.source, message.payload_tag
            )
        self._progress.buffered_bytes -= message.envelope.nbytes
        return message.arriving

    def buffer_unexpected(self) -> bool:
        """Take in payloads that nobody has asked for, to free their senders. True while one is arriving."""
        for message in self._unbuffered:
            if message.data is None and message.noticed and self._progress.buffered_bytes < BUFFER_LIMIT:
                source, _, _, nbytes = message.envelope
                message.data = space = POOL.scratch(nbytes)
                message.arriving = post_pieces(self._transport.irecv, space, source, message.payload_tag)
                self._progress.buffered_bytes += nbytes
            message.noticed = True  # a `recv` that is waiting for it gets one turn first
            while message.arriving and message.arriving[0].Test():
                del message.arriving[0]
        self._unbuffered = [
            message for message in self._unbuffered if message.data is None or message.arriving
        ]
        return any(message.arriving for message in self._unbuffered)

    def pending(self) -> list[Envelope]:
        return [message.envelope for message in self._messages]

    def drop_messages(self) -> None:
        for message in self._messages:
            self._release(message)
        self._messages.clear()
        self._unbuffered.clear()

    def _release(self, message: Message) -> None:
        if message.payload_tag and message.data is not None:
            self._progress.buffered_bytes -= message.envelope.nbytes
            for request in message.arriving:
                self.detach(request, message.data)

    def settled(self) -> bool:
        """Whether all the requests that nobody waits for have ended."""
        self._unfinished = [pair for pair in self._unfinished if not pair[0].Test()]
        return not self._unfinished
