"""A message that is not one tensor is a parcel: a pickle, followed by the long arrays that it leaves out.

The arrays are messages of their own, sent from where they lie, under a tag that only this parcel has. The
description in the pickle's header is a run of words: the digest of a container that has tensors, that tag,
and the arrays' lengths. It is empty if all those would be 0.
"""

import struct
from itertools import count
from typing import Any, NamedTuple

from collectives._arrays.tensor import Tensor
from collectives.comm._api.base import (
    UINT8,
    Buffer,
    Communicator,
    Envelope,
    bytes_buffer,
    host_scratch,
)
from collectives.comm._api.group import WorkQueue, fingerprint_of

from . import pickling
from .containers import filled, frame_of, leaves_of, tensors_among
from .header import CONTAINER, OBJECT, Header

LONG_BYTES = 1 << 19  # a shorter array is quicker to copy into the pickle
_MOST_ARRAYS = 256
_FIRST_TAG, _TAGS = 3 << 29, 1 << 28  # above those of users and of GPU messages
_serials = count()


class Piece(NamedTuple):
    """One message, as `Communicator.send` takes it."""

    header: bytes
    data: Buffer
    tag: int


def pieces_of_object(
    obj: object, queue: WorkQueue, tag: int, kind: int = OBJECT, digest: int = 0
) -> list[Piece]:
    arrays: list[memoryview] = []

    def keeps_in_band(buffer: Any) -> bool:
        memory = buffer.raw()
        # A user's own communicator cannot post receives, and has no tags to spare.
        if memory.nbytes < LONG_BYTES or len(arrays) == _MOST_ARRAYS or not queue.messages.has_requests:
            return True
        arrays.append(memory)
        return False

    data = pickling.dumps(obj, "obj" if kind == OBJECT else "the container x", keeps_in_band)
    return pieces_of_pickle(data, arrays, tag, kind, digest)


def pieces_of_pickle(
    data: bytes, arrays: list[memoryview], tag: int, kind: int = OBJECT, digest: int = 0
) -> list[Piece]:
    own_tag = _FIRST_TAG + next(_serials) % _TAGS if arrays else 0
    words = [digest, own_tag, *(array.nbytes for array in arrays)] if digest or arrays else []
    header = Header.of_parcel((len(data),), kind, struct.pack(f"<{len(words)}Q", *words))
    return [
        Piece(header, bytes_buffer(data), tag),
        *(Piece(b"", bytes_buffer(each), own_tag) for each in arrays),
    ]


def pieces_of_container(x: Any, queue: WorkQueue, tag: int) -> list[Piece]:
    """Only the container is pickled. Each of its tensors is a header and plain bytes."""
    leaves = leaves_of(x)
    if not (tensors := tensors_among(leaves)):
        return pieces_of_object(x, queue, tag, CONTAINER)
    contents = {path: (Header.pack(tensor), tensor.read().memory()) for path, tensor in tensors.items()}
    return pieces_of_object(
        (frame_of(x, tensors), contents), queue, tag, CONTAINER, digest_of(leaves, tensors)
    )


def digest_of(leaves: dict[str, Any], tensors: dict[str, Tensor]) -> int:
    """Equal for containers that can be received into each other."""
    forms = {path: str(tensors.get(path, "")) for path in leaves}
    return int.from_bytes(fingerprint_of("container", forms))


def digest_in(header: Header) -> int:
    return int.from_bytes(header.description[:8], "little")


class Arrival:
    """The memory for a parcel. Its pickle goes into `buffer`, and `post_rest` receives its arrays."""

    def __init__(self, queue: WorkQueue, envelope: Envelope, header: Header) -> None:
        self._queue, self._source = queue, envelope.source
        self._has_tensors = bool(digest_in(header))
        words = struct.unpack(f"<{len(header.description) // 8}Q", header.description)
        _, self._tag, *lengths = words or (0, 0)
        self.buffer, *self._arrays = (host_scratch(nbytes, UINT8) for nbytes in (envelope.nbytes, *lengths))
        self.nbytes = envelope.nbytes + sum(lengths)

    def post_rest(self) -> None:
        self._requests = [
            self._queue.messages.messages.post_rest(self._source, self._tag, array) for array in self._arrays
        ]

    def open(self) -> Any:
        """Wait for the arrays, and unpickle."""
        for request in self._requests:
            self._queue.messages.messages.wait_for_rest(request)
        return pickling.loads(
            self._queue, self.buffer.owner, self._source, [array.owner for array in self._arrays]
        )

    def open_container(self, comm: Communicator, out: Any, targets: dict[str, Tensor]) -> Any:
        """`targets` are the tensors of `out`, unless that is None."""
        if not self._has_tensors:
            return self.open()
        frame, contents = self.open()
        results = {}
        for path, (packed, memory) in contents.items():
            header = Header.unpack(packed)
            target = targets.get(path) or header.allocate(comm)
            target.commit(Buffer(memory.view(header.dtype.carrier.numpy), header.dtype.carrier))
            results[path] = target.source
        return filled(frame, results, out)
