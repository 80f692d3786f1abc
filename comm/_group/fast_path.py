"""The Python half of a communicator's fast path. `csrc/fast_path/fast_path.h` says how the whole works."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from collectives.comm._base.arguments import LAST_TAG
from collectives.comm._base.buffer import Buffer
from collectives.comm._base.dtypes import OPAQUE_NUMBERS, UINT8
from collectives.comm._base.errors import has_passed_a_guard, is_outcome_of, tensor_has_moved
from collectives.comm._base.extension import core
from collectives.comm._base.pool import POOL, Bytes
from collectives.comm._engines.engine_set import EngineSet
from collectives.comm._engines.interface import Direct
from collectives.comm._engines.shared_memory import spins_for
from collectives.comm._runtime.control_plane import ControlPlane
from collectives.comm._runtime.packets import EAGER_BYTES
from collectives.comm._runtime.point_to_point import AWAY_SECONDS, CATCH_UP_POLLS
from collectives.comm._runtime.requests import Receive, Send
from collectives.comm._system.rank_info import is_oversubscribed
from collectives.comm._transport.interface import PAYLOAD_TAGS, PIECE_BYTES, Post, Transfer
from collectives.comm._transport.routed import RoutedTransport
from collectives.comm.protocol import Communicator

from .deferred import DeferredHandle, ReceiveHandle
from .guard import Attempt
from .handles import EndedHandle, Handle
from .patterns import Pattern, move, only
from .work_queue import WorkQueue

core.register_arrays(OPAQUE_NUMBERS, POOL.scratch)


class Hooks:
    """What the fast path has Python do for it."""

    def __init__(self, control: ControlPlane, engines: EngineSet, queue: WorkQueue) -> None:
        self._control, self._messages, self.queue = control, engines.messages, queue
        self.defer_receive, self._choose_engine = queue.messages.defer, engines.choose
        self.direct: dict[object, Direct | None] = {}

    def wait_in_round(self, call: str, transfers: list[Transfer]) -> None:
        endpoint = self._control.endpoint
        endpoint.in_collective = True  # after an error it stays so, for the notice of the failure
        self._control.wait(call=call).for_transfers(transfers)
        endpoint.in_collective = False

    def abandon_round(self, transfers: list[Transfer]) -> None:
        """The last one is the receive."""
        self._control.endpoint.abandon(transfers[-1:], transfers[:-1], self._control.frames)

    def move(
        self,
        comm: Communicator,
        call: str,
        pattern: Pattern,
        source: Bytes,
        target: Bytes,
        cuts: list[int],
        lengths: list[int],
    ) -> None:
        """Have the engines move what did not fit in that round. The numbers are bytes."""
        dtype = pattern.dtype if pattern.op and pattern.dtype else UINT8
        sent = [stop - start for start, stop in pairwise(cuts)] or only(
            pattern.receiver or 0, len(source), comm.size
        )
        self.move_buffers(
            comm,
            call,
            pattern,
            Buffer(source.view(dtype.numpy), dtype),
            Buffer(target.view(dtype.numpy), dtype),
            [nbytes // dtype.itemsize for nbytes in sent],
            [nbytes // dtype.itemsize for nbytes in lengths],
        )

    def move_buffers(
        self,
        comm: Communicator,
        call: str,
        pattern: Pattern,
        source: Buffer,
        target: Buffer,
        sent: list[int],
        received: list[int],
    ) -> None:
        self._control.call = call
        move(comm, pattern, source, target, sent, received)
        self._control.call = None

    def find_direct(self, key: object, call: str, pattern: Pattern, like: Buffer) -> Direct | None:
        """Collective: have the engine of such device buffers fill in `direct[key]`."""
        if key not in self.direct:
            engine: Any = self._choose_engine(None, like)
            self.direct[key] = engine.direct(call, pattern)
        return self.direct[key]

    def adopt_send(self, dest: int, tag: int, *moving: Any) -> Send:
        self._messages.adopt(request := Send(dest, tag), *moving)
        return request

    def adopt_receive(self, source: int, tag: int, *moving: Any) -> Receive:
        self._messages.adopt(request := Receive(source, tag, lambda envelope: None), *moving)
        return request

    def wait(self, call: str, send: Send | None, receive: Receive | None) -> None:
        def wait(attempt: Attempt) -> None:
            attempt.has_effect = True
            for request in filter(None, (receive, send)):
                self._messages.wait(request, self._control.endpoint.timeout)

        self.queue.messages.start(call, wait)

    def track(self, send: Send, nbytes: int) -> Handle[None]:
        self._messages.keep_moving(send)
        return self.queue.messages.track_send(send, nbytes)

    def watch_deferred(self) -> bool:
        return self._control.endpoint.transport.thread_safe and self.queue.worker.watch_deferred()

    def refuse_moved_tensor(self) -> None:
        raise tensor_has_moved()

    def fail(self, error: BaseException) -> None:
        if not (has_passed_a_guard(error) or is_outcome_of(error, id(self))):
            self.queue.guard.release_locks(is_collective=False)
            self.queue.counters.fail(None, error)
            self._control.fail(error)


class ForFrames(NamedTuple):
    memory: memoryview
    inline_bytes: int
    segment: "core.Segment | None"  # that of this host's ranks
    ranks: list[int]
    hops: list[tuple[int, int, int, int]]


class ForCollectives(NamedTuple):
    segment: "core.Segment | None"  # if all the ranks share one. Otherwise they meet in the frames
    frames: ForFrames
    deferred: list[Any]
    handle_type: type


class ForMessages(NamedTuple):
    """C only looks at the dicts, to learn whether Python has something that must come first."""

    acquire: Callable[[bool], bool]  # these three are the progress engine's lock's
    release: Callable[[], None]
    is_owned: Callable[[], bool]
    isend: Post  # these four are the network's
    irecv: Post
    poll: Callable[[memoryview], bool]
    longest_eager: Callable[[int], int]
    packet: memoryview
    unexpected: dict[Any, Any]
    posted: dict[Any, Any]
    deferred_receives: list[Any]
    moving: dict[Any, Any]
    close_notices: dict[Any, Any]
    payload_numbers: Iterator[int]
    eager_bytes: int
    piece_bytes: int
    last_tag: int
    first_payload_tag: int
    payload_tags: int
    catch_up_polls: int
    away_seconds: float
    sent_handle_type: type
    receive_handle_type: type


def make_fast_path(control: ControlPlane, engines: EngineSet, queue: WorkQueue) -> "core.FastPath":
    endpoint, frames = control.endpoint, control.frames
    transport, point_to_point = endpoint.transport, endpoint.point_to_point
    assert isinstance(transport, RoutedTransport)
    lock: Any = control.progress.lock  # the stubs of `RLock` lack `_is_owned`
    return core.FastPath(
        *(transport.rank, transport.size, transport.queues),
        hooks=Hooks(control, engines, queue),
        spins=spins_for(is_oversubscribed(engines.ranks.core_share)),
        has_device=engines.device is not None,
        for_collectives=ForCollectives(
            engines.segment,
            ForFrames(
                frames.memory, frames.inline_bytes, endpoint.segment, control.frame_ranks, control.hops
            ),
            queue.worker.deferred,
            DeferredHandle,
        ),
        for_messages=ForMessages(
            *(lock.acquire, lock.release, lock._is_owned),
            *(transport.network.isend, transport.network.irecv, transport.network.poll),
            longest_eager=transport.network.longest_eager,
            packet=point_to_point.packet,
            unexpected=point_to_point.matcher.messages,
            posted=point_to_point.matcher.receives,
            deferred_receives=point_to_point.matcher.deferred,
            moving=point_to_point.moving,
            close_notices=endpoint.close_notices,
            payload_numbers=point_to_point.payload_numbers,
            eager_bytes=EAGER_BYTES,
            piece_bytes=PIECE_BYTES,
            last_tag=LAST_TAG,
            first_payload_tag=PAYLOAD_TAGS.start,
            payload_tags=len(PAYLOAD_TAGS),
            catch_up_polls=CATCH_UP_POLLS,
            away_seconds=AWAY_SECONDS,
            sent_handle_type=EndedHandle,
            receive_handle_type=ReceiveHandle,
        ),
    )
