"""The steps that all ranks take together: an all-gather of bytes, and transfers of buffers."""

import marshal
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

import numpy as np

from collectives.comm._transport.interface import CONTROL_TAG, DATA_TAG, PIECE_BYTES, Request, post_pieces
from collectives.comm.protocol import Meanwhile, Transfers

from .endpoint import Endpoint
from .waiting import ARRIVAL, TRANSFER, Wait, spin

if TYPE_CHECKING:
    from collectives.comm._core import Segment
    from collectives.topology import Topology

Ts = TypeVarTuple("Ts")
T = TypeVar("T")

_INBOX_BYTES = 1 << 16
_PIECE_SECONDS, _SHORTEST_PIECE = 250e-6, 1 << 15


class ControlPlane:
    """A communicator's collective steps. Each one either completes on this rank or fails the endpoint.

    It has no lock: the work queue lets one thread at a time make a collective call.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._transport = endpoint.transport
        self._inbox = np.empty(_INBOX_BYTES, np.uint8).data
        self.timeout = endpoint.timeout  # of the current call
        self.call: str | None = None  # its name
        self.calls_made = 0
        self.check = endpoint.check
        self.fail = endpoint.fail
        self._pieces = [PIECE_BYTES] * self._transport.size  # by peer
        self.regroup([[rank] for rank in range(self._transport.size)], None)

    def regroup(self, groups: Sequence[Sequence[int]], segment: "Segment | None") -> None:
        """Let each group of ranks meet in its segment, and only its first rank use the transport."""
        self._endpoint.segment = self._segment = segment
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
        for peer in self._endpoint.peers:
            if bandwidth := max(topology.bandwidth(me, peer), topology.bandwidth(peer, me)):
                self._pieces[peer] = min(max(int(bandwidth * _PIECE_SECONDS), _SHORTEST_PIECE), PIECE_BYTES)

    def step(self, action: Callable[[*Ts], T], *args: *Ts) -> T:
        """Run one collective step. If it breaks off, so does the communicator."""
        endpoint = self._endpoint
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
        transport, inbox = self._transport, self._inbox
        fits = len(outgoing) < _INBOX_BYTES
        first = b"\0" + outgoing if fits else b"\1" + len(outgoing).to_bytes(8, "little")
        recvs, sends = (
            [transport.irecv(inbox, source, CONTROL_TAG)],
            [transport.isend(first, dest, CONTROL_TAG)],
        )
        self._complete(recvs, sends, first, ARRIVAL)
        if fits and not inbox[0]:
            return inbox[1:]
        incoming = np.empty(int.from_bytes(inbox[1:9], "little") if inbox[0] else 0, np.uint8)
        sends = (
            [] if fits else post_pieces(transport.isend, np.frombuffer(outgoing, np.uint8), dest, CONTROL_TAG)
        )
        recvs = post_pieces(transport.irecv, incoming, source, CONTROL_TAG) if inbox[0] else []
        self._complete(recvs, sends, (outgoing, incoming), TRANSFER)
        return incoming.data if inbox[0] else inbox[1:]

    def transfer(self, sends: Transfers, recvs: Transfers, meanwhile: Meanwhile = None) -> None:
        """Within a step: start all transfers of host buffers, call `meanwhile`, then wait."""
        transport = self._transport
        incoming: list[Request] = []
        outgoing: list[Request] = []
        for peer, buffer in recvs:
            if buffer.count:
                incoming += post_pieces(transport.irecv, buffer.memory(), peer, DATA_TAG, self._pieces[peer])
        for peer, buffer in sends:
            if buffer.count:
                outgoing += post_pieces(transport.isend, buffer.memory(), peer, DATA_TAG, self._pieces[peer])
        self._complete(incoming, outgoing, (sends, recvs), TRANSFER, meanwhile)

    def _complete(
        self,
        recvs: list[Request],
        sends: list[Request],
        memory: object,
        awake: float,
        meanwhile: Meanwhile = None,
    ) -> None:
        requests = sends + recvs
        try:
            if meanwhile:
                meanwhile()
            if not spin(requests, self._transport):
                self.wait(awake).for_requests(requests)
        except BaseException:
            self._endpoint.abandon(recvs, sends, (memory, self._inbox))
            raise

    def describe(self, call: str | None = None) -> str:
        number = self.calls_made + self._endpoint.fast_path_calls + 1
        name = call or self.call
        return f"{name} (collective #{number})" if name else "a collective"

    def wait(self, awake: float = ARRIVAL, call: str | None = None) -> Wait:
        return Wait(self._endpoint, self.describe(call), self.timeout, awake=awake)

    def watch(self, call: str | None) -> Callable[[], float]:
        """The segment's wait has become long. `call` is set if it is on the fast path."""
        wait, endpoint = self.wait(awake=0, call=call), self._endpoint

        def tick() -> float:
            was_inside, endpoint.in_collective = endpoint.in_collective, True
            seconds = wait.tick()
            endpoint.in_collective = was_inside
            return seconds and max(seconds, 5e-4)  # the futex wakes us, so there is no hurry

        return tick
