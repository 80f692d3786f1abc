"""The transport under a communicator: non-blocking byte messages, in order for each peer and tag.

Everything else (messages, deadlines, agreement, algorithms) is written once, above this.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from collectives.comm._base.pool import Bytes

PACKET_TAG = 0  # envelopes and control messages
CONTROL_TAG = 1  # the agreement round
DATA_TAG = 2  # `exchange`
SUBGROUP_TAG = 3  # making a transport among some of the ranks
READY_TAG = 4  # a receiver's answer to a GPU message
PAYLOAD_TAGS = range(16, 32768)  # one for each long message in flight

#: Long transfers go in pieces, so that a wait can see progress and no count reaches 2**31.
PIECE_BYTES = 2 << 20


class Request(Protocol):
    """Named as in mpi4py, whose requests are used as they are."""

    def Test(self) -> Any: ...
    def Cancel(self) -> None: ...


Post = Callable[[Any, int, int], Request]


class Transport(Protocol):
    rank: int
    size: int
    spins: int  # how many polls are worth making before a `Wait` is set up
    isend: Post  # (memory, peer, tag)
    irecv: Post  # the memory may be longer than the message

    def poll(self, memory: memoryview) -> bool:
        """Receive a message with PACKET_TAG, from any rank, if one has arrived."""

    def pause(self, seconds: float) -> None:
        """Let others run, for about this long or until something arrives."""

    def split(self, members: Sequence[int]) -> "Transport | None":
        """Collective: a new transport among `members`, in that order. No members opts out."""

    def discard(self) -> None:
        """Drop whatever has arrived and will never be received."""

    def free(self) -> None: ...


def post_pieces(post: Post, memory: Bytes, peer: int, tag: int, piece: int = PIECE_BYTES) -> list[Request]:
    if len(memory) <= piece:
        return [post(memory, peer, tag)]
    return [post(memory[at : at + piece], peer, tag) for at in range(0, len(memory), piece)]
