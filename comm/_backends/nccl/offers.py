"""How two ranks choose NCCL or staging for a message of GPU data.

An NCCL send blocks its stream until it is matched, and has no tags. So a message takes three steps:

1. The sender posts an offer, an ordinary message that holds only the header.
2. The receiver answers whether it is ready, once it has taken the offer and is waiting for any message.
3. The sender decides. If it is waiting too and the answer is yes, both enqueue the transfer. Otherwise, and
   at the offer's deadline at the latest, it says that the data will follow through the host.

A rank that has answered yes keeps its `Group` open until it has the decision, and then enqueues the group as
one. Two things keep that from deadlocking:

- No decision waits for a GPU or for the user's code, since a timer makes it at the deadline. So every group
  is enqueued.
- A transfer is decided while both ranks have its group open, and a rank's groups follow each other. So the
  earliest unfinished transfer is at the head of both ranks' streams.
"""

import struct
from collections.abc import Callable

from collectives.comm._base.buffer import Buffer, bytes_buffer
from collectives.comm._base.counters import running
from collectives.comm._cuda.buffer import GpuBuffer, pinned_buffer
from collectives.comm._runtime.requests import Receive, Send
from collectives.comm.protocol import Accept, Envelope

#: These are above the user's. An offer has one for its decision, and the next for its staged data.
FIRST_TAG, TAGS = 1 << 15, 1 << 30
ANSWER_TAG = FIRST_TAG + TAGS
ANSWER = struct.Struct("<Q?")  # the offer's tag, and whether the receiver is ready
OVER_NCCL, STAGED = b"nccl", b"staged"  # the decisions
NO_DATA = bytes_buffer(bytearray())

_OFFER = struct.Struct("<8sQQ")  # the mark, the offer's tag, the length of the data
_MARK = b"an offer"


class Offer:
    """The sender's side. It is the one transfer of the user's request, and ends when all has been sent."""

    def __init__(self, data: GpuBuffer, dest: int, tag: int) -> None:
        self.data, self.dest, self.tag = data, dest, tag
        self.operation = running.operation  # to which staging is charged
        self.answer: bool | None = None
        self.sends: list[Send] = []
        self.is_handed_over = False  # to NCCL, or to the last of `sends`

    def header(self, users_header: bytes) -> bytes:
        return _OFFER.pack(_MARK, self.tag, self.data.nbytes) + users_header

    def Test(self) -> bool:
        return self.is_handed_over and all(send.ended for send in self.sends)

    def Cancel(self) -> None:
        """Only the transfers of a receive are ever cancelled."""


class Group:
    """The transfers that one thread is about to enqueue together, in the order of their decisions."""

    def __init__(self) -> None:
        self.offers: list[Offer] = []
        self.answered: list[Incoming] = []
        self.recvs: list[tuple[int, Buffer]] = []


class Rest(Receive):
    """The receive of an offer's decision or data. Errors show it as the user's receive."""

    def __init__(self, envelope: Envelope, tag: int, accept: Accept) -> None:
        super().__init__(envelope.source, tag, accept)
        self._text = str(Receive(envelope.source, envelope.tag, accept))

    def __str__(self) -> str:
        return self._text


class Incoming:
    """The receiver's side of any message. Its methods that take an envelope run under the progress lock."""

    envelope: Envelope
    tag: int  # of the offer
    _target: Buffer

    def __init__(
        self, accept: Accept, post: Callable[[Rest], None], unanswered: "dict[Incoming, None]"
    ) -> None:
        self._accept, self._post, self._unanswered = accept, post, unanswered
        self._staged: Buffer | None = None
        self.rest: Rest | None = None  # what it awaits after an offer
        self.group: Group | None = None
        self.is_decided = False

    @property
    def is_for_gpu(self) -> bool:
        return isinstance(self._target, GpuBuffer)

    def accept_first(self, first: Envelope) -> Buffer | None:
        self.envelope, tag = unwrap(first)
        if (target := self._accept(self.envelope)) is None:
            return None
        self._target = target
        if tag is None:
            return self._accept_data(first)
        self.tag, self._unanswered[self] = tag, None
        self._await(tag, self._accept_decision)
        return NO_DATA

    def _accept_decision(self, decision: Envelope) -> Buffer:
        self._unanswered.pop(self, None)
        if decision.header == STAGED:
            self._await(self.tag + 1, self._accept_data)
        else:
            assert self.group
            self.group.recvs.append((self.envelope.source, self._target))
        self.is_decided = True
        return NO_DATA

    def _accept_data(self, envelope: Envelope) -> Buffer:
        if isinstance(target := self._target, GpuBuffer):
            self._staged = pinned_buffer(target.count, target.dtype, target.device_stream)
        return self._staged or target

    def _await(self, tag: int, accept: Accept) -> None:
        self.rest = rest = Rest(self.envelope, tag, accept)
        self._post(rest)

    def land(self) -> None:
        """Once everything has arrived. It may be called again."""
        if staged := self._staged:
            self._target.assign(staged)
        self._staged = self.rest = None  # the rest refers back to this, and would keep the user's tensor


def unwrap(first: Envelope) -> tuple[Envelope, int | None]:
    """The envelope that the user's message has, and the offer's tag if it came as one."""
    if not first.header.startswith(_MARK):
        return first, None
    _, tag, nbytes = _OFFER.unpack_from(first.header)
    return first._replace(header=first.header[_OFFER.size :], nbytes=nbytes), tag
