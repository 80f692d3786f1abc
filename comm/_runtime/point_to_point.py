"""Moves one endpoint's messages. Nothing here waits."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from itertools import count, islice
from math import inf

from collectives.comm._base.buffer import Buffer
from collectives.comm._base.errors import is_from_signal_handler
from collectives.comm._base.pool import sparse_memory
from collectives.comm._transport.interface import PACKET_BYTES, PACKET_TAG, Transfer, Transport, post_pieces
from collectives.comm.protocol import Envelope

from .matching import Matcher, patterns_of
from .packets import CANCELLATION, CONTROL, EAGER_BYTES, FRONT, MESSAGE, NO_PACKET
from .payloads import Payloads, is_over_limit
from .progress import ProgressEngine
from .requests import Message, Receive, Request, Send

_TESTS_PER_POLL = 64
_PACKETS_PER_POLL = 4096  # quick senders must not keep a wait from seeing that it has ended

# MPI works through a backlog one packet a poll, so a rank that has been away must look many times.
AWAY_SECONDS, CATCH_UP_POLLS, _POLLS_WHEN_AWAY = 0.05, 2, 32

#: How long to stay awake for a transfer that has stopped moving. MPI moves data only while it is called.
AWAKE_FOR_TRANSFER = 0.1


class PointToPoint:
    """Starts requests, takes in packets, and hands each message to its receive or to the matcher.

    Call everything with the progress engine's lock held. Any wait of the rank polls it, so an exception that
    is meant for another call can break off an update here. It then calls `fail`.

    Once stopped, it still sends and hears control messages, and drops every other packet.
    """

    def __init__(
        self,
        transport: Transport,
        progress: ProgressEngine,
        on_control: Callable[[int, bytes], None],
        fail: Callable[[BaseException], None],
    ) -> None:
        self._transport, self._progress, self._on_control, self._fail = transport, progress, on_control, fail
        self.matcher = Matcher()
        self.payloads = Payloads(transport, progress)
        self.payload_numbers = count(1)
        self.packet = sparse_memory(PACKET_BYTES)  # its kind is cleared once it is dealt with
        self.moving: OrderedDict[Request, None] = OrderedDict()  # begun, and neither ended nor abandoned
        self._detached: list[tuple[list[Transfer], object, int | None]] = []
        self._stopped = self._is_wary_for_good = False
        self.transfers_ended = [0] * transport.size  # by peer, so that a wait can see the link move
        self._moved_at = self._caught_up_at = -inf

    @property
    def is_moving(self) -> bool:
        return bool(self.moving)

    # Requests

    def start_send(self, send: Send, header: bytes, data: Buffer) -> None:
        transport, dest, nbytes = self._transport, send.peer, data.nbytes
        send.begun = True
        if dest == transport.rank:
            self._deliver(Message(Envelope(dest, send.tag, header, nbytes), 0, data.memory().copy()), None)
            send.ended = True
            return
        if nbytes > EAGER_BYTES and nbytes > transport.longest_eager(dest):
            send.payload_number = next(self.payload_numbers)
        packet = (
            FRONT.pack(MESSAGE, transport.rank, send.tag, len(header), send.payload_number, nbytes) + header
        )
        if not send.payload_number:
            packet += data.owner.tobytes()
        send.memory = packet, data
        post_pieces(send.transfers, transport.isend, packet, dest, PACKET_TAG)
        if send.payload_number:
            self.payloads.send(send, data.memory())
        if not self.test(send):
            self._set_moving(send)

    def adopt(self, request: Request, payload_number: int, transfers: list[Transfer], memory: object) -> None:
        """Take over a message whose transfers the fast path has started."""
        request.begun, request.transfers, request.memory = True, transfers, memory
        if isinstance(request, Send):
            request.payload_number = payload_number
        elif isinstance(request, Receive):
            assert request.peer is not None and request.tag is not None
            request.message = Message(Envelope(request.peer, request.tag, b"", 0), payload_number, None)
            self.payloads.adopt(request.message)
        self._set_moving(request)
        if self._stopped:
            self.abandon(request)

    def post_receive(self, receive: Receive) -> None:
        """Give it the oldest message that matches, now or when that arrives."""
        if not self._take_unexpected(receive):
            self.matcher.add_receive(receive)

    def test(self, request: Request) -> bool:
        """Whether it has ended. A receive that is not posted looks for its message here, so its `accept`
        runs on its own thread. An interrupted test can be repeated."""
        if request.ended or request.abandoned:
            return request.ended
        receive = request if isinstance(request, Receive) else None
        if receive and not receive.message:
            if receive.is_posted or not self._take_unexpected(receive):
                self.collect(receive)
            if receive.ended or not receive.message:
                return receive.ended
        transfers = request.transfers
        while transfers and transfers[0].Test():
            del transfers[0]
            self.transfers_ended[request.peer] += 1  # type: ignore[index]
            self._moved_at = self._progress.clock()
        if transfers or (receive and not self._land_payload(receive)):
            return False
        self.moving.pop(request, None)
        request.ended, request.memory = True, None
        return True

    def abandon(self, request: Request) -> None:
        """Give up on a request. A payload that is still on offer is cancelled, because the user may now write
        to its memory."""
        if request.ended or request.abandoned:
            return
        if isinstance(request, Receive):
            self.matcher.remove_receive(request)
            self.cancel_transfers(request.transfers)
        elif isinstance(request, Send) and request.payload_number and not self._stopped:
            self._be_wary_for_good()
            self._send_packet(CANCELLATION, request.peer, b"", request.payload_number)
        self.detach(request.transfers, request.memory)
        self.moving.pop(request, None)
        request.abandoned, request.memory = True, None

    def stop(self, abandon_moving: bool) -> None:
        """Receive nothing more. Requests that are moving may be left to end by themselves."""
        self._be_wary_for_good()
        for request in list(self.moving) if abandon_moving else ():
            if isinstance(request, Receive) or not self.test(request):
                self.abandon(request)
        self._stopped = True
        self.matcher.clear()
        for message in self.payloads.unclaimed():
            self._drop_payload(message)

    def _set_moving(self, request: Request) -> None:
        self.moving[request] = None
        self._moved_at = self._progress.clock()

    # Packets

    def send_control(self, dest: int, message: bytes) -> None:
        self._send_packet(CONTROL, dest, message)

    def _send_packet(self, kind: int, dest: int, header: bytes, payload_number: int = 0) -> None:
        packet = FRONT.pack(kind, self._transport.rank, 0, len(header), payload_number, 0) + header
        self.detach(transfers := list[Transfer](), packet, owed_to=dest)
        post_pieces(transfers, self._transport.isend, packet, dest, PACKET_TAG)

    def collect(self, waiting: Receive | None = None, most: float = inf) -> None:
        """Take in the packets that have arrived, or as many as it takes to find `waiting` its message."""
        packet = self.packet
        try:
            while packet[0] != NO_PACKET or self._transport.poll(packet):
                self._take_in(packet, waiting)
                packet[0] = NO_PACKET
                most -= 1
                if not most or (waiting and (waiting.ended or waiting.message)):
                    return
        except BaseException as error:
            if packet[0] != NO_PACKET:  # the next call takes it in again, in case it is a close notice
                self._fail(error)
            raise

    def catch_up(self) -> None:
        """Take in everything that a peer sent before the last data that we have had from it."""
        then, self._caught_up_at = self._caught_up_at, self._progress.clock()
        for _ in range(_POLLS_WHEN_AWAY if self._caught_up_at - then > AWAY_SECONDS else CATCH_UP_POLLS):
            self.collect()

    def _take_in(self, packet: memoryview, waiting: Receive | None) -> None:
        kind, source, tag, header_bytes, payload_number, nbytes = FRONT.unpack_from(packet)
        end = FRONT.size + header_bytes
        header = packet[FRONT.size : end].tobytes()
        self._progress.packets += 1
        if kind == CONTROL:
            self._on_control(source, header)
        elif kind == CANCELLATION:
            if cancelled := self.payloads.find(source, payload_number):
                self._drop_payload(cancelled)
        elif not self._stopped:
            data = None if payload_number else packet[end : end + nbytes].tobytes()
            message = Message(Envelope(source, tag, header, nbytes), payload_number, data)
            if payload_number:
                self.payloads.announce(message)
            self._deliver(message, waiting)

    def _drop_payload(self, message: Message) -> None:
        """The message keeps its place in the matcher, so that its receive fails and does not get the next."""
        message.cancelled = True
        self.payloads.release(message)
        if not message.claimed:
            self.cancel_transfers(message.buffering)  # an interrupted sender may never start them
            self.detach(message.buffering, message.data)
            message.data = None

    # Matching

    def _deliver(self, message: Message, waiting: Receive | None) -> None:
        """Offer a new message to the posted receives, then to the one that is waiting. Or else it stays."""
        while receive := self.matcher.oldest_receive(message.envelope):
            self.matcher.remove_receive(receive)
            if self._offer(receive, message):
                return
        fits = waiting and (waiting.peer, waiting.tag) in patterns_of(message.envelope)
        if not (waiting and fits and not waiting.is_posted and self._offer(waiting, message)):
            self.matcher.add_message(message)
            self._mind_backlog()  # at once: a quick sender can keep `collect` going for ever

    def _take_unexpected(self, receive: Receive) -> bool:
        """Offer the receive the oldest unexpected message that matches it, if there is one."""
        message = self.matcher.oldest_message(receive.peer, receive.tag)
        if message and self._offer(receive, message):
            self.matcher.remove_message(message)
        return message is not None

    def _offer(self, receive: Receive, message: Message) -> bool:
        """Whether the receive takes the message. If it does not, it has ended."""
        receive.envelope = message.envelope
        try:
            into = receive.accept(message.envelope)
        except Exception as error:
            if is_from_signal_handler(error):  # it is meant for the call that is polling
                raise
            into, receive.error = None, error
            if receive.on_error:
                receive.on_error(error)
        if into is None:
            receive.ended = True
            return False
        receive.begun, receive.peer, receive.tag = True, message.envelope.source, message.envelope.tag
        if message.payload_number:
            self._set_moving(receive)  # first, so that a failure in the next lines abandons it
            receive.message, receive.into, receive.memory = message, into, (message, into)
            if not message.cancelled:
                self.payloads.claim(message, into, receive.transfers)
        else:
            into.memory().data[:] = message.data  # type: ignore[assignment]
            receive.ended = True
        return True

    def _land_payload(self, receive: Receive) -> bool:
        """False if the sender has cancelled it, since it may then have been overwritten on the way."""
        self.catch_up()
        message, into = receive.message, receive.into
        assert message
        if message.cancelled or receive.abandoned:
            self.moving.pop(receive, None)  # it will never end, and an exit must not wait for it
            return False
        if message.data is not None and into:
            into.memory().data[:] = message.data  # type: ignore[assignment]
        self.payloads.release(message)
        return True

    # Polling

    def poll(self) -> bool:
        """Move everything along. True while a transfer needs us to keep calling."""
        self.collect(most=_PACKETS_PER_POLL)
        self._mind_backlog()
        if self._detached:
            self._detached = [each for each in self._detached if not all(t.Test() for t in each[0])]
        if not (self.moving or self.payloads.need_polling):
            return False
        try:
            for request in list(islice(self.moving, _TESTS_PER_POLL)):
                if not self.test(request) and request in self.moving:
                    self.moving.move_to_end(request)
            arriving = self.payloads.poll()
        except BaseException as error:
            self._fail(error)
            raise
        return arriving or (
            bool(self.moving) and self._progress.clock() - self._moved_at < AWAKE_FOR_TRANSFER
        )

    def _mind_backlog(self) -> None:
        """Long packets cannot be left at their senders, so ask for none while too many are waiting here."""
        self._transport.set_wary(self._is_wary_for_good or is_over_limit(self.matcher.eager_bytes))

    def _be_wary_for_good(self) -> None:
        self._is_wary_for_good = True
        self._transport.set_wary(True)

    def cancel_transfers(self, receiving: Sequence[Transfer]) -> None:
        for transfer in receiving:
            if not transfer.Test():
                transfer.Cancel()

    def detach(self, transfers: list[Transfer], memory: object, owed_to: int | None = None) -> None:
        """Keep the memory of transfers that nobody will wait for, until they end."""
        self._detached.append((transfers, memory, owed_to))

    def owes(self, peers: Collection[int]) -> bool:
        """Whether a message or a control message is still under way between this rank and one of those."""
        return any(request.peer in peers for request in self.moving) or any(
            peer in peers for *_, peer in self._detached
        )

    @property
    def is_settled(self) -> bool:
        """Whether the transport has finished with all our memory."""
        return not (self._detached or self.moving)
