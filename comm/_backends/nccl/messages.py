"""Messages of GPU data: over NCCL if both ranks are waiting for them, and otherwise through the host.

`offers.py` describes the protocol. This module runs it.
"""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import count

from collectives.comm._base.buffer import Buffer
from collectives.comm._base.counters import Counters, running
from collectives.comm._base.threads import this_thread
from collectives.comm._cuda.buffer import GpuBuffer
from collectives.comm._group.worker import Worker
from collectives.comm._runtime.endpoint import Endpoint
from collectives.comm._runtime.messages import Messages
from collectives.comm._runtime.requests import Receive, Request, Send
from collectives.comm.protocol import Accept, Envelope
from collectives.topology._estimates import ESTIMATES

from . import order
from .engine import transfer
from .offers import (
    ANSWER,
    ANSWER_TAG,
    FIRST_TAG,
    NO_DATA,
    OVER_NCCL,
    STAGED,
    TAGS,
    Group,
    Incoming,
    Offer,
    unwrap,
)
from .watchdog import Watchdog

#: How long a sender waits for the answer, besides the time that staging would take.
READY_TIMEOUT = float(os.environ.get("COLLECTIVES_GPU_SEND_WAIT", 5e-3))
_SMALL_BYTES = 4096  # staged at once, so that a short send never waits for its receiver
_LONGEST_SLEEP = 0.05

_one_group_at_a_time = threading.Lock()


class _GpuReceive(Receive):
    __slots__ = ("incoming",)

    def __init__(self, source: int | None, tag: int | None, incoming: Incoming) -> None:
        super().__init__(source, tag, incoming.accept_first)
        self.incoming = incoming


class GpuMessages(Messages):
    """Whoever takes an offer out of `_offers` decides it, and likewise answers one from `_unanswered`."""

    def __init__(self, endpoint: Endpoint, counters: Counters) -> None:
        super().__init__(endpoint)
        self._host = Messages(endpoint)
        self.watchdog: Watchdog | None = None
        self._counters = counters
        self._tags = count(step=2)
        self._offers: dict[int, Offer] = {}  # by their tags
        self._unanswered: dict[Incoming, None] = {}
        self._timer = Worker(self._lock)
        self._stager = Worker(self._lock)  # it waits for the GPU, which the timer must never do

    def _can_enqueue(self) -> bool:
        """Background collectives could be enqueued before the message on one rank, and after on another."""
        return self.watchdog is not None and order.is_quiet() and not this_thread.is_ours

    def close(self) -> None:
        self._timer.stop()
        self._stager.stop()

    # Sending

    def _start_send(self, request: Send, header: bytes, data: Buffer) -> None:
        if not isinstance(data, GpuBuffer):
            return super()._start_send(request, header, data)
        dest, transport = request.peer, self.endpoint.transport
        is_worth_it = data.nbytes > _SMALL_BYTES and dest != transport.rank
        if not (is_worth_it and transport.thread_safe and self._can_enqueue()):
            return super()._start_send(request, header, data.to_host())
        offer = Offer(data, dest, FIRST_TAG + next(self._tags) % TAGS)
        self.adopt(request, 0, [offer], None)
        self._offers[offer.tag] = offer
        self._tell(offer, offer.header(header), NO_DATA, request.tag)
        deadline = time.monotonic() + READY_TIMEOUT + data.nbytes / ESTIMATES["pcie"].bandwidth
        self._timer.submit(partial(self._guarded, self._decide_at, deadline, offer.tag))

    def _tell(self, offer: Offer, header: bytes, data: Buffer, tag: int) -> None:
        offer.sends.append(self._host.isend(header, data, offer.dest, tag))

    def _decide_at(self, deadline: float, tag: int) -> None:
        while tag in self._offers and (left := deadline - time.monotonic()) > 0 and not self.endpoint.closed:
            time.sleep(min(left, _LONGEST_SLEEP))
        self._decide(tag, None)

    def _decide(self, tag: int, group: Group | None) -> None:
        """Without a group, the data goes through the host."""
        if offer := self._offers.pop(tag, None):
            self._tell(offer, OVER_NCCL if group else STAGED, NO_DATA, tag)
            if group:
                group.offers.append(offer)
            else:
                self._stager.submit(partial(self._guarded, self._stage, offer))

    def _stage(self, offer: Offer) -> None:
        running.operation = offer.operation
        self._tell(offer, b"", offer.data.to_host(), offer.tag + 1)
        offer.is_handed_over = True

    def _answered_offers(self) -> list[Offer]:
        """Answers that come too late are dropped here, or with the communicator."""
        matcher = self._point_to_point.matcher
        with self._lock:
            while answer := matcher.oldest_message(None, ANSWER_TAG):
                matcher.remove_message(answer)
                tag, is_ready = ANSWER.unpack(answer.envelope.header)
                if offer := self._offers.get(tag):
                    offer.answer = is_ready
        return [offer for offer in self._offers.copy().values() if offer.answer is not None]

    # Receiving

    def new_receive(self, source: int | None, tag: int | None, accept: Accept) -> Receive:
        return _GpuReceive(source, tag, Incoming(accept, self._post_rest, self._unanswered))

    def recv(self, source: int | None, tag: int | None, accept: Accept, timeout: float | None) -> Envelope:
        return unwrap(super().recv(source, tag, accept, timeout))[0]

    def _answer(self, group: Group | None) -> None:
        with self._lock:
            taken = list(self._unanswered)
            self._unanswered.clear()
            for incoming in taken:
                if group and incoming.is_for_gpu:
                    incoming.group = group
                    group.answered.append(incoming)
        for incoming in taken:
            answer = ANSWER.pack(incoming.tag, bool(incoming.group))
            self._host.isend(answer, NO_DATA, incoming.envelope.source, ANSWER_TAG)

    # Waiting

    def test(self, request: Request) -> bool:
        if not super().test(_latest_part(request)) or not self.has_ended(request):
            return False
        if isinstance(request, _GpuReceive):
            request.incoming.land()
        return True

    def has_ended(self, request: Request) -> bool:
        with self._lock:
            is_in_group = isinstance(request, _GpuReceive) and request.incoming.group
            return request.ended and _latest_part(request).ended and not is_in_group

    def is_over(self, request: Request) -> bool:
        return super().is_over(_latest_part(request))

    def wait(
        self, request: Request, timeout: float | None, enough: Callable[[], object] | None = None
    ) -> None:
        """Any wait serves all the offers of the communicator, since the peers' order is not known."""

        def should_stop() -> object:
            return (enough and enough()) or (self._has_news() and not _one_group_at_a_time.locked())

        while not (self.test(request) or (enough and enough())):
            part = _latest_part(request)
            self._host.wait(part, timeout if part is request else self.endpoint.timeout, should_stop)
            if self._has_news() and _one_group_at_a_time.acquire(blocking=False):
                try:
                    self._guarded(self._settle_offers)
                finally:
                    _one_group_at_a_time.release()

    def _has_news(self) -> bool:
        return bool(self._unanswered or (self._offers and self._answered_offers()))

    def _settle_offers(self) -> None:
        """Answer and decide what can be, until no decision is outstanding, and enqueue the transfers."""
        group = Group()
        open_group = group if self._can_enqueue() else None
        while True:
            self._answer(open_group)
            with self._lock:
                awaited = next((each.rest for each in group.answered if not each.is_decided), None)
            for offer in self._answered_offers():
                self._decide(offer.tag, open_group if offer.answer else None)
            if awaited is None:
                break
            self._host.wait(awaited, self.endpoint.timeout, self._has_news)
        if self.watchdog and (group.offers or group.recvs):
            self._counters.paths["nccl"] += 1
            transfer(self.watchdog, [(offer.dest, offer.data) for offer in group.offers], group.recvs)
        for offer in group.offers:
            offer.is_handed_over = True
        for incoming in group.answered:
            incoming.group = None

    def _guarded(self, action: Callable[..., None], *args: object) -> None:
        """A message that is half delivered cannot be taken back."""
        try:
            action(*args)
        except BaseException as error:
            self.endpoint.fail(error)
            raise


def _latest_part(request: Request) -> Request:
    return (isinstance(request, _GpuReceive) and request.incoming.rest) or request
