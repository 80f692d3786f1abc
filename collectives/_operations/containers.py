"""all_reduce and broadcast of scalars, and of nested lists, tuples and dicts."""

import pickle
from collections.abc import Hashable, MutableMapping
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from collectives._arrays import try_wrap
from collectives._arrays.tensor import Tensor
from collectives.comm._api.base import Communicator, ReduceOp, UsageError
from collectives.comm._api.group import Pattern, Signature, WorkItem, WorkQueue

from . import scalars
from .fusion import run_fused
from .placement import DEVICE, everywhere, placement

_DEEPEST = 100


class Leaves:
    """A container's distinct tensors and its scalars, in an order that is the same on every rank."""

    def __init__(self, x: Any) -> None:
        self._x = x
        self.tensors: dict[str, Tensor] = {}
        self.scalars: dict[str, Any] = {}
        self.signature: Signature = {}
        self._first_path: dict[Hashable, str] = {}
        self._visit(x, "x", 0)

    def _visit(self, node: Any, path: str, depth: int) -> None:
        if depth > _DEEPEST:
            raise UsageError(f"x is nested more than {_DEEPEST} deep. Does it contain itself?")
        if (children := _children(node)) is not None:
            for (_, label, _), (_, following, _) in pairwise(children):
                if label == following:
                    raise UsageError(
                        f"{path} has two keys that print as {label}, so ranks cannot match them. "
                        "Use strings or numbers as keys"
                    )
            for _, label, child in children:
                self._visit(child, f"{path}[{label}]", depth + 1)
        elif scalars.is_scalar(node):
            self.scalars[path], self.signature[path] = node, "a scalar"
        elif tensor := try_wrap(node):
            first = self._first_path.setdefault(tensor.identity(), path) if tensor.count else path
            if first == path:
                self.tensors[path] = tensor
            self.signature[path] = str(tensor) if first == path else f"the same tensor as {first}"
            if tensor.unit:
                self.signature[f"the unit of {path}"] = tensor.unit
        else:
            raise UsageError(
                f"{path} must be a tensor, number, list, tuple or dict, not {type(node).__name__}. "
                "For other values, use broadcast_object or all_gather_object"
            )

    def with_scalars(self, values: list[Any]) -> Any:
        """The container with its scalars replaced. Lists and dicts change in place."""
        return _replace(self._x, "x", dict(zip(self.scalars, values, strict=True))) if values else self._x


def _children(node: Any) -> list[tuple[Any, Any, Any]] | None:
    """Each one's key, the label by which ranks match it, and its value."""
    if isinstance(node, list | tuple):
        return [(index, index, child) for index, child in enumerate(node)]
    if isinstance(node, MutableMapping):
        return sorted(((key, _label(key), child) for key, child in node.items()), key=itemgetter(1))
    return None


def _label(key: Any) -> str:
    """`repr`, but alike for keys that are equal, such as 3 and a 3 from `numpy.unique`."""
    if isinstance(key, np.generic):
        return repr(key.item())
    if isinstance(key, tuple):
        return f"({', '.join(map(_label, key))})"
    if isinstance(key, frozenset):  # its order differs between processes
        return f"{{{', '.join(sorted(map(_label, key)))}}}"
    return repr(key)


def _replace(node: Any, path: str, values: dict[str, Any]) -> Any:
    children = _children(node)
    if children is None:
        return values.get(path, node)
    replaced = [(key, _replace(child, f"{path}[{label}]", values)) for key, label, child in children]
    if not isinstance(node, tuple):
        for key, child in replaced:
            node[key] = child
        return node
    if all(child is node[key] for key, child in replaced):
        return node
    return getattr(type(node), "_make", type(node))(child for _, child in replaced)


def all_reduce(comm: Communicator, queue: WorkQueue, x: Any, op: ReduceOp, algorithm: str | None) -> WorkItem:
    leaves = Leaves(x)
    for path, tensor in leaves.tensors.items():
        tensor.check_writable(path)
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
    return _job(queue, leaves, {"the op": str(op), "the algorithm": algorithm}, run, pattern)


def broadcast(comm: Communicator, queue: WorkQueue, x: Any, root: int, algorithm: str | None) -> WorkItem:
    leaves, is_root = Leaves(x), comm.rank == root
    if not is_root:
        for path, tensor in leaves.tensors.items():
            tensor.check_writable(path)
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
    return _job(queue, leaves, {"the root": root, "the algorithm": algorithm}, run, pattern)


def _job(
    queue: WorkQueue, leaves: Leaves, signature: Signature, run: Any, pattern: Pattern | None
) -> WorkItem:
    """Scalars travel in the piggyback, so ranks need not agree on their types."""
    piggyback = placement(queue, *leaves.tensors.values()) + pickle.dumps(list(leaves.scalars.values()))
    nbytes = sum(tensor.nbytes for tensor in leaves.tensors.values())
    return WorkItem(leaves.signature | signature, run, piggyback, nbytes, pattern=pattern)
