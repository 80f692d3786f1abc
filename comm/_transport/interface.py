"""The transport under a communicator: non-blocking byte messages, in order for each peer and tag.

Everything else (messages, deadlines, agreement, algorithms) is written once, above this.

One rule spans tags: data never arrives before a packet that its sender sent before that data was read from
memory. A receiver relies on it to hear of a cancelled payload before it uses the data.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import Any, Protocol

from collectives.comm._base.pool import Bytes

PACKET_TAG = 0  # envelopes and control messages
AGREEMENT_TAG = 1  # the agreement round
DATA_TAG = 2  # `exchange`
SUBGROUP_TAG = 3  # making a transport among some of the ranks
PAYLOAD_TAGS = range(16, 32768)  # one for each long message in flight

#: Long transfers go in pieces, so that a wait can see progress and no count reaches 2**31.
PIECE_BYTES = 2 << 20
#: These are up to a third faster. They are for deadlines that any link meets even so.
LONG_PIECE_BYTES, LONG_DEADLINE = 16 << 20, 60.0
#: No packet is longer. Only the fast path comes near it, and only in shared memory.
PACKET_BYTES = 2 << 20


class Transfer(Protocol):
    """Bytes on their way. The methods are named as in mpi4py, whose requests are used as they are."""

    def Test(self) -> Any: ...
    def Cancel(self) -> None: ...


Post = Callable[[Any, int, int], Transfer]


class Transport(Protocol):
    name: str  # of its path in `stats`
    rank: int
    size: int
    thread_safe: bool  # whether any thread may call it
    #: Set while another thread computes, so that idle polls sleep. A yield would hand over the core for
    #: a whole time slice, and leave the network idle; a sleeper gets it back when it wakes.
    shares_core: bool = False
    spins: int  # how many polls are worth making before a `Wait` is set up
    sees_exits: bool = False  # whether `lost_peers` tells of every peer whose process has ended
    isend: Post  # (memory, peer, tag)
    irecv: Post  # the memory may be longer than the message
    #: Receives a message with PACKET_TAG into the memory, from any rank, if one has arrived. If an exception
    #: interrupts it, the message is either there or still to be had.
    poll: Callable[[memoryview], bool]

    @property
    def network_name(self) -> str:
        """The name of the path to ranks with which it shares no memory."""
        return self.name

    def pause(self, seconds: float) -> None:
        """Let others run, for about this long or until something arrives."""

    def set_wary(self, is_wary: bool) -> None:
        """A wary rank may take back memory that it has offered, and wants no long packets. Not every
        transport needs to know."""
        return

    def longest_eager(self, peer: int) -> int:
        """How much data a packet to that peer may hold now, if that is more than every transport takes."""
        return 0

    def watch(self, peers: Sequence[int]) -> None:
        """Make sure to hear if one of them is lost, even when no third rank is left to tell of it."""
        return

    def lost_peers(self) -> Mapping[int, str]:
        """The ranks from which nothing more will come, with reasons that complete "rank 1 ...". What they
        have sent is still to be had."""
        return {}

    def split(self, members: Sequence[int]) -> "Transport | None":
        """Collective: a new transport among `members`, in that order. No members opts out."""

    def subgroup(self, members: Sequence[int]) -> "Transport":
        """The same, but only the members call it."""

    def discard(self) -> None:
        """Drop whatever has arrived and will never be received."""

    def free(self) -> None: ...


def post_pieces(
    transfers: list[Transfer],
    post: Post,
    memory: Bytes | bytes | memoryview,
    peer: int,
    tag: int,
    piece: int = PIECE_BYTES,
) -> None:
    """Start the transfers of `memory`, and add them to `transfers`.

    `extend` and `map` run no bytecode, so no exception can come between starting a transfer and noting it.
    """
    if len(memory) <= piece:
        transfers.extend(map(post, (memory,), (peer,), (tag,)))
    else:
        pieces = [memory[at : at + piece] for at in range(0, len(memory), piece)]
        transfers.extend(map(post, pieces, repeat(peer), repeat(tag)))
