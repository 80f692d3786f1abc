"""all_reduce and broadcast of a number or a container, in place and in few messages."""

import pickle
from collections.abc import Callable, Hashable
from typing import Any

from collectives._arrays import try_wrap
from collectives._arrays.tensor import Tensor
from collectives.comm._api.base import Communicator, ReduceOp
from collectives.comm._api.group import Pattern, Signature, WorkItem, WorkQueue

from . import scalars
from .containers import is_constant, leaves_of, with_leaves
from .fusion import run_fused
from .placement import DEVICE, everywhere, placement


class _Leaves:
    """A container's distinct tensors, and the scalars that travel in the piggyback, where ranks need not
    agree on their types. Constants either travel as scalars, or must be the same on all ranks."""

    def __init__(self, x: Any, constants_travel: bool) -> None:
        self._x = x
        self.tensors: dict[str, Tensor] = {}
        self.scalars: dict[str, Any] = {}
        self._signature: Signature = {}
        first_paths: dict[Hashable, str] = {}
        for path, leaf in leaves_of(x).items():
            name = f"x{path}"
            if tensor := try_wrap(leaf):
                first = first_paths.setdefault(tensor.identity(), name) if tensor.count else name
                if first == name:
                    self.tensors[name] = tensor
                self._signature[name] = str(tensor) if first == name else f"the same tensor as {first}"
                if tensor.unit:
                    self._signature[f"the unit of {name}"] = tensor.unit
            elif is_constant(leaf) and not constants_travel:
                self._signature[name] = scalars.spelling(leaf)
            else:
                self.scalars[path], self._signature[name] = leaf, scalars.A_SCALAR

    def with_scalars(self, values: list[Any]) -> Any:
        replaced = dict(zip(self.scalars, values, strict=True))
        return with_leaves(self._x, replaced, in_place=True) if replaced else self._x

    def work_item(
        self, queue: WorkQueue, options: Signature, run: Callable[[list[bytes]], Any], pattern: Pattern | None
    ) -> WorkItem:
        piggyback = placement(queue, *self.tensors.values()) + pickle.dumps(list(self.scalars.values()))
        nbytes = sum(tensor.nbytes for tensor in self.tensors.values())
        return WorkItem(self._signature | options, run, piggyback, nbytes, pattern=pattern)


def all_reduce(comm: Communicator, queue: WorkQueue, x: Any, op: ReduceOp, algorithm: str | None) -> WorkItem:
    leaves = _Leaves(x, constants_travel=False)
    for name, tensor in leaves.tensors.items():
        tensor.check_writable(name)
        tensor.checked_op(op)
    for value in leaves.scalars.values():
        scalars.check_reducible(value, op)
    tensors = list(leaves.tensors.values())

    def run(piggybacks: list[bytes]) -> Any:
        columns = zip(*(pickle.loads(piggyback[1:]) for piggyback in piggybacks), strict=True)
        values = [scalars.reduce(column, op) for column in columns]
        run_fused(
            queue, tensors, everywhere(piggybacks, DEVICE), lambda b: comm.all_reduce(b, b, op, algorithm)
        )
        return leaves.with_scalars(values)

    pattern = None if algorithm else Pattern(op=op, in_place=True)
    return leaves.work_item(queue, {"the op": str(op), "the algorithm": algorithm}, run, pattern)


def broadcast(comm: Communicator, queue: WorkQueue, x: Any, root: int, algorithm: str | None) -> WorkItem:
    leaves, is_root = _Leaves(x, constants_travel=True), comm.rank == root
    if not is_root:
        for name, tensor in leaves.tensors.items():
            tensor.check_writable(name)
    tensors = list(leaves.tensors.values())

    def run(piggybacks: list[bytes]) -> Any:
        on_device = everywhere(piggybacks, DEVICE)
        run_fused(
            queue, tensors, on_device, lambda b: comm.broadcast(b, root, algorithm), is_root, not is_root
        )
        if is_root:
            for tensor in tensors:
                tensor.mark_written()
        return leaves.with_scalars(pickle.loads(piggybacks[root][1:]))

    pattern = None if algorithm else Pattern(sender=root, in_place=True)
    return leaves.work_item(queue, {"the root": root, "the algorithm": algorithm}, run, pattern)
