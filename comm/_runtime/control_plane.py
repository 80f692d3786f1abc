"""The steps that all ranks take together: an all-gather of bytes, and transfers of buffers."""

import marshal
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

import numpy as np

from collectives.comm._base.pool import Bytes
from collectives.comm._transport.interface import AGREEMENT_TAG, DATA_TAG, PIECE_BYTES, Transfer, post_pieces
from collectives.comm.protocol import Meanwhile, Timeout, Transfers

from .endpoint import Endpoint
from .point_to_point import AWAKE_FOR_TRANSFER
from .waiting import AWAKE_FOR_ARRIVAL, Wait, spin

if TYPE_CHECKING:
    from collectives.comm._core import Segment
    from collectives.topology import Topology

Ts = TypeVarTuple("Ts")
T = TypeVar("T")

_Parts = Sequence[tuple[int, Bytes | bytes | memoryview]]  # a peer, and memory

_INBOX_BYTES = 1 << 16
_PIECE_SECONDS, _SHORTEST_PIECE = 250e-6, 1 << 15


class ControlPlane:
    """A communicator's collective steps. Each one either completes on this rank or fails the endpoint.

    It has no lock: the work queue lets one thread at a time make a collective call.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._transport = endpoint.transport
        self.rank, self.progress = endpoint.transport.rank, endpoint.progress
        self._inbox = np.empty(_INBOX_BYTES, np.uint8).data
        self.call: str | None = None  # the name of the call that is running
        self.timeout: Timeout = ...  # and its deadline, if that is not the communicator's
        self.calls_made = 0
        self._longest_pieces = [PIECE_BYTES] * self._transport.size
        self._pieces = self._longest_pieces[:]  # of data, by peer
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
        self._hops = [
            (around[d if swaps else -d][0], around[d][0], sum(map(len, around[: min(d, total - d)])))
            for d in (1 << step for step in range((total - 1).bit_length()))
        ]
        self._order = np.argsort([rank for group in around for rank in group]).tolist()

    def fit_pieces(self, topology: "Topology") -> None:
        """Send short pieces over slow links. MPI shakes hands before a long one, and on a slow link
        the handshake queues behind the data."""
        me = self._transport.rank
        for peer in self.endpoint.peers:
            if bandwidth := max(topology.bandwidth(me, peer), topology.bandwidth(peer, me)):
                self._pieces[peer] = min(max(int(bandwidth * _PIECE_SECONDS), _SHORTEST_PIECE), PIECE_BYTES)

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
        """Every rank's bytes, in rank order. No rank returns before all have called."""
        segment = self._segment
        return self.step(
            segment.all_gather if segment and self._one_group else self._all_gather_by_hosts, blob
        )

    def _all_gather_by_hosts(self, blob: bytes) -> list[bytes]:
        segment = self._segment
        blobs = segment.all_gather(blob) if segment else [blob]
        if self._one_group:
            return blobs
        if self._leads:
            for dest, source, count in self._hops:
                blobs += marshal.loads(self._swap(marshal.dumps(blobs[:count]), dest, source))
            blobs = [blobs[index] for index in self._order]
            if segment:
                segment.all_gather(marshal.dumps(blobs))
            return blobs
        assert segment
        everyone: list[bytes] = marshal.loads(segment.all_gather(b"")[0])
        return everyone

    def _swap(self, outgoing: bytes, dest: int, source: int) -> memoryview:
        """Send and receive bytes of any length. A long message is announced by its length."""
        inbox, fits = self._inbox, len(outgoing) < _INBOX_BYTES
        first = b"\0" + outgoing if fits else b"\1" + len(outgoing).to_bytes(8, "little")
        self._move([(dest, first)], [(source, inbox)], AGREEMENT_TAG, AWAKE_FOR_ARRIVAL)
        if fits and not inbox[0]:
            return inbox[1:]
        incoming = np.empty(int.from_bytes(inbox[1:9], "little"), np.uint8).data if inbox[0] else None
        sends, recvs = (
            [] if fits else [(dest, memoryview(outgoing))],
            [(source, incoming)] if incoming else [],
        )
        self._move(sends, recvs, AGREEMENT_TAG, AWAKE_FOR_TRANSFER)
        return incoming or inbox[1:]

    def transfer(self, sends: Transfers, recvs: Transfers, meanwhile: Meanwhile = None) -> None:
        """Within a step: start all transfers of host buffers, call `meanwhile`, then wait."""
        outgoing = [(peer, buffer.memory()) for peer, buffer in sends if buffer.count]
        incoming = [(peer, buffer.memory()) for peer, buffer in recvs if buffer.count]
        self._move(outgoing, incoming, DATA_TAG, AWAKE_FOR_TRANSFER, meanwhile)

    def _move(
        self, sends: _Parts, recvs: _Parts, tag: int, awake: float, meanwhile: Meanwhile = None
    ) -> None:
        transport, pieces = self._transport, self._pieces if tag == DATA_TAG else self._longest_pieces
        incoming: list[Transfer] = []
        outgoing: list[Transfer] = []
        try:
            for peer, memory in recvs:
                post_pieces(incoming, transport.irecv, memory, peer, tag, pieces[peer])
            for peer, memory in sends:
                post_pieces(outgoing, transport.isend, memory, peer, tag, pieces[peer])
            if meanwhile:
                meanwhile()
            if not spin(transfers := outgoing + incoming, transport):
                self.wait(awake).for_transfers(transfers)
        except BaseException:
            self.endpoint.abandon(incoming, outgoing, (sends, recvs))
            raise

    def describe(self, call: str | None = None) -> str:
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
