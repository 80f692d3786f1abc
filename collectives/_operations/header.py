"""The header in front of a message: unsigned 64-bit little-endian words.

Format version, ndim, the dimensions, dtype id, array library, device kind. That is all of version 1, which
every numeric tensor has. In version 2 a description follows: the text of an opaque dtype, padded with spaces,
or the words of a parcel.
"""

import struct
from collections.abc import Mapping
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from collectives._arrays import allocate
from collectives._arrays.host import HostTensor
from collectives._arrays.tensor import CUPY, NUMPY, TORCH, Tensor
from collectives.comm._api.base import (
    DTYPES,
    OPAQUE_ID,
    UINT8,
    DType,
    MismatchError,
    UsageError,
    described,
    dtype_of,
    host_scratch,
)

PLAIN, DESCRIBED = 1, 2  # the versions
OBJECT, CONTAINER = 3, 4  # in a parcel's header, in place of an array library
MOST_DIMENSIONS = 64
ON_HOST, ON_DEVICE = range(2)

_POOLED_BYTES = 1 << 19  # from here on, a fresh array's page faults can cost more than its transfer
_LONGEST_DESCRIPTION = 1 << 15  # bytes; the shortest queue for packets holds twice that
_BY_ID = {dtype.id: dtype for dtype in DTYPES.values()}


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    library: int
    device_kind: int
    description: bytes = b""

    @property
    def is_parcel(self) -> bool:
        return self.library in (OBJECT, CONTAINER)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @staticmethod
    def pack(tensor: Tensor) -> bytes:
        return _pack(tensor.shape, tensor.dtype, tensor.library, tensor.device)

    @staticmethod
    def without_shape(tensor: Tensor) -> bytes:
        """That of a 0-d tensor like it. The fast path puts in each call's shape."""
        return _pack((), tensor.dtype, tensor.library, tensor.device)

    @staticmethod
    def of_parcel(shape: tuple[int, ...], kind: int, description: bytes) -> bytes:
        return _words(DESCRIBED, shape, UINT8, kind, ON_HOST) + description

    @staticmethod
    @lru_cache(maxsize=256)
    def unpack(data: bytes) -> "Header":
        if len(data) % 8 or not 40 <= len(data) <= 8 * (MOST_DIMENSIONS + 5) + _LONGEST_DESCRIPTION:
            raise _bad(f"a length of {len(data)} bytes")
        version, ndim, *rest = struct.unpack(f"<{len(data) // 8}Q", data)
        if version not in (PLAIN, DESCRIBED):
            raise _bad(f"format version {version}, not {PLAIN} or {DESCRIBED}")
        if ndim > min(len(rest) - 3, MOST_DIMENSIONS) or (version == PLAIN and ndim < len(rest) - 3):
            raise _bad(f"{len(rest) - 3} dimensions where it promises {ndim}")
        *shape, dtype_id, library, kind = rest[: ndim + 3]
        description = data[8 * (ndim + 5) :]
        if version == PLAIN:
            dtype = _numeric_dtype(dtype_id, library, kind)
        else:
            dtype = _described_dtype(dtype_id, library, kind, description)
        if prod(filter(None, shape)) * dtype.itemsize >= 1 << 63:
            raise _bad(f"the impossible shape {tuple(shape)}")
        return Header(tuple(shape), dtype, library, kind, description)

    def allocate(self, comm: object, streams: Mapping[int, Any] | None = None) -> Tensor:
        """A tensor for the data. What comes from a GPU lands on the communicator's device."""
        if self.library == NUMPY and self.nbytes >= _POOLED_BYTES:
            memory = host_scratch(self.nbytes, UINT8).owner
            return HostTensor(memory.view(self.dtype.numpy).reshape(self.shape), keeps_gaps=False)
        if self.device_kind == ON_HOST:
            return allocate(self.library, self.shape, self.dtype, "cpu")
        stream = streams.get(self.library) if streams else None
        return allocate(self.library, self.shape, self.dtype, device_of(comm), stream)


@lru_cache(maxsize=256)
def _pack(shape: tuple[int, ...], dtype: DType, library: int, device: str) -> bytes:
    kind = ON_HOST if device == "cpu" else ON_DEVICE
    text = dtype.description.encode()
    if len(text) > _LONGEST_DESCRIPTION:
        raise UsageError(
            f"the dtype takes {len(text)} bytes to describe, and a header holds {_LONGEST_DESCRIPTION}. "
            "Use fewer fields, or the calls for objects"
        )
    return _words(DESCRIBED if text else PLAIN, shape, dtype, library, kind) + text + b" " * (-len(text) % 8)


def _words(version: int, shape: tuple[int, ...], dtype: DType, library: int, kind: int) -> bytes:
    return struct.pack(f"<{len(shape) + 5}Q", version, len(shape), *shape, dtype.id, library, kind)


def _numeric_dtype(dtype_id: int, library: int, kind: int) -> DType:
    if dtype_id not in _BY_ID:
        raise _bad(f"the unknown dtype id {dtype_id}")
    if (library, kind) not in ((NUMPY, ON_HOST), (TORCH, ON_HOST), (TORCH, ON_DEVICE), (CUPY, ON_DEVICE)):
        raise _bad(f"array library {library} on device kind {kind}")
    return _BY_ID[dtype_id]


def _described_dtype(dtype_id: int, library: int, kind: int, description: bytes) -> DType:
    if (dtype_id, kind) == (UINT8.id, ON_HOST) and library in (OBJECT, CONTAINER) and len(description) != 8:
        return UINT8
    if (dtype_id, library, kind) != (OPAQUE_ID, NUMPY, ON_HOST):
        raise _bad(f"format version {DESCRIBED}, but is neither a parcel's nor an opaque dtype's")
    try:
        return dtype_of(described(description.decode()))
    except (ValueError, TypeError, SyntaxError, KeyError, OverflowError) as error:
        raise _bad(f"a dtype that cannot be read ({error})") from error


def device_of(comm: object) -> str:
    return getattr(comm, "device", "cpu")


def _bad(what: str) -> MismatchError:
    return MismatchError(f"a message's header has {what}. Do all ranks run the same version of collectives?")
