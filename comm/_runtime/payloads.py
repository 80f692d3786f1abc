"""The data of long messages, which follows their packets under transport tags of its own."""

from collectives.comm._base.buffer import Buffer
from collectives.comm._base.pool import POOL, Bytes
from collectives.comm._transport.interface import PAYLOAD_TAGS, PIECE_BYTES, Transfer, Transport, post_pieces

from .progress import ProgressEngine
from .requests import Message, Send

#: A waiting rank takes in another payload while it holds less than this.
BUFFER_LIMIT = 1 << 30


def is_over_limit(nbytes: int) -> bool:
    return nbytes >= BUFFER_LIMIT


def payload_tag(number: int) -> int:
    """Transport tags come round again. A sender's payload numbers do not, so a cancellation uses those."""
    return PAYLOAD_TAGS[number % len(PAYLOAD_TAGS)]


class Payloads:
    """The payloads that one endpoint has been offered, and that no receive has finished with.

    A payload waits at its sender, until a receive claims it or this rank buffers it. Buffering frees the
    sender, so that two ranks which both send first do not wait for each other. Call everything with the
    progress engine's lock held.
    """

    def __init__(self, transport: Transport, progress: ProgressEngine) -> None:
        self._transport, self._progress = transport, progress
        self.piece_bytes = PIECE_BYTES  # alike on all ranks
        self._by_tag: dict[tuple[int, int], Message] = {}  # the newest of each source and payload tag
        self._by_number: dict[tuple[int, int], Message] = {}  # all of them, by source and number
        self._at_sender: dict[Message, None] = {}  # those that may be buffered, oldest first
        self._arriving: dict[Message, None] = {}
        self._buffered: set[Message] = set()  # the arriving ones too

    @property
    def need_polling(self) -> bool:
        return bool(self._at_sender or self._arriving)

    def send(self, send: Send, memory: Bytes) -> None:
        tag = payload_tag(send.payload_number)
        post_pieces(send.transfers, self._transport.isend, memory, send.peer, tag, self.piece_bytes)

    def announce(self, message: Message) -> None:
        """The transport keeps the order of one tag's data, so an older payload with the same tag must be
        asked for first."""
        key = message.envelope.source, payload_tag(message.payload_number)
        if (older := self._by_tag.get(key)) and older.data is None and not older.claimed:
            self._buffer(older)
        self._by_tag[key] = self._by_number[message.envelope.source, message.payload_number] = message
        self._at_sender[message] = None

    def adopt(self, message: Message) -> None:
        """Its receive has asked for it already."""
        message.claimed = True
        self._by_number[message.envelope.source, message.payload_number] = message

    def find(self, source: int, number: int) -> Message | None:
        return self._by_number.get((source, number))

    def claim(self, message: Message, into: Buffer, transfers: list[Transfer]) -> None:
        """Add the transfers that bring the payload: to `message.data` if that is set, or else to `into`."""
        message.claimed = True
        if message.data is None:
            self._receive(message, into.memory(), transfers)
        else:
            transfers += message.buffering
        self._unlist(message)

    def release(self, message: Message) -> None:
        """The message has been received or cancelled."""
        self._unlist(message)
        self._by_number.pop((message.envelope.source, message.payload_number), None)
        key = message.envelope.source, payload_tag(message.payload_number)
        if self._by_tag.get(key) is message:
            del self._by_tag[key]

    def unclaimed(self) -> list[Message]:
        return [message for message in self._by_number.values() if not message.claimed]

    def poll(self) -> bool:
        """Buffer the payloads that nobody has asked for. True while one is arriving."""
        for message in list(self._at_sender) if not is_over_limit(self._progress.buffered_bytes) else ():
            if not message.noticed:
                message.noticed = True  # a `recv` that is waiting for it gets one turn first
            elif not is_over_limit(self._progress.buffered_bytes):
                try:
                    self._buffer(message)
                except MemoryError:  # it waits for its receive, which may need no copy
                    del self._at_sender[message]
        for message in list(self._arriving):
            while message.buffering and message.buffering[0].Test():
                del message.buffering[0]
            if not message.buffering:
                del self._arriving[message]
        return bool(self._arriving)

    def _buffer(self, message: Message) -> None:
        nbytes = message.envelope.nbytes
        message.data = space = POOL.scratch(nbytes)
        self._at_sender.pop(message, None)
        self._buffered.add(message)
        self._progress.buffered_bytes += nbytes
        self._arriving[message] = None
        self._receive(message, space, message.buffering)

    def _receive(self, message: Message, memory: Bytes, transfers: list[Transfer]) -> None:
        source, tag = message.envelope.source, payload_tag(message.payload_number)
        post_pieces(transfers, self._transport.irecv, memory, source, tag, self.piece_bytes)

    def _unlist(self, message: Message) -> None:
        self._at_sender.pop(message, None)
        if message in self._buffered:
            self._buffered.remove(message)
            self._progress.buffered_bytes -= message.envelope.nbytes
            self._arriving.pop(message, None)
