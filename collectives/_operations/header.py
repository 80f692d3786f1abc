"""The header in front of a message: unsigned 64-bit little-endian words.

Format version, ndim, the dimensions, dtype id, array library, device kind.
"""

import struct
from collections.abc import Mapping
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from collectives._arrays import allocate, wrap
from collectives._arrays.tensor import CUPY, NUMPY, TORCH, Tensor
from collectives.comm._api.base import DTYPES, DType, MismatchError, host_scratch

VERSION = 1
MOST_DIMENSIONS = 64
ON_HOST, ON_DEVICE = range(2)

_POOLED_BYTES = 1 << 19  # from here on, a fresh array's page faults can cost more than its transfer
_BY_ID = {dtype.id: dtype for dtype in DTYPES.values()}


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    library: int
    device_kind: int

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
    @lru_cache(maxsize=256)
    def unpack(data: bytes) -> "Header":
        if len(data) % 8 or not 5 <= len(data) // 8 <= MOST_DIMENSIONS + 5:
            raise _bad(f"a length of {len(data)} bytes")
        version, ndim, *shape, dtype, library, kind = struct.unpack(f"<{len(data) // 8}Q", data)
        if version != VERSION:
            raise _bad(f"format version {version}, not {VERSION}")
        if ndim != len(shape):
            raise _bad(f"{len(shape)} dimensions where it promises {ndim}")
        if dtype not in _BY_ID:
            raise _bad(f"the unknown dtype id {dtype}")
        if (library, kind) not in ((NUMPY, ON_HOST), (TORCH, ON_HOST), (TORCH, ON_DEVICE), (CUPY, ON_DEVICE)):
            raise _bad(f"array library {library} on device kind {kind}")
        if prod(filter(None, shape)) * _BY_ID[dtype].itemsize >= 1 << 63:
            raise _bad(f"the impossible shape {tuple(shape)}")
        return Header(tuple(shape), _BY_ID[dtype], library, kind)

    def allocate(self, comm: object, streams: Mapping[int, Any] | None = None) -> Tensor:
        """A tensor for the data. What comes from a GPU lands on the communicator's device."""
        if self.library == NUMPY and self.nbytes >= _POOLED_BYTES:
            return wrap(host_scratch(prod(self.shape), self.dtype).owner.reshape(self.shape))
        if self.device_kind == ON_HOST:
            return allocate(self.library, self.shape, self.dtype, "cpu")
        stream = streams.get(self.library) if streams else None
        return allocate(self.library, self.shape, self.dtype, device_of(comm), stream)


@lru_cache(maxsize=256)
def _pack(shape: tuple[int, ...], dtype: DType, library: int, device: str) -> bytes:
    kind = ON_HOST if device == "cpu" else ON_DEVICE
    return struct.pack(f"<{len(shape) + 5}Q", VERSION, len(shape), *shape, dtype.id, library, kind)


def device_of(comm: object) -> str:
    return getattr(comm, "device", "cpu")


def _bad(what: str) -> MismatchError:
    return MismatchError(f"a message's header has {what}. Do all ranks run the same version of collectives?")
