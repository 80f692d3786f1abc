"""Starting requests, and waiting for them. A blocking message is a request that is waited for."""

from collections.abc import Callable

from collectives.comm._base.buffer import Buffer
from collectives.comm._base.errors import (
    DistributedError,
    PeerLostError,
    UsageError,
    in_call,
    is_from_signal_handler,
)
from collectives.comm._transport.interface import Transfer
from collectives.comm.protocol import Accept, Envelope, Meanwhile

from .endpoint import Endpoint
from .matching import DeferredReceive
from .point_to_point import AWAKE_FOR_TRANSFER
from .requests import Receive, Request, Send
from .waiting import Wait

_MOST_TAGS_SHOWN = 16


class Messages:
    """One endpoint's messages of host data. It has no state of its own, and any thread may call it.

    It takes the progress engine's lock for each look at a request, and waits without it.
    """

    new_receive: Callable[[int | None, int | None, Accept], Receive] = Receive

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._point_to_point, self._lock = endpoint.point_to_point, endpoint.progress.lock

    def send(self, header: bytes, data: Buffer, dest: int, tag: int, meanwhile: Meanwhile = None) -> None:
        self.endpoint.check("send")
        request = Send(dest, tag)
        try:
            self._start_send(request, header, data)
            error = self.finish_send(request, meanwhile)
        except BaseException as raised:
            self.give_up(request, raised)
            raise
        if error:
            raise error

    def finish_send(self, request: Send, meanwhile: Meanwhile) -> Exception | None:
        """Call `meanwhile`, and wait. If that raises an error which leaves the communicator usable, the
        message is seen to its end all the same, and the error is returned."""
        error = None
        if meanwhile and not request.abandoned:
            try:
                meanwhile()
            except Exception as raised:
                if (
                    self.endpoint.failure
                    or isinstance(raised, TimeoutError)
                    or is_from_signal_handler(raised)
                ):
                    raise
                error = raised
        if not request.ended:
            self.wait(request, self.endpoint.timeout)
        return error

    def adopt(self, request: Request, payload_number: int, transfers: list[Transfer], memory: object) -> None:
        with self._lock:
            self._point_to_point.adopt(request, payload_number, transfers, memory)

    def recv(self, source: int | None, tag: int | None, accept: Accept, timeout: float | None) -> Envelope:
        self.endpoint.check("recv")
        request = self.new_receive(source, tag, accept)
        try:
            self.wait(request, timeout)
        except BaseException as error:
            self.give_up(request, error)
            raise
        if request.error:
            try:
                raise request.error
            finally:
                request.error = None  # its traceback holds the request, and with it the user's tensor
        return request.envelope

    def isend(self, header: bytes, data: Buffer, dest: int, tag: int) -> Send:
        self.endpoint.check("send")
        request = Send(dest, tag)
        try:
            self._start_send(request, header, data)
            self.keep_moving(request)
        except BaseException as error:
            self.give_up(request, error)
            raise
        return request

    def irecv(
        self, source: int | None, tag: int | None, accept: Accept, on_error: Callable[[BaseException], None]
    ) -> Receive:
        """Any thread may call `accept`, with the lock held. If that raises, `on_error` is called too."""
        request = self.new_receive(source, tag, accept)
        self._post(request, on_error)
        return request

    def post_rest(self, source: int, tag: int, buffer: Buffer) -> Receive:
        """For an `accept` whose message goes on in another one. `wait_for_rest` must follow."""
        self._post_rest(request := Receive(source, tag, lambda envelope: buffer))
        return request

    def _post_rest(self, request: Receive) -> None:
        request.on_error = self.endpoint.fail
        with self._lock:
            self._point_to_point.post_receive(request)
        self.keep_moving(request)

    def wait_for_rest(self, request: Receive) -> None:
        """Half a message cannot be put back, so the communicator fails if the rest does not come."""
        try:
            self.wait(request, self.endpoint.timeout)
        except DistributedError as error:
            self.endpoint.fail(error)
            raise

    def defer(self, receive: DeferredReceive, is_short: bool) -> bool:
        """The fast path calls it, with the lock held. A short message holds no sender up, so it is not worth
        a thread, which would take turns with the user's code on the rank's core."""
        if not is_short and self.endpoint.transport.thread_safe:
            self.endpoint.progress.poll_in_background()
        return self._point_to_point.matcher.defer(receive)

    def post_deferred(self) -> None:
        with self._lock:
            self._point_to_point.matcher.post_deferred()

    def peek(self, source: int | None, tag: int | None) -> Envelope | None:
        """The envelope of the message that `recv` would get, if that has arrived."""
        self.endpoint.check("poll")
        with self._lock:
            self.endpoint.progress.poll()
            self._point_to_point.catch_up()
            message = self._point_to_point.matcher.oldest_message(source, tag)
        return message.envelope if message else None

    def _start_send(self, request: Send, header: bytes, data: Buffer) -> None:
        with self._lock:
            self._point_to_point.collect()
            if request.peer in self.endpoint.close_notices:
                request.abandoned = True  # the wait for it says what became of the peer
            else:
                self._point_to_point.start_send(request, header, data)

    def _post(self, request: Receive, on_error: Callable[[BaseException], None]) -> None:
        self.endpoint.check("recv")
        request.on_error = on_error
        with self._lock:
            self._point_to_point.post_receive(request)
        self.keep_moving(request)

    def keep_moving(self, request: Request) -> None:
        if not request.ended and self.endpoint.transport.thread_safe and self.endpoint.peers:
            with self._lock:
                self.endpoint.progress.poll_in_background()

    def test(self, request: Request) -> bool:
        """Whether the request has ended."""
        with self._lock:
            if self.endpoint.closed:  # the transport may be gone
                return request.ended
            if self._point_to_point.test(request):
                return True
            if isinstance(request, Send):  # its receiver may be sending to us, and waiting likewise
                self._point_to_point.poll()
            return request.ended

    def has_ended(self, request: Request) -> bool:
        """As far as the last poll knows."""
        return request.ended

    def is_over(self, request: Request) -> bool:
        """Whether a wait for it would soon return or raise, as far as the last poll knows."""
        endpoint = self.endpoint
        if request.ended or endpoint.closed or endpoint.failure:
            return True
        if not endpoint.close_notices:
            return False
        peers = self.peers_of(request)
        if endpoint.dead_ranks.intersection(peers):
            return True
        return bool(peers) and all(peer in endpoint.close_notices for peer in peers)

    def peers_of(self, request: Request) -> list[int]:
        """The other ranks that could end it."""
        peer = request.peer
        return self.endpoint.peers if peer is None else [peer] * (peer != self.endpoint.transport.rank)

    def wait(
        self, request: Request, timeout: float | None, enough: Callable[[], object] | None = None
    ) -> None:
        """Until the request has ended, or `enough()`. If it raises, the request is still open.

        `timeout` is for a message to arrive. Data that is under way has the communicator's deadline.
        """
        transport = self.endpoint.transport
        for _ in range(transport.spins):
            if self.test(request) or (enough and enough()):
                return
            transport.pause(0)
        while not (self.test(request) or (enough and enough())):
            self._wait_for_change(request, timeout, enough)

    def _wait_for_change(
        self, request: Request, timeout: float | None, enough: Callable[[], object] | None
    ) -> None:
        def stage() -> tuple[bool, bool, int]:
            message = request.message if isinstance(request, Receive) else None
            # Its own transfers may be queued behind those of other messages.
            moved = sum(self._point_to_point.transfers_ended[peer] for peer in peers) if request.begun else 0
            return request.begun, message is not None and not message.cancelled, moved

        endpoint, peers, what = self.endpoint, self.peers_of(request), str(request)
        begun, sent, _ = before = stage()
        if not peers:
            endpoint.check(what)
            if self.test(request):  # another thread has just sent it
                return
            raise in_call(
                what, UsageError("this rank has sent itself no such message, so none can ever come")
            )
        wait = (
            Wait(endpoint, what, endpoint.timeout, peers, AWAKE_FOR_TRANSFER, sent)
            if begun
            else Wait(endpoint, what, timeout, peers)
        )
        try:
            wait.until(lambda: self.test(request) or stage() != before or (enough and enough()))
        except BaseException as error:
            if not begun:
                self._note_waiting_tags(error, peers)
            raise

    def _note_waiting_tags(self, error: BaseException, peers: list[int]) -> None:
        with self._lock:
            tags = sorted(
                {each.tag for each in self._point_to_point.matcher.envelopes() if each.source in peers}
            )
        if tags:
            error.add_note(f"Messages not yet received from there have tags {tags[:_MOST_TAGS_SHOWN]}.")

    def give_up(self, request: Request, error: BaseException) -> None:
        """Drop a request. A message that has begun cannot be taken back, so the communicator then fails."""
        with self._lock:
            self._point_to_point.abandon(request)
            if request.begun or isinstance(error, PeerLostError):
                self.endpoint.fail(error)
