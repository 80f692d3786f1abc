"""A transport that reaches each peer the best way: through shared memory on this host, and else a network."""

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import TYPE_CHECKING

from collectives.comm._base.extension import give_way

from .interface import Post, Transport

if TYPE_CHECKING:
    from collectives.comm._core import Queues

_IDLE_POLL = 3e-5  # seconds; a poll that takes longer has moved data
_IDLE_SLEEP = 5e-4


class RoutedTransport(Transport):
    """At first everything goes over `network`. The ranks of a host then `listen` to their queues, and once
    all are known to, they `route` through them."""

    _resumed = 0.0

    def __init__(self, network: Transport) -> None:
        self.network = network
        self.name, self.rank, self.size = network.name, network.rank, network.size
        self.thread_safe, self.spins = network.thread_safe, network.spins
        self.sees_exits = network.sees_exits
        self.isend: Post = network.isend
        self.irecv: Post = network.irecv
        self.queues: Queues | None = None
        self._neighbours: Sequence[int] = ()  # the ranks that it reaches through the queues

    @property
    def network_name(self) -> str:
        return self.network.name

    def listen(self, queues: "Queues") -> None:
        self.queues = queues

    def route(self, neighbours: Sequence[int]) -> None:
        assert self.queues
        self._neighbours = neighbours
        self.isend, self.irecv = self.queues.isend, self.queues.irecv
        self.name = self.name if len(neighbours) < self.size else "shared_memory"

    def poll(self, memory: memoryview) -> bool:
        queues = self.queues
        return (queues is not None and queues.poll(memory)) or self.network.poll(memory)

    def pause(self, seconds: float) -> None:
        if queues := self.queues:  # the wait may be testing only a transfer of the network
            queues.advance()
        if seconds:
            self.network.pause(seconds)
        elif self.shares_core:
            if perf_counter() - self._resumed < _IDLE_POLL:
                self.network.pause(_IDLE_SLEEP)
            self._resumed = perf_counter()
        else:
            give_way()

    def set_wary(self, is_wary: bool) -> None:
        self.network.set_wary(is_wary)
        if self.queues:
            self.queues.set_wary(is_wary)

    def longest_eager(self, peer: int) -> int:
        return 0 if peer in self._neighbours else self.network.longest_eager(peer)

    def watch(self, peers: Sequence[int]) -> None:
        self.network.watch(peers)

    def lost_peers(self) -> Mapping[int, str]:
        return self.network.lost_peers()

    def split(self, members: Sequence[int]) -> "RoutedTransport | None":
        network = self.network.split(members)
        return RoutedTransport(network) if network else None

    def subgroup(self, members: Sequence[int]) -> "RoutedTransport":
        return RoutedTransport(self.network.subgroup(members))

    def discard(self) -> None:
        self.network.discard()
        if self.queues:
            self.queues.discard()

    def free(self) -> None:
        self.network.free()
        self.queues, self.isend, self.irecv = None, self.network.isend, self.network.irecv
