"""A transport over a job's TCP connections. `csrc/tcp/network.h` says how the bytes travel."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Protocol

from collectives.comm._base.extension import core

from .interface import Post, Transport

_LONGEST_EAGER = 1 << 17  # up to here, copying a message takes less time than asking its receiver would


class Connections(Protocol):
    """What all the transports of a job share."""

    network: "core.Network"
    transports: "set[TCPTransport]"

    @property
    def lost(self) -> Mapping[int, str]:
        """As `Transport.lost_peers`, by rank in the job."""

    def release(self, transport: "TCPTransport") -> None: ...


class TCPTransport(Transport):
    """`ids` are its ranks' numbers in the job. They all give the same `context`, which no other has."""

    name = "tcp"
    thread_safe = True
    sees_exits = True
    spins = 64  # enough for a round trip on a local network

    def __init__(self, connections: Connections, context: int, ids: Sequence[int], rank: int) -> None:
        self._connections, self._context, self.ids = connections, context, ids
        self.rank, self.size = rank, len(ids)
        self._channel = channel = core.Channel(connections.network, context, list(ids), rank)
        self.isend: Post = channel.isend
        self.irecv: Post = channel.irecv
        self.poll = channel.poll
        self._children: Counter[tuple[object, ...]] = Counter()  # by purpose and members
        connections.transports.add(self)

    def pause(self, seconds: float) -> None:
        self._connections.network.sleep(seconds)

    def set_wary(self, is_wary: bool) -> None:
        self._channel.set_wary(is_wary)

    def longest_eager(self, peer: int) -> int:
        return 0 if self._channel.is_wary(peer) else _LONGEST_EAGER

    def watch(self, peers: Sequence[int]) -> None:
        for peer in peers:
            self._connections.network.want(self.ids[peer])

    def lost_peers(self) -> Mapping[int, str]:
        lost = self._connections.lost
        return {rank: lost[id] for rank, id in enumerate(self.ids) if id in lost} if lost else lost

    def split(self, members: Sequence[int]) -> "TCPTransport | None":
        return self.subgroup(members) if members else None

    def subgroup(self, members: Sequence[int], purpose: str = "") -> "TCPTransport":
        """The members must have made equally many for that `purpose`, whatever they have made for others."""
        key = purpose, *members
        self._children[key] += 1
        name = repr((self._context, self._children[key], key)).encode()
        context = int.from_bytes(hashlib.blake2b(name, digest_size=8).digest())
        ids = [self.ids[member] for member in members]
        return TCPTransport(self._connections, context, ids, members.index(self.rank))

    def discard(self) -> None:
        self._channel.discard()

    def free(self) -> None:
        self._channel.close()
        self._connections.release(self)
