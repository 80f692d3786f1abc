"""broadcast_state."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from collectives._arrays import allocate, try_wrap
from collectives._arrays.tensor import NUMPY, Tensor
from collectives._operations.copies import broadcast
from collectives._operations.header import device_of
from collectives._operations.objects import all_gather_object, broadcast_object
from collectives._operations.runner import collective
from collectives.comm._agreement import Terms
from collectives.comm._arguments import checked_rank
from collectives.comm._calls import Calls, Job
from collectives.comm._dtypes import DTYPES
from collectives.comm._errors import MismatchError, UsageError, name_ranks
from collectives.comm._protocol import Communicator


class Outline(NamedTuple):
    """A tensor without its data."""

    library: int
    shape: tuple[int, ...]
    dtype: str
    on_gpu: bool


def broadcast_state(comm: Communicator, *objects: Any, root: int = 0) -> None:
    """Give every rank the root's models, optimizers, schedulers or other objects with a `state_dict`.

    State that a rank lacks, such as that of an optimizer that has not stepped, is created.
    """
    states: list[Any] = collective("broadcast_state", False, _agree, comm, objects, root)
    problem = None
    for number, (target, state) in enumerate(zip(objects, states, strict=True)):
        received = _share(comm, state, root)
        try:
            if received:
                target.load_state_dict(received.load())
        except Exception as error:
            problem = problem or f"{_title(number, target)} could not load the state of rank {root}: {error}"
    problems = all_gather_object(comm, problem)
    if problem:
        raise UsageError(f"broadcast_state: {problem}")
    if failed := [rank for rank, text in enumerate(problems) if text]:
        raise MismatchError(f"broadcast_state: on {name_ranks(failed)}, {problems[failed[0]]}")


def _agree(comm: Communicator, calls: Calls, objects: Sequence[Any], root: Any) -> Job:
    root = checked_rank("root", root, comm.size)
    terms: Terms = {"the root": root, "the objects": ", ".join(type(each).__name__ for each in objects)}
    states = []
    for number, target in enumerate(objects):
        title = _title(number, target)
        if not all(callable(getattr(target, name, None)) for name in ("state_dict", "load_state_dict")):
            raise UsageError(
                f"{title} needs state_dict and load_state_dict methods. For tensors use broadcast, "
                "and for other values broadcast_object"
            )
        try:
            terms |= {f"{subject} of {title}": value for subject, value in _structure(target).items()}
            states.append(_Packed(target.state_dict()) if comm.rank == root else None)
        except (UsageError, pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
            raise UsageError(f"the state of {title} cannot be sent: {error}") from error
    return Job(terms, lambda notes: states)


def _title(number: int, target: object) -> str:
    return f"object {number} ({type(target).__name__})"


def _structure(target: Any) -> Terms:
    """What a torch module or optimizer cannot take from a state, and must already have."""
    if hasattr(target, "named_parameters"):
        return {f"parameter {name}": str(try_wrap(p)) for name, p in target.named_parameters()}
    return {
        f"parameter {index} in group {number}": str(try_wrap(p))
        for number, group in enumerate(getattr(target, "param_groups", ()))
        for index, p in enumerate(group["params"])
    }


class _Packed(pickle.Pickler):
    """A state as its tensors, and a pickle of everything round them."""

    def __init__(self, state: Any) -> None:
        super().__init__(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []
        self._places: dict[Any, int] = {}
        self.dump(state)
        self.frame = file.getvalue()

    def persistent_id(self, obj: Any) -> int | None:
        try:
            tensor = try_wrap(obj)
        except UsageError:
            if _is_whole(obj):
                return None
            raise
        if tensor is None:
            return None
        place = self._places.setdefault(tensor.identity(), len(self.tensors))
        if place == len(self.tensors):
            self.tensors.append(tensor)
        return place if self.tensors[place].library == tensor.library else None


def _is_whole(array: Any) -> bool:
    """Whether a pickle can stand in for an array that `broadcast` refuses, unlike for a shard of one."""
    if isinstance(array, np.ndarray):
        return True
    return getattr(array, "is_cpu", False) and (array.is_quantized or "sparse" in str(array.layout))


class _Unpacker(pickle.Unpickler):
    def __init__(self, frame: bytes, tensors: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(frame))
        self._tensors = tensors

    def persistent_load(self, pid: Any) -> Any:
        return self._tensors[pid]


def _share(comm: Communicator, packed: _Packed | None, root: int) -> _Unpacker | None:
    """The root's state, on the ranks that pass None."""
    if packed:
        outlines = [Outline(t.library, t.shape, t.dtype.name, t.device != "cpu") for t in packed.tensors]
        broadcast_object(comm, (packed.frame, outlines), root)
        broadcast(comm, [tensor.source for tensor in packed.tensors], root)
        return None
    frame, outlines = broadcast_object(comm, None, root)
    tensors = [_allocate(outline, device_of(comm)) for outline in outlines]
    return _Unpacker(frame, broadcast(comm, tensors, root))


def _allocate(outline: Outline, device: str) -> Any:
    """GPU data lands where `recv` would put it, or in a NumPy array on a rank that cannot hold it."""
    shape, dtype = outline.shape, DTYPES[outline.dtype]
    try:
        return allocate(outline.library, shape, dtype, device if outline.on_gpu else "cpu").source
    except UsageError:
        return allocate(NUMPY, shape, dtype, "cpu").source
