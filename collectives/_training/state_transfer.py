"""Moves a state from the root to the other ranks, as its tensors and a pickle of everything round them."""

import io
import pickle
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from collectives._arrays import allocate, try_wrap, wrap
from collectives._arrays.tensor import CUPY, NUMPY, TORCH, Tensor
from collectives._operations.copies import broadcast
from collectives._operations.header import device_of
from collectives._operations.objects import broadcast_object
from collectives.comm._api.base import DTYPES, Communicator, UsageError


class _Outline(NamedTuple):
    """A tensor without its data."""

    library: int
    shape: tuple[int, ...]
    dtype: str
    on_gpu: bool

    def allocate(self, device: str) -> Any:
        """GPU data lands where `recv` would put it, or in a NumPy array on a rank that cannot hold it."""
        shape, dtype = self.shape, DTYPES[self.dtype]
        try:
            return allocate(self.library, shape, dtype, device if self.on_gpu else "cpu").source
        except UsageError:
            return allocate(NUMPY, shape, dtype, "cpu").source


class _Reference(NamedTuple):
    """What stands for a tensor in the pickle.

    A torch tensor travels as the run of memory that it spans, and `shape` and `strides` turn that run back
    into it. So it keeps its layout, whatever that is.
    """

    place: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None


class Packed(pickle.Pickler):
    """The root's state: `tensors`, and a `frame` that refers to them by their place in that list."""

    def __init__(self, state: Any) -> None:
        super().__init__(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []
        self._places: dict[Hashable, int] = {}
        self.dump(state)
        self.frame = file.getvalue()

    def place_of(self, x: Any) -> int | None:
        return self._places.get(wrap(x).identity())

    def persistent_id(self, obj: Any) -> _Reference | None:
        try:
            tensor = try_wrap(obj)
        except UsageError:
            if isinstance(obj, np.ndarray) or type(obj) is _torch_tensor():  # it is no shard of something
                return None
            raise
        if tensor is None or not _is_plain(tensor):
            return None
        shape, strides = tensor.shape, None
        if tensor.library == TORCH and tensor.count:
            start, stop = tensor.extent()
            tensor, strides = wrap(obj.as_strided([(stop - start) // obj.itemsize], [1])), obj.stride()
        place = self._places.setdefault(tensor.identity(), len(self.tensors))
        if place == len(self.tensors):
            self.tensors.append(tensor)
        return _Reference(place, shape, strides) if self.tensors[place].library == tensor.library else None


def _torch_tensor() -> Any:
    return getattr(sys.modules.get("torch"), "Tensor", None)


def _is_plain(tensor: Tensor) -> bool:
    """Whether an outline says all about it. Pickle keeps an array's class, or that a tensor is trainable."""
    x = tensor.source
    if tensor.library == NUMPY:
        return (
            type(x) is np.ndarray
            and x.flags.c_contiguous
            and x.dtype.isnative
            and tensor.dtype.name in DTYPES
        )
    return tensor.library == CUPY or not (x.requires_grad or isinstance(x, sys.modules["torch"].nn.Parameter))


class _Unpickler(pickle.Unpickler):
    def __init__(self, frame: bytes, received: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(frame))
        self._received = received
        self._built: dict[_Reference, Any] = {}  # so that what is one tensor on the root is one here

    def persistent_load(self, pid: _Reference) -> Any:
        if pid not in self._built:
            self._built[pid] = _laid_out(self._received[pid.place], pid.shape, pid.strides)
        return self._built[pid]


def _laid_out(x: Any, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> Any:
    if strides is None:
        return x
    if isinstance(x, np.ndarray):
        return np.ndarray(shape, x.dtype, x, 0, [stride * x.itemsize for stride in strides])
    return x.data.as_strided_(shape, strides)


def share(
    comm: Communicator, packed: Packed | None, root: int, homes: Mapping[str, Any]
) -> Callable[[], Any] | None:
    """Collective. The ranks that pass None get a function that builds the root's state.

    `homes` are flat tensors. What is in one of the root's lands in this rank's of that name, if it has one.
    """
    if packed:
        outlines = [_Outline(t.library, t.shape, t.dtype.name, t.device != "cpu") for t in packed.tensors]
        names = {packed.place_of(home): name for name, home in homes.items()}
        broadcast_object(comm, (packed.frame, outlines, names), root)
        broadcast(comm, [tensor.source for tensor in packed.tensors], root)
        return None
    frame, outlines, names = broadcast_object(comm, None, root)
    received = [
        homes[names[place]] if names.get(place) in homes else outline.allocate(device_of(comm))
        for place, outline in enumerate(outlines)
    ]
    broadcast(comm, received, root)
    return lambda: _Unpickler(frame, received).load()
