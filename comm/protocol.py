"""The interface between the tensor operations and a back end."""

from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import NamedTuple, Protocol, runtime_checkable

from ._base.buffer import Buffer
from ._base.dtypes import ReduceOp

#: Seconds; None waits for ever, and `...` stands for the communicator's own.
Timeout = float | None | EllipsisType
Transfers = Sequence[tuple[int, Buffer]]
Meanwhile = Callable[[], object] | None


class Envelope(NamedTuple):
    """What is known of a message before its data is received."""

    source: int
    tag: int
    header: bytes
    nbytes: int


Accept = Callable[[Envelope], Buffer | None]


@runtime_checkable
class Communicator(Protocol):
    """Moves flat buffers between ranks. Arguments arrive checked and agreed on by the layer above.

    All ranks make the same collective calls in the same order. `counts` are elements per rank.
    `algorithm` is None unless the user chose one.
    """

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_reduce(self, source: Buffer, target: Buffer, op: ReduceOp, algorithm: str | None) -> None:
        """`target` is `source` itself, or apart from it."""

    def broadcast(self, buffer: Buffer, root: int, algorithm: str | None) -> None: ...

    def reduce_scatter(
        self, source: Buffer, target: Buffer, counts: Sequence[int], op: ReduceOp, algorithm: str | None
    ) -> None:
        """`target` is this rank's part of `source`, or apart from it."""

    def all_gather(
        self, source: Buffer, target: Buffer, counts: Sequence[int], algorithm: str | None
    ) -> None:
        """`source` is this rank's part of `target`, or apart from it."""

    def exchange(self, sends: Transfers, recvs: Transfers) -> None:
        """Collective. Start every (peer, buffer) transfer, then wait for all. No peer is this rank."""

    def send(self, header: bytes, data: Buffer, dest: int, tag: int, meanwhile: Meanwhile) -> None:
        """Start one message, call `meanwhile` if given, and return once `data` may be reused."""

    def recv(self, source: int | None, tag: int | None, accept: Accept, timeout: Timeout) -> Envelope:
        """Wait for the oldest matching message (None matches any) and fill the buffer that `accept`
        returns. If it returns None or raises, the message stays where it is."""

    def barrier(self, timeout: Timeout) -> None: ...

    def sync(self) -> None:
        """Wait until all work that this rank has started is finished."""

    def split(self, color: int | None, key: int = 0) -> "Communicator | None": ...

    def close(self) -> None: ...
