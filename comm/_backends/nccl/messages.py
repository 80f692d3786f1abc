"""Messages of GPU data: over NCCL if both ranks are waiting for them, and otherwise through the host.

An NCCL send blocks its stream until it is matched, and has no tags. So a message takes three steps:

1. The sender posts an offer, an ordinary message that holds only the header.
2. The receiver answers whether it is ready, as soon as it has taken the offer and waits for any message.
3. The sender decides, under a tag that belongs to the offer: with no data if both now enqueue, or else with
   the data itself. Without an answer by the offer's deadline, it sends the data.

A rank that is ready stays in its `_Group` until it has the decision, and then enqueues the group as one. So
each transfer is decided at a moment when both ranks have its group open, and a rank's groups follow each
other in time. The earliest unfinished transfer is therefore at the head of both streams: nothing deadlocks.
"""

import os
import struct
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import count

from collectives.comm._base.buffer import Buffer
from collectives.comm._base.counters import Counters
from collectives.comm._base.threads import this_thread
from collectives.comm._cuda.buffer import GpuBuffer, pinned_buffer
from collectives.comm._group.patterns import NOTHING
from collectives.comm._group.worker import Worker
from collectives.comm._runtime.endpoint import Endpoint
from collectives.comm._runtime.messages import Messages
from collectives.comm._runtime.requests import Receive, Request, Send
from collectives.comm.protocol import Accept, Envelope
from collectives.topology._estimates import ESTIMATES

from . import order
from .engine import transfer
from .watchdog import Watchdog

#: How long a sender waits for the answer, besides the time that staging would take.
READY_TIMEOUT = float(os.environ.get("COLLECTIVES_GPU_SEND_WAIT", 5e-3))
_SMALL_BYTES = 4096  # staged at once, so that a short send never waits for its receiver

_OFFER = struct.Struct("<8sQQ")  # the mark, the tag of the decision, the length of the data
_ANSWER = struct.Struct("<Q?")  # that tag, and whether the receiver is ready
_MARK = b"an offer"
_FIRST_TAG, _TAGS = 1 << 15, 1 << 30  # above the user's
_ANSWER_TAG = _FIRST_TAG + _TAGS
_NO_DATA = Buffer(NOTHING.owner.copy(), NOTHING.dtype)  # one that can be written

_one_group_at_a_time = threading.Lock()


class _Offer:
    """The sender's side. To its request it is a transfer, which ends when the decision has been sent."""

    def __init__(self, data: GpuBuffer, dest: int, tag: int) -> None:
        self.data, self.decision = data, Send(dest, tag)
        self.deadline = time.monotonic() + READY_TIMEOUT + data.nbytes / ESTIMATES["pcie"].bandwidth
        self.answer: bool | None = None
        self.is_in_group = False

    @property
    def is_due(self) -> bool:
        return self.answer is not None or time.monotonic() > self.deadline

    def Test(self) -> bool:
        return self.decision.ended and not self.is_in_group

    def Cancel(self) -> None:
        """Only a receive is ever cancelled."""


class _GpuReceive(Receive):
    """If its message is an offer, it is posted a second time, for the decision."""

    def __init__(self, source: int | None, tag: int | None, accept: Accept) -> None:
        super().__init__(source, tag, accept)
        self.target: Buffer = _NO_DATA
        self.staged: Buffer | None = None  # where data for a GPU comes first
        self.decision_tag: int | None = None  # until it is posted again
        self.is_decided = False
        self.group: _Group | None = None

    def landing(self) -> Buffer:
        target = self.target
        if isinstance(target, GpuBuffer):
            self.staged = pinned_buffer(target.count, target.dtype, target.device_stream)
        return self.staged or target


class _Group:
    """The transfers that one thread is about to enqueue together, in the order of their decisions."""

    def __init__(self) -> None:
        self.offers: list[_Offer] = []
        self.answered: list[_GpuReceive] = []
        self.recvs: list[tuple[int, Buffer]] = []


class GpuMessages(Messages):
    """The progress engine's lock guards `_offers` and `_unanswered`. Whoever takes one out deals with it."""

    def __init__(self, endpoint: Endpoint, counters: Counters) -> None:
        super().__init__(endpoint)
        self._host = Messages(endpoint)
        self.watchdog: Watchdog | None = None
        self._counters = counters
        self._serials = count()
        self._offers: dict[int, _Offer] = {}  # the undecided ones, by the tags of their decisions
        self._unanswered: list[tuple[_GpuReceive, int]] = []  # with the tags of their decisions
        self._timer = Worker(self._lock)  # for the deadlines of offers that nobody waits for

    def _can_enqueue(self) -> bool:
        """Background collectives could be enqueued before the message on one rank, and after on another."""
        return self.watchdog is not None and order.is_quiet() and not this_thread.is_ours

    # Sending

    def _start_send(self, request: Send, header: bytes, data: Buffer) -> None:
        if not isinstance(data, GpuBuffer):
            return super()._start_send(request, header, data)
        dest = request.peer
        if data.nbytes <= _SMALL_BYTES or dest == self.endpoint.transport.rank or not self._can_enqueue():
            return super()._start_send(request, header, data.to_host())
        offer = _Offer(data, dest, tag := _FIRST_TAG + next(self._serials) % _TAGS)
        self.adopt(request, 0, [offer], None)
        self._offers[tag] = offer
        self._host.isend(_OFFER.pack(_MARK, tag, data.nbytes) + header, NOTHING, dest, request.tag)

    def keep_moving(self, request: Request) -> None:
        super().keep_moving(request)
        if request.transfers and isinstance(offer := request.transfers[0], _Offer):
            if self.endpoint.transport.thread_safe:
                self._timer.submit(partial(self._stage_at_deadline, offer))
            else:
                self._decide(offer, None)

    def _stage_at_deadline(self, offer: _Offer) -> None:
        while offer.decision.tag in self._offers and (left := offer.deadline - time.monotonic()) > 0:
            time.sleep(min(left, 0.05))
        self._counters.begin("send")
        self._guarded(partial(self._decide, offer, None))

    def _decide(self, offer: _Offer, group: _Group | None) -> None:
        """Without a group, the data goes through the host."""
        if self._offers.pop(offer.decision.tag, None) is None:
            return
        if group:
            offer.is_in_group = True
            group.offers.append(offer)
        data = NOTHING if group else offer.data.to_host()
        self.endpoint.check("send")
        super()._start_send(offer.decision, b"", data)

    def _hear_answers(self) -> None:
        """Answers that come too late are dropped here, or with the communicator."""
        matcher = self._point_to_point.matcher
        with self._lock:
            while answer := matcher.oldest_message(None, _ANSWER_TAG):
                matcher.remove_message(answer)
                tag, is_ready = _ANSWER.unpack(answer.envelope.header)
                if offer := self._offers.get(tag):
                    offer.answer = is_ready

    # Receiving

    def new_receive(self, source: int | None, tag: int | None, accept: Accept) -> Receive:
        def open_first(first: Envelope) -> Buffer | None:
            envelope, decision_tag = _unwrap(first)
            request.envelope = envelope
            if (target := accept(envelope)) is None:
                return None
            request.target, request.decision_tag = target, decision_tag
            if decision_tag is None:
                return request.landing()
            self._unanswered.append((request, decision_tag))
            return _NO_DATA

        request = _GpuReceive(source, tag, open_first)
        return request

    def _post_again(self, request: _GpuReceive) -> None:
        envelope = request.envelope

        def open_decision(decision: Envelope) -> Buffer:
            request.envelope, request.is_decided = envelope, True
            if decision.nbytes:
                return request.landing()
            assert request.group
            request.group.recvs.append((envelope.source, request.target))
            return _NO_DATA

        request.tag, request.accept, request.on_error = (
            request.decision_tag,
            open_decision,
            self.endpoint.fail,
        )
        request.decision_tag, request.ended = None, False
        self._point_to_point.post_receive(request)

    def _post(self, request: Receive, on_error: Callable[[BaseException], None]) -> None:
        super()._post(request, on_error)
        self.test(request)  # one that has taken an offer has not ended

    def test(self, request: Request) -> bool:
        if not isinstance(request, _GpuReceive):
            return super().test(request)
        with self._lock:
            if super().test(request) and request.decision_tag is not None:
                self._post_again(request)
            return request.ended and not request.group

    def _answer(self, request: _GpuReceive, tag: int, group: _Group | None) -> None:
        with self._lock:
            self.test(request)
            if request.is_decided:
                return
            if group and isinstance(request.target, GpuBuffer):
                request.group = group
                group.answered.append(request)
        answer = _ANSWER.pack(tag, bool(request.group))
        self._host.isend(answer, NOTHING, request.envelope.source, _ANSWER_TAG)

    # Waiting

    def wait(
        self, request: Request, timeout: float | None, enough: Callable[[], object] | None = None
    ) -> None:
        """Any wait serves all the offers of the communicator, since their order is not known."""

        def should_stop() -> object:
            return (enough and enough()) or (self._has_news() and not _one_group_at_a_time.locked())

        while True:
            super().wait(request, timeout, should_stop)
            if self.test(request):
                break
            if enough and enough():
                return
            if _one_group_at_a_time.acquire(blocking=False):
                try:
                    self._guarded(self._settle_offers)
                finally:
                    _one_group_at_a_time.release()
        if isinstance(request, _GpuReceive) and (staged := request.staged):
            request.target.assign(staged)
            request.staged = None

    def _has_news(self) -> bool:
        if self._offers:
            self._hear_answers()
        return bool(self._unanswered) or any(offer.is_due for offer in self._offers.copy().values())

    def _settle_offers(self) -> None:
        """Answer and decide whatever is due, until no decision is outstanding, and enqueue the transfers."""
        group = _Group()
        open_group = group if self._can_enqueue() else None
        while True:
            while self._unanswered:
                self._answer(*self._unanswered.pop(0), open_group)
            for offer in [offer for offer in self._offers.copy().values() if offer.is_due]:
                self._decide(offer, open_group if offer.answer else None)
            if not (request := next((each for each in group.answered if not each.is_decided), None)):
                break
            super().wait(request, self.endpoint.timeout, partial(self._is_worth_a_look, request))
        if self.watchdog and (group.offers or group.recvs):
            self._counters.paths["nccl"] += 1
            transfer(self.watchdog, [(each.decision.peer, each.data) for each in group.offers], group.recvs)
        for offer in group.offers:
            offer.is_in_group = False
        for request in group.answered:
            request.group = None

    def _is_worth_a_look(self, request: _GpuReceive) -> bool:
        return request.is_decided or self._has_news()

    def _guarded(self, action: Callable[[], None]) -> None:
        """A message that is half delivered cannot be taken back."""
        try:
            action()
        except BaseException as error:
            self.endpoint.fail(error)
            raise


def _unwrap(first: Envelope) -> tuple[Envelope, int | None]:
    """The envelope that the user's message has, and the tag of the decision if it came as an offer."""
    if not first.header.startswith(_MARK):
        return first, None
    _, decision_tag, nbytes = _OFFER.unpack_from(first.header)
    return first._replace(header=first.header[_OFFER.size :], nbytes=nbytes), decision_tag
