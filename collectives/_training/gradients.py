"""average_gradients, and the averaging of gradients where they lie, which GradientSync also uses."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from collectives._dynamo import shield
from collectives._operations.reductions import all_reduce
from collectives._operations.runner import collective
from collectives.comm._api.base import Communicator, UsageError
from collectives.comm._api.group import WorkItem, WorkQueue

from .batch_norm import mixes_gradients
from .sparse import average_sparse
from .tensors import describe, gradient_dtype, is_dense
from .weighting import AMOUNT_BYTES, Scaling, is_count, pack_amount, scaling_of

#: All-reduces a tensor, or a list of them, in place with the given op.
Reduce = Callable[[Any, str], object]
Gradients = Sequence[Tensor | None]

#: Kinds of gradient. A sparse one is DENSE plus its number of sparse axes.
ABSENT, DENSE = 0, 1

_CALL = "average_gradients"


@shield
def average_gradients(
    comm: Communicator,
    parameters: torch.nn.Module | Tensor | Iterable[Tensor] | Iterable[tuple[str, Tensor]],
    *,
    weight: float | None = None,
    count: float | None = None,
) -> None:
    """Collective: make every `.grad` the mean over the ranks, after backward.

    With `weight`, it becomes sum(weight * grad) / sum(weight); with `count`, sum(grad) / sum(count).
    A gradient that some ranks lack counts as zero, and one that all lack stays None.
    """
    ordered, piggybacks = collective(_CALL, False, _agree, comm, parameters, weight, count)
    scaling = scaling_of(_CALL, piggybacks, comm.rank)
    average_in_place(comm, reducer(comm), ordered, kinds_of_result(kinds_in(piggybacks)), scaling)


def _agree(comm: Communicator, queue: WorkQueue, parameters: Any, weight: Any, count: Any) -> WorkItem:
    named = _named(parameters)
    amount = pack_amount(weight, count, mixes_gradients(comm, parameters, named.values()))
    names = in_fusing_order(named)
    ordered = [named[name] for name in names]
    piggyback = amount + gradient_kinds(names, [p.grad for p in ordered], comm.size > 1 or is_count(amount))
    return WorkItem(
        {f"parameter {name}": describe(p) for name, p in named.items()}, lambda n: (ordered, n), piggyback
    )


def _named(parameters: Any) -> dict[str, Tensor]:
    if isinstance(parameters, torch.nn.Module):
        parameters = parameters.named_parameters()
    elif isinstance(parameters, Tensor):
        parameters = [parameters]
    elif isinstance(parameters, Mapping):
        parameters = parameters.items()
    elif not isinstance(parameters, Iterable):
        raise UsageError(f"parameters must be a module or its parameters, not {type(parameters).__name__}")
    distinct: dict[int, tuple[str, Tensor]] = {}
    for number, item in enumerate(parameters):
        name, tensor = item if isinstance(item, tuple) and len(item) == 2 else (number, item)
        if not isinstance(tensor, Tensor):
            raise UsageError(f"parameter {name} must be a torch tensor, not {type(tensor).__name__}")
        distinct.setdefault(id(tensor), (str(name), tensor))
    if not distinct:
        raise UsageError("parameters is empty. An iterator such as model.parameters() works only once")
    named = dict(distinct.values())
    if len(named) < len(distinct):  # the pairs of several models
        named = {f"{number} ({name})": tensor for number, (name, tensor) in enumerate(distinct.values())}
    return named


def in_fusing_order(named: dict[str, Tensor]) -> list[str]:
    """Small tensors of one dtype share a message if they are neighbours."""
    return sorted(named, key=lambda name: (str(named[name].dtype), named[name].numel()))


def gradient_kinds(names: Sequence[str], gradients: Gradients, averaged: bool) -> bytes:
    """The rest of this rank's piggyback: a byte for each gradient, which says what kind it is.

    `averaged` is false where the gradients will stay as they are.
    """
    strided = torch.strided
    return bytes(
        [
            ABSENT
            if each is None
            else DENSE
            if each.layout is strided and not each.requires_grad
            else _unusual_kind(name, each, averaged)
            for name, each in zip(names, gradients, strict=True)
        ]
    )


def _unusual_kind(name: str, gradient: Tensor, averaged: bool) -> int:
    if gradient.requires_grad and averaged:
        raise UsageError(
            f"the gradient of {name} has a graph, from create_graph=True, which averaging would leave as "
            "this rank's own. Take inner gradients with torch.autograd.grad, and end with a plain backward()"
        )
    if gradient.layout not in (torch.strided, torch.sparse_coo):
        raise UsageError(f"the gradient of {name} is {gradient.layout}. Only dense and COO ones are averaged")
    return DENSE + gradient.sparse_dim()


def kinds_in(piggybacks: Sequence[bytes]) -> NDArray[np.uint8]:
    """A row for each rank, and a column for each parameter."""
    return np.frombuffer(b"".join(piggybacks), np.uint8).reshape(len(piggybacks), -1)[:, AMOUNT_BYTES:]


def kinds_of_result(kinds: NDArray[np.uint8]) -> list[int]:
    """As in one process, a sum is sparse only if all its parts are."""
    highest = kinds.max(0)
    unlike = ((kinds != highest) & (kinds != ABSENT)).any(0)
    result: list[int] = np.where(unlike, DENSE, highest).tolist()
    return result


def average_in_place(
    comm: Communicator, reduce: Reduce, parameters: Sequence[Tensor], kinds: Sequence[int], scaling: Scaling
) -> None:
    """Collective: give each parameter an averaged gradient of that kind."""
    if gradients := _fill_in([p for p, kind in zip(parameters, kinds, strict=True) if kind == DENSE]):
        average(reduce, gradients, scaling)
    for parameter, kind in zip(parameters, kinds, strict=True):
        if kind > DENSE:
            average_sparse(comm, parameter, kind - DENSE, scaling)


def _fill_in(owners: Sequence[Tensor]) -> list[Tensor]:
    """Their dense gradients, each in memory of its own, with zeros for those that this rank lacks.

    Autograd may give several parameters views of one gradient, whose elements would be scaled twice.
    """
    gradients = []
    for parameter in owners:
        if (gradient := parameter.grad) is None:
            gradient = parameter.grad = torch.zeros_like(parameter, dtype=gradient_dtype(parameter))
        elif gradient.is_sparse:
            gradient = parameter.grad = torch.zeros_like(parameter, dtype=gradient.dtype).add_(gradient)
        gradients.append(gradient)
    taken = 0  # the end of the last gradient that stays where it is
    for start, index in sorted(zip(map(Tensor.data_ptr, gradients), range(len(owners)), strict=True)):
        gradient = gradients[index]
        if start >= taken and (gradient.is_contiguous() or is_dense(gradient)):
            taken = start + gradient.nbytes
        else:
            gradients[index] = owners[index].grad = gradient.clone()
    return gradients


def reducer(comm: Communicator) -> Reduce:
    return partial(all_reduce, comm) if comm.size > 1 else lambda tensors, op: None


def average(reduce: Reduce, gradients: Tensor | list[Tensor], scaling: Scaling) -> None:
    factor, op, divisor = scaling.factor, scaling.op, scaling.divisor
    if factor == 1 == divisor:
        reduce(gradients, op)
    else:
        listed = [gradients] if isinstance(gradients, Tensor) else gradients
        with torch.no_grad():
            if not factor:
                torch._foreach_zero_(listed)  # multiplying would keep NaN
            elif factor != 1:
                torch._foreach_mul_(listed, factor)
            reduce(gradients, op)
            if divisor != 1:
                torch._foreach_div_(listed, divisor)
