"""The transport under a back end: non-blocking, ordered byte messages on numbered channels.

Everything else (messages, deadlines, agreement, algorithms) is written once, above this.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from collectives.comm._base.pool import Bytes

MAIL = 0  # envelopes and notices
ROUND = 1  # the agreement round
DATA = 2  # `exchange`
SUBGROUP = 3  # making a wire among some of the ranks
READY = 4  # a receiver's answer to a GPU message
BODIES = range(16, 32768)  # one for each long message in flight

#: Long transfers go in pieces, so that a wait can see progress and no count reaches 2**31.
PIECE_BYTES = 2 << 20


class Request(Protocol):
    """Spelled as in mpi4py, whose requests are used as they are."""

    def Test(self) -> Any: ...
    def Cancel(self) -> None: ...


Post = Callable[[Any, int, int], Request]


class Wire(Protocol):
    rank: int
    size: int
    spins: int  # how many polls are worth making before a `Wait` is set up
    isend: Post  # (memory, peer, channel)
    irecv: Post  # the memory may be longer than the message

    def next_letter(self, memory: memoryview) -> bool:
        """Receive a message on the MAIL channel, from any rank, if one has arrived."""

    def pause(self, seconds: float) -> None:
        """Let others run, for about this long or until something arrives."""

    def split(self, members: Sequence[int]) -> "Wire | None":
        """Collective: a new wire among `members`, in that order. No members opts out."""

    def discard(self) -> None:
        """Drop whatever has arrived and will never be received."""

    def free(self) -> None: ...


def post_pieces(
    post: Post, memory: Bytes, peer: int, channel: int, piece: int = PIECE_BYTES
) -> list[Request]:
    if len(memory) <= piece:
        return [post(memory, peer, channel)]
    return [post(memory[at : at + piece], peer, channel) for at in range(0, len(memory), piece)]
