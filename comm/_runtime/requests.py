"""A message that has arrived, and the requests that send and receive one."""

from collections.abc import Callable

from collectives.comm._base.buffer import Buffer
from collectives.comm._base.pool import Bytes
from collectives.comm._transport.interface import Transfer
from collectives.comm.protocol import Accept, Envelope


class Message:
    """One whose packet has arrived. If it has a `payload_number`, its data comes separately, and `data` is
    None unless that is being buffered. These flags are set under the progress engine's lock, and stay set:

    - `noticed`: one poll has left its payload at the sender, and the next will buffer it.
    - `claimed`: a receive has taken it.
    - `cancelled`: its sender has given up on it, or this endpoint has stopped receiving.
    """

    __slots__ = ("buffering", "cancelled", "claimed", "data", "envelope", "noticed", "payload_number")

    def __init__(self, envelope: Envelope, payload_number: int, data: Bytes | bytes | None) -> None:
        self.envelope, self.payload_number, self.data = envelope, payload_number, data
        self.buffering: list[Transfer] = []
        self.noticed = self.claimed = self.cancelled = False


class Request:
    """One send or receive. It goes through these states, and may skip some:

    - Waiting: nothing has happened, and it can be dropped without trace.
    - Begun: a message is on its way, and giving up on it fails the communicator.
    - Ended: its memory is the user's again. `error` says why a receive turned its message down.
    - Abandoned, in place of ended: it was given up on, and will never end.

    It changes only under the progress engine's lock.
    """

    __slots__ = ("abandoned", "begun", "ended", "error", "memory", "peer", "tag", "transfers")

    def __init__(self, peer: int | None, tag: int | None) -> None:
        self.peer, self.tag = peer, tag  # None matches any, until a receive has begun
        self.begun = self.ended = self.abandoned = False
        self.error: BaseException | None = None
        self.transfers: list[Transfer] = []
        self.memory: object = None  # what the transfers use


class Send(Request):
    __slots__ = ("payload_number",)
    peer: int
    tag: int

    def __init__(self, dest: int, tag: int) -> None:
        Request.__init__(self, dest, tag)
        self.payload_number = 0

    def __str__(self) -> str:
        return f"send to rank {self.peer} (tag {self.tag})"


class Receive(Request):
    """`accept` is that of `Communicator.recv`. For a posted receive, any thread may call it."""

    __slots__ = ("accept", "envelope", "into", "message", "on_error")
    envelope: Envelope  # set once it has been offered a message

    def __init__(self, source: int | None, tag: int | None, accept: Accept) -> None:
        Request.__init__(self, source, tag)
        self.accept = accept
        self.message: Message | None = None  # the one that it is receiving
        self.into: Buffer | None = None
        self.on_error: Callable[[BaseException], None] | None = None  # where a posted one reports its `error`

    @property
    def is_posted(self) -> bool:
        """Whether it takes its message on arrival. A blocking one looks for it whenever it is tested."""
        return self.on_error is not None

    def __str__(self) -> str:
        source, tag = self.peer, self.tag
        sender = "any rank" if source is None else f"rank {source}"
        return f"recv from {sender} ({'any tag' if tag is None else f'tag {tag}'})"
