"""The steps that all ranks take together: an all-gather of bytes, and transfers of buffers."""

from collections.abc import Callable, Sequence
from itertools import accumulate, count
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

from collectives.comm._transport.interface import (
    AGREEMENT_TAG,
    DATA_TAG,
    LONG_DEADLINE,
    LONG_PIECE_BYTES,
    PIECE_BYTES,
    Transfer,
    post_pieces,
)
from collectives.comm.protocol import Meanwhile, Timeout, Transfers

from .endpoint import Endpoint
from .frames import FROM_FAST_PATH, LAST, MORE, Frames
from .point_to_point import AWAKE_FOR_TRANSFER
from .waiting import AWAKE_FOR_ARRIVAL, Wait, spin

if TYPE_CHECKING:
    from collectives.comm._core import Segment
    from collectives.topology import Topology

Ts = TypeVarTuple("Ts")
T = TypeVar("T")

_PIECE_SECONDS, _SHORTEST_PIECE = 250e-6, 1 << 15


class ControlPlane:
    """A communicator's collective steps. Each one either completes on this rank or fails the endpoint.

    It has no lock: the work queue lets one thread at a time make a collective call.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._transport = endpoint.transport
        self.rank, self.progress = endpoint.transport.rank, endpoint.progress
        self.frames = Frames(self._transport.size)
        self.call: str | None = None  # the name of the call that is running
        self.timeout: Timeout = ...  # and its deadline, if that is not the communicator's
        self.calls_made = 0
        self._pieces = [PIECE_BYTES] * self._transport.size  # of data, by peer
        self.regroup([[rank] for rank in range(self._transport.size)], None)

    def check(self, call: str) -> None:
        self.endpoint.check(call)

    def fail(self, error: BaseException) -> None:
        self.endpoint.fail(error)

    def regroup(self, groups: Sequence[Sequence[int]], segment: "Segment | None") -> None:
        """Let each group of ranks meet in its segment, and only its first rank use the transport."""
        self.endpoint.segment = self._segment = segment
        self._one_group = len(groups) == 1
        mine = next(index for index, group in enumerate(groups) if self._transport.rank in group)
        self._leads = groups[mine][0] == self._transport.rank
        # At distance d, a leader passes on the first d groups that it holds. With a power of two it swaps
        # with one partner, so replies carry TCP's acknowledgements; otherwise this is Bruck's all-gather.
        total = len(groups)
        swaps = total.bit_count() == 1
        around = [groups[mine ^ i if swaps else (mine + i) % total] for i in range(total)]
        ranks_before = list(accumulate(map(len, around), initial=0))
        self.hops = [  # to whom, from whom, how many frames to send, and how many are here by then
            (around[d if swaps else -d][0], around[d][0], ranks_before[min(d, total - d)], ranks_before[d])
            for d in (1 << step for step in range((total - 1).bit_length()))
            if self._leads
        ]
        self.frame_ranks = [rank for group in around for rank in group]

    def agree_on_pieces(self) -> None:
        """Collective, before any message. Every piece must get through within every rank's deadline."""
        timeout = self.endpoint.timeout
        is_patient = timeout is None or timeout >= LONG_DEADLINE
        if all(self.all_gather(b"patient" * is_patient)):
            self.endpoint.point_to_point.payloads.piece_bytes = LONG_PIECE_BYTES
            if self.endpoint.fast_path:
                self.endpoint.fast_path.piece_bytes = LONG_PIECE_BYTES
            self._pieces = [LONG_PIECE_BYTES if piece == PIECE_BYTES else piece for piece in self._pieces]

    def fit_pieces(self, topology: "Topology") -> None:
        """Send short pieces over slow links. MPI shakes hands before a long one, and on a slow link
        the handshake queues behind the data. Plans avoid slow links, which the agreement round cannot."""
        me = self._transport.rank
        for peer in self.endpoint.peers:
            if bandwidth := max(topology.bandwidth(me, peer), topology.bandwidth(peer, me)):
                self._pieces[peer] = min(max(int(bandwidth * _PIECE_SECONDS), _SHORTEST_PIECE), PIECE_BYTES)
        self.frames.limit_to(min(self._pieces))

    def step(self, action: Callable[[*Ts], T], *args: *Ts) -> T:
        """Run one collective step. If it breaks off, so does the communicator."""
        endpoint = self.endpoint
        endpoint.check(self.call or "collective")
        endpoint.in_collective = True
        try:
            result = action(*args)
            endpoint.steps_in_python += 1
            return result
        except BaseException as error:
            endpoint.fail(error)
            raise
        finally:
            endpoint.in_collective = False

    def all_gather(self, blob: bytes) -> list[bytes]:
        """Every rank's bytes, in rank order. No rank returns before all have called.

        A rank that has posted from the fast path now declines its call and comes here, so all start again.
        """
        segment = self._segment
        gather = segment.all_gather if segment and self._one_group else self._all_gather_in_frames
        while (blobs := self.step(gather, blob)) is None:
            pass
        return blobs

    def _all_gather_in_frames(self, blob: bytes) -> list[bytes] | None:
        frames, blobs = self.frames, [b""] * self._transport.size
        for start in count(0, frames.longest):
            stop = start + frames.longest
            frames.put_own(blob[start:stop], MORE if stop < len(blob) else LAST)
            self.gather_frames()
            marks = set()
            for rank, (mark, content) in zip(self.frame_ranks, frames, strict=True):
                blobs[rank] += content
                marks.add(mark)
            if FROM_FAST_PATH in marks:
                return None
            if MORE not in marks:
                break
        return blobs

    def gather_frames(self) -> None:
        """Within a step: add the other ranks' frames to this rank's, in the order of `frame_ranks`."""
        frames, segment = self.frames, self._segment
        memory, end_of = frames.memory, frames.end_of
        if segment:
            segment.relay(memory, end_of(1), True)
        for dest, source, sent, held in self.hops:
            self._swap(memory[: end_of(sent)], dest, memory[end_of(held) :], source)
        if segment:
            segment.relay(memory, end_of(frames.size) if self._leads else 0, False)

    def _swap(self, outgoing: memoryview, dest: int, incoming: memoryview, source: int) -> None:
        transport = self._transport
        sends: list[Transfer] = []
        recvs: list[Transfer] = []
        try:
            sends += map(transport.isend, (outgoing,), (dest,), (AGREEMENT_TAG,))
            recvs += map(transport.irecv, (incoming,), (source,), (AGREEMENT_TAG,))
            if not spin(transfers := sends + recvs, transport):
                self.wait(AWAKE_FOR_ARRIVAL).for_transfers(transfers)
        except BaseException:
            self.endpoint.abandon(recvs, sends, self.frames)
            raise

    def transfer(self, sends: Transfers, recvs: Transfers, meanwhile: Meanwhile = None) -> None:
        """Within a step: start all transfers of host buffers, call `meanwhile`, then wait."""
        transport, pieces = self._transport, self._pieces
        incoming: list[Transfer] = []
        outgoing: list[Transfer] = []
        try:
            for peer, buffer in recvs:
                if buffer.count:
                    post_pieces(incoming, transport.irecv, buffer.memory(), peer, DATA_TAG, pieces[peer])
            for peer, buffer in sends:
                if buffer.count:
                    post_pieces(outgoing, transport.isend, buffer.memory(), peer, DATA_TAG, pieces[peer])
            if meanwhile:
                meanwhile()
            if not spin(transfers := outgoing + incoming, transport):
                self.wait(AWAKE_FOR_TRANSFER).for_transfers(transfers)
        except BaseException:
            self.endpoint.abandon(incoming, outgoing, (sends, recvs))
            raise

    def describe(self, call: str | None = None) -> str:
        if self.endpoint.starting_in:
            return self.endpoint.starting_in
        number = self.calls_made + self.endpoint.fast_path_calls + 1
        name = call or self.call
        return f"{name} (collective #{number})" if name else "a collective"

    def wait(self, awake: float = AWAKE_FOR_ARRIVAL, call: str | None = None) -> Wait:
        timeout = self.endpoint.timeout if self.timeout is ... else self.timeout
        return Wait(self.endpoint, self.describe(call), timeout, awake=awake)

    def watch(self, call: str | None) -> Callable[[], float]:
        """The segment's wait has become long. `call` is set if it is on the fast path."""
        wait, endpoint, segment = self.wait(awake=0, call=call), self.endpoint, self._segment
        assert segment
        last_round = segment.round

        def tick() -> float:
            nonlocal last_round
            if segment.round != last_round:
                last_round = segment.round
                wait.progressed()
            was_inside, endpoint.in_collective = endpoint.in_collective, True
            seconds = wait.tick()
            endpoint.in_collective = was_inside
            return seconds and max(seconds, 5e-4)  # the futex wakes us, so there is no hurry

        return tick
