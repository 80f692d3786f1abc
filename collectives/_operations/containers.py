"""Nested lists, tuples, dicts and dataclasses: finding their leaves, and putting others in their places.

A leaf is a tensor, a number, or a constant: None or a string. Its path, such as `['a'][0].b`, is the same on
every rank.
"""

import dataclasses
from collections import UserDict
from collections.abc import Iterable, Iterator, MutableMapping
from copy import copy
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from collectives._arrays import is_tensor, wrap
from collectives._arrays.tensor import USE_OBJECTS, Tensor
from collectives.comm._api.base import UsageError

from . import scalars

_DEEPEST = 100


def is_container(node: object) -> bool:
    return isinstance(node, list | tuple | MutableMapping) or hasattr(type(node), "__dataclass_fields__")


def is_constant(leaf: object) -> bool:
    return leaf is None or isinstance(leaf, str | bytes)


def leaves_of(x: Any, name: str = "x") -> dict[str, Any]:
    """By their paths, in an order that is the same on every rank. A tensor or a number is its own leaf."""
    return dict(_walk(x, name, "", 0))


def _walk(node: Any, name: str, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > _DEEPEST:
        raise UsageError(f"{name} is nested more than {_DEEPEST} deep. Does it contain itself?")
    if is_tensor(node) or scalars.is_scalar(node) or (depth and is_constant(node)):
        yield path, node
        return
    if not is_container(node):
        raise UsageError(
            f"{name}{path} must be a tensor, a number, or a list, tuple, dict or dataclass of them, "
            f"not {type(node).__name__}. {USE_OBJECTS}"
        )
    children = _children(node)
    for (_, step, _), (_, following, _) in pairwise(children):
        if step == following:
            raise UsageError(
                f"{name}{path} has two keys that print as {step[1:-1]}, so ranks cannot match them. "
                "Use strings or numbers as keys"
            )
    for _, step, child in children:
        yield from _walk(child, name, path + step, depth + 1)


def tensors_among(leaves: dict[str, Any]) -> dict[str, Tensor]:
    return {path: wrap(leaf) for path, leaf in leaves.items() if is_tensor(leaf)}


def matching_leaves(out: Any, leaves: dict[str, Any]) -> dict[str, Any]:
    """Those of `out`, which must have the same paths."""
    outs = leaves_of(out, "out")
    if odd := sorted(outs.keys() ^ leaves.keys(), key=lambda path: path in outs):
        owner = "out" if odd[0] in outs else "x"
        raise UsageError(f"out= needs the same structure as x, but only {owner} has the leaf {owner}{odd[0]}")
    for path, leaf in leaves.items():
        if is_tensor(leaf):
            wrap(outs[path], f"out{path}")
    return outs


def with_leaves(node: Any, leaves: dict[str, Any], in_place: bool = False, path: str = "") -> Any:
    """A container like `node`, with these leaves in place of its own. `in_place` changes `node` itself,
    apart from tuples and frozen dataclasses, which are made anew if they must change."""
    if path in leaves or not is_container(node):
        return leaves.get(path, node)
    children = _children(node)
    new = [with_leaves(child, leaves, in_place, path + step) for _, step, child in children]
    if in_place and all(child is old for child, (*_, old) in zip(new, children, strict=True)):
        return node
    if isinstance(node, tuple):
        try:
            return getattr(type(node), "_make", type(node))(new)
        except TypeError:  # such as a `torch.Size`, which holds only integers
            return tuple(new)
    has_items = isinstance(node, list | MutableMapping)
    if not (in_place and (has_items or not node.__dataclass_params__.frozen)):
        # A copy of any other mapping might share its items with the original.
        node = dict(node) if has_items and not isinstance(node, list | dict | UserDict) else copy(node)
    for (key, *_), child in zip(children, new, strict=True):
        (type(node).__setitem__ if has_items else object.__setattr__)(node, key, child)
    return node


class _Slot(str):
    """Stands in a frame for a tensor, and is its path. Once unpickled, a key may print differently."""


def frame_of(x: Any, paths: Iterable[str]) -> Any:
    """`x` without the tensors at those paths, so that it can be pickled."""
    return with_leaves(x, {path: _Slot(path) for path in paths})


def filled(frame: Any, tensors: dict[str, Any], out: Any = None) -> Any:
    """The container that a frame stands for. An `out` has those tensors already, and gets the rest."""
    leaves = {path: tensors[leaf] if type(leaf) is _Slot else leaf for path, leaf in leaves_of(frame).items()}
    return with_leaves(frame if out is None else out, leaves, in_place=True)


def _children(node: Any) -> list[tuple[Any, str, Any]]:
    """Each one's key, the step of a path that leads to it, and its value."""
    if isinstance(node, list | tuple):
        return [(index, f"[{index}]", child) for index, child in enumerate(node)]
    if isinstance(node, MutableMapping):
        return sorted(((key, f"[{_label(key)}]", child) for key, child in node.items()), key=itemgetter(1))
    return [(field.name, f".{field.name}", getattr(node, field.name)) for field in dataclasses.fields(node)]


def _label(key: Any) -> str:
    """`repr`, but alike for keys that are equal, such as 3 and a 3 from `numpy.unique`."""
    if isinstance(key, np.generic):
        return repr(key.item())
    if isinstance(key, tuple):
        return f"({', '.join(map(_label, key))})"
    if isinstance(key, frozenset):  # its order differs between processes
        return f"{{{', '.join(sorted(map(_label, key)))}}}"
    return repr(key)
