"""Checks of torch's arguments that reach every rank, as those of the operations underneath do."""

import marshal
from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor

from collectives._operations import runner
from collectives.comm._api.base import UsageError
from collectives.comm._api.group import DTYPE, SHAPE, Backend, Signature, WorkItem, format_tensor, queue_of


def refuse(comm: Backend, call: str, problem: str) -> NoReturn:
    runner.refuse(call, comm, UsageError(problem))


def agree(comm: Backend, call: str, signature: Signature, piggyback: Any = None) -> list[Any]:
    """Collective: settle what the operations underneath cannot see. Returns every rank's `piggyback`."""
    piggybacks = queue_of(comm).run(call, WorkItem, signature, list, marshal.dumps(piggyback))
    return [marshal.loads(piggyback) for piggyback in piggybacks]


def dtype_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def format_torch_tensor(x: Tensor) -> str:
    return format_tensor(dtype_name(x), x.shape)


def signature_of(x: Tensor) -> Signature:
    return {DTYPE: dtype_name(x), SHAPE: tuple(x.shape)}


def only(comm: Backend, call: str, tensors: Tensor | Sequence[Tensor]) -> Tensor:
    """torch wraps most tensors in a list of one."""
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        refuse(comm, call, f"expected one tensor, not {len(tensors)}. Use one process for each device")
    return tensors[0]


def check_fit(comm: Backend, call: str, name: str, whole: Tensor, part: Tensor, times: int = 1) -> None:
    """As in torch, a rank's own input and output need only agree in dtype and number of elements."""
    if whole.dtype != part.dtype or whole.numel() != times * part.numel():
        wanted = f"{times} × {format_torch_tensor(part)}" if times > 1 else format_torch_tensor(part)
        refuse(
            comm,
            call,
            f"{name} is {format_torch_tensor(whole)}, but must have the dtype and size of {wanted}",
        )


def check_list(comm: Backend, call: str, name: str, tensors: Sequence[Tensor], like: Tensor) -> None:
    """One tensor for each rank, all with the dtype of `like`."""
    if len(tensors) != comm.size:
        refuse(comm, call, f"{name} must hold a tensor for each of the {comm.size} ranks, not {len(tensors)}")
    for rank, tensor in enumerate(tensors):
        if tensor.dtype != like.dtype:
            refuse(
                comm, call, f"{name}[{rank}] is {format_torch_tensor(tensor)}, but must be {dtype_name(like)}"
            )


def check_pairs(comm: Backend, call: str, outputs: Sequence[object], inputs: Sequence[object]) -> None:
    if len(outputs) != len(inputs):
        refuse(comm, call, f"there are {len(outputs)} outputs for {len(inputs)} inputs")
