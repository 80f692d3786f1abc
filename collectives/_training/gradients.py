"""average_gradients, and the averaging of gradients where they lie, which GradientSync also uses."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from collectives._operations.reductions import all_reduce
from collectives._operations.runner import collective
from collectives.comm._agreement import spell_tensor
from collectives.comm._calls import Calls, Job
from collectives.comm._errors import UsageError
from collectives.comm._protocol import Communicator

from .weighting import AMOUNT_BYTES, Scaling, pack_amount, scaling_of

#: All-reduces a tensor, or a list of them, in place with the given op.
Reduce = Callable[[Any, str], object]
Gradients = Sequence[Tensor | None]

_CALL = "average_gradients"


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
    ordered, notes = collective(_CALL, False, _agree, comm, parameters, weight, count)
    scaling = scaling_of(_CALL, notes, comm.rank)
    if gradients := fill_in(ordered, present_anywhere(notes)):
        average(reducer(comm), gradients, scaling)


def _agree(comm: Communicator, calls: Calls, parameters: Any, weight: Any, count: Any) -> Job:
    amount, named = pack_amount(weight, count), _named(parameters)
    names = in_fusing_order(named)
    ordered = [named[name] for name in names]
    note = amount + presence(names, [p.grad for p in ordered])
    return Job({f"parameter {name}": describe(p) for name, p in named.items()}, lambda n: (ordered, n), note)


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


def describe(tensor: Tensor) -> str:
    return spell_tensor(str(tensor.dtype).removeprefix("torch."), tensor.shape)


def in_fusing_order(named: dict[str, Tensor]) -> list[str]:
    """Small tensors of one dtype share a message if they are neighbours."""
    return sorted(named, key=lambda name: (str(named[name].dtype), named[name].numel()))


def presence(names: Sequence[str], gradients: Gradients) -> bytes:
    """The rest of this rank's note: a byte for each gradient, which says whether it exists."""
    strided = torch.strided
    flags = bytes([0 if each is None else 1 if each.layout is strided else 2 for each in gradients])
    if 2 in flags:
        raise sparse_error(names[flags.index(2)])
    return flags


def sparse_error(name: str) -> UsageError:
    return UsageError(
        f"parameter {name} has a sparse gradient, and only dense ones are averaged. "
        "Build its layer with sparse=False"
    )


def present_anywhere(notes: Sequence[bytes]) -> list[int]:
    table = np.frombuffer(b"".join(notes), np.uint8).reshape(len(notes), -1)
    flags: list[int] = table[:, AMOUNT_BYTES:].max(0).tolist()
    return flags


def fill_in(parameters: Sequence[Tensor], wanted: Sequence[int]) -> list[Tensor]:
    """The wanted gradients, each in memory of its own, with zeros for those that this rank lacks.

    Autograd may give several parameters views of one gradient, whose elements would be scaled twice.
    """
    owners = list(compress(parameters, wanted))
    gradients = []
    for parameter in owners:
        if (gradient := parameter.grad) is None:
            gradient = parameter.grad = torch.zeros_like(parameter, dtype=gradient_dtype(parameter))
        gradients.append(gradient)
    taken = 0  # the end of the last gradient that stays where it is
    for start, index in sorted(zip(map(Tensor.data_ptr, gradients), range(len(owners)), strict=True)):
        gradient = gradients[index]
        if start >= taken and (gradient.is_contiguous() or _is_dense(gradient)):
            taken = start + gradient.nbytes
        else:
            gradients[index] = owners[index].grad = gradient.clone()
    return gradients


def _is_dense(tensor: Tensor) -> bool:
    """Whether it is a permutation of a contiguous tensor, as a channels-last one is."""
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def gradient_dtype(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def reducer(comm: Communicator) -> Reduce:
    return partial(all_reduce, comm) if comm.size > 1 else lambda tensors, op: None


def average(reduce: Reduce, gradients: Tensor | list[Tensor], scaling: Scaling) -> None:
    factor, op, divisor, _ = scaling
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
