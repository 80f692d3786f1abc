"""Messages of GPU data: over NCCL if the receiver is waiting for them, and otherwise through the host.

An NCCL send blocks its stream until it is matched, and has no tags. So the sender first posts an offer,
an ordinary message that holds only the header. A receiver that takes it into GPU memory answers that
it is ready. The sender alone then decides, and says so under a tag that belongs to the offer: with no
data if it has the answer and both now enqueue, or else with the data itself.
"""

import os
import struct
import threading
from collections.abc import Callable
from itertools import count
from time import monotonic
from typing import Any, NamedTuple

from collectives.comm._base.buffer import Buffer, bytes_buffer
from collectives.comm._base.counters import Counters
from collectives.comm._cuda.buffer import GpuBuffer, pinned_buffer
from collectives.comm._cuda.streams import wait_until
from collectives.comm._runtime.endpoint import Endpoint
from collectives.comm._runtime.messages import Messages
from collectives.comm._runtime.requests import Receive, Request, Send
from collectives.comm.protocol import Accept, Envelope, Meanwhile, Transfers
from collectives.topology._estimates import ESTIMATES

from . import order
from .engine import transfer
from .watchdog import Watchdog

#: How long a sender waits for the answer, besides the time that staging would take.
READY_TIMEOUT = float(os.environ.get("COLLECTIVES_GPU_SEND_WAIT", 5e-3))
_SMALL_BYTES = 4096  # staged at once, so that a short send never waits for its receiver

_OFFER = struct.Struct("<8sQQ")  # the mark, the tag of the decision, the length of the data
_MARK = b"an offer"
_FIRST_TAG, _TAGS = 1 << 15, 1 << 30  # above the user's
_ANSWER_TAG = _FIRST_TAG + _TAGS
_NOTHING = bytes_buffer(bytearray())


class _Offer(NamedTuple):
    data: GpuBuffer
    dest: int
    tag: int
    deadline: float


class _Undecided(threading.local):
    offer: _Offer | None = None  # of a `send_recv`, whose halves must go in one NCCL group


class _PostedReceive(Receive):
    """It never answers an offer, so the data of one comes through the host, under `decision`."""

    decision: int | None = None


class GpuMessages(Messages):
    """A thread's undecided offer is its own. The progress engine's lock guards the answers."""

    def __init__(self, endpoint: Endpoint, counters: Counters) -> None:
        super().__init__(endpoint)
        self._host = Messages(endpoint)
        self.watchdog: Watchdog | None = None
        self._counters = counters
        self._serials = count()
        self._undecided = _Undecided()
        self._answers: dict[tuple[int, int], bool] = {}  # for each open offer's receiver and tag

    def _can_enqueue(self) -> bool:
        """Background collectives could be enqueued before the message on one rank, and after on another."""
        return self.watchdog is not None and order.is_quiet()

    def send(self, header: bytes, data: Buffer, dest: int, tag: int, meanwhile: Meanwhile = None) -> None:
        endpoint = self.endpoint
        endpoint.check("send")
        if not isinstance(data, GpuBuffer):
            return self._host.send(header, data, dest, tag, meanwhile)
        if data.nbytes <= _SMALL_BYTES or dest == endpoint.transport.rank or not self._can_enqueue():
            return self._host.send(header, data.to_host(), dest, tag, meanwhile)
        deadline = monotonic() + READY_TIMEOUT + data.nbytes / ESTIMATES["pcie"].bandwidth
        offer = _Offer(data, dest, _FIRST_TAG + next(self._serials) % _TAGS, deadline)
        self._answers[dest, offer.tag] = False
        self._host.send(_OFFER.pack(_MARK, offer.tag, data.nbytes) + header, _NOTHING, dest, tag, None)
        self._undecided.offer = offer
        try:
            if meanwhile:
                meanwhile()
        finally:
            if endpoint.failure is None:
                self._decide(self._transfer)
            self._undecided.offer = None

    def recv(self, source: int | None, tag: int | None, accept: Accept, timeout: float | None) -> Envelope:
        endpoint = self.endpoint
        endpoint.check("recv")
        if (offer := self._undecided.offer) and not self._arrives_first(source, tag, offer):
            received: list[Envelope] = []

            def send_then_recv(sends: Transfers) -> None:
                self._transfer(sends)
                received.append(self.recv(source, tag, accept, timeout))

            self._decide(send_then_recv)
            return received[0]

        envelope: Envelope
        into: Buffer | None = None
        landing: Buffer | None = None
        decision: int | None = None

        def open_first(first: Envelope) -> Buffer | None:
            nonlocal envelope, into, landing, decision
            envelope, decision = _unwrap(first)
            into = accept(envelope)
            if into is None:
                return None
            if decision is not None:
                return _NOTHING
            landing = _landing_for(into)
            return landing

        def take_data(sends: Transfers) -> None:
            def open_second(second: Envelope) -> Buffer:
                nonlocal landing
                assert into is not None
                landing = _landing_for(into) if second.nbytes else None
                return landing or _NOTHING

            assert into is not None
            self._host.recv(envelope.source, decision, open_second, endpoint.timeout)
            self._transfer(sends, [] if landing else [(envelope.source, into)])

        self._host.recv(source, tag, open_first, timeout)
        if into is None:
            return envelope
        if decision is not None:
            if isinstance(into, GpuBuffer) and self._can_enqueue():
                self._answer(envelope.source, decision)
            self._guarded(lambda: self._decide(take_data))
        if landing is not None and landing is not into:
            into.assign(landing)
        return envelope

    def isend(self, header: bytes, data: Buffer, dest: int, tag: int) -> Send:
        """Nobody waits to decide on an offer, so GPU data goes through the host."""
        return super().isend(header, data.to_host() if isinstance(data, GpuBuffer) else data, dest, tag)

    def irecv(
        self, source: int | None, tag: int | None, accept: Accept, on_error: Callable[[BaseException], None]
    ) -> Receive:
        """`accept` must give host memory."""

        def open_first(first: Envelope) -> Buffer | None:
            envelope, decision = _unwrap(first)
            into = accept(envelope)
            if into is None or decision is None:
                return into
            request.decision, request.accept = decision, lambda _: into
            return _NOTHING

        request = _PostedReceive(source, tag, open_first)
        self._post(request, on_error)
        return request

    def test(self, request: Request) -> bool:
        with self._lock:
            if super().test(request) and isinstance(request, _PostedReceive) and request.decision is not None:
                request.peer, request.tag = request.envelope.source, request.decision
                request.decision, request.ended = None, False
                self._point_to_point.post_receive(request)
            return request.ended

    def _decide(self, then: Callable[[Transfers], None]) -> None:
        """Settle this thread's offer, if it has one, and call `then` with the NCCL send that is now due."""
        offer, self._undecided.offer = self._undecided.offer, None
        if offer is None:
            return then([])
        data, dest, tag, deadline = offer

        def choose() -> Buffer:
            wait_until(lambda: self._is_answered(offer) or monotonic() > deadline)
            return _NOTHING if self._answers.pop((dest, tag)) else data.to_host()

        payload = self._guarded(choose)
        sends = [(dest, data)] if payload is _NOTHING else []
        self._host.send(b"", payload, dest, tag, lambda: then(sends))

    def _guarded(self, action: Callable[[], Any]) -> Any:
        """A message that is half delivered cannot be taken back."""
        try:
            return action()
        except BaseException as error:
            self.endpoint.fail(error)
            raise

    def _transfer(self, sends: Transfers, recvs: Transfers = ()) -> None:
        if watchdog := (self.watchdog if sends or recvs else None):
            self._counters.paths["nccl"] += 1
            self._guarded(lambda: transfer(watchdog, sends, recvs))

    def _arrives_first(self, source: int | None, tag: int | None, offer: _Offer) -> bool:
        """Whether the message is here by the time that our own offer must be settled."""

        def arrived() -> bool:
            with self._lock:
                self._point_to_point.collect()
                return self._point_to_point.matcher.oldest_message(source, tag) is not None

        wait_until(lambda: arrived() or self._is_answered(offer) or monotonic() > offer.deadline)
        return arrived()

    def _answer(self, sender: int, tag: int) -> None:
        self._host.isend(tag.to_bytes(8, "little"), _NOTHING, sender, _ANSWER_TAG)

    def _is_answered(self, offer: _Offer) -> bool:
        """Answers that come too late are dropped here, or with the communicator."""
        matcher = self._point_to_point.matcher
        with self._lock:
            if not self.endpoint.closed:
                self._point_to_point.collect()
            while answer := matcher.oldest_message(offer.dest, _ANSWER_TAG):
                matcher.remove_message(answer)
                if (key := (offer.dest, int.from_bytes(answer.envelope.header, "little"))) in self._answers:
                    self._answers[key] = True
        return self._answers[offer.dest, offer.tag]


def _unwrap(first: Envelope) -> tuple[Envelope, int | None]:
    """The envelope that the user's message has, and the tag of the decision if it came as an offer."""
    if not first.header.startswith(_MARK):
        return first, None
    _, decision, nbytes = _OFFER.unpack_from(first.header)
    return first._replace(header=first.header[_OFFER.size :], nbytes=nbytes), decision


def _landing_for(into: Buffer) -> Buffer:
    return pinned_buffer(into.count, into.dtype, into.device_stream) if isinstance(into, GpuBuffer) else into
