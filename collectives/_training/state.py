"""broadcast_state."""

import pickle
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from collectives._operations.objects import all_gather_object
from collectives._operations.runner import collective
from collectives.comm._api.base import Communicator, MismatchError, UsageError, checked_rank, name_ranks
from collectives.comm._api.group import Signature, WorkItem, WorkQueue

from .state_target import Target
from .state_transfer import Packed, share

_CALL = "broadcast_state"


def broadcast_state(comm: Communicator, *objects: Any, root: int = 0) -> None:
    """Give every rank the root's models, optimizers, schedulers or other objects with a `state_dict`.

    Tensors get the root's values, dtypes and layouts, and a model gets all of the root's buffers. State that
    a rank lacks, such as that of an optimizer that has not stepped, is created.
    """
    targets, states = collective(_CALL, False, _agree_on_objects, comm, objects, root)
    collective(_CALL, False, _agree_on_parameters, comm, targets)
    problem, doubts = None, []
    for target, state in zip(targets, states, strict=True):
        with target.mode():
            received = share(comm, state, root, target.homes())
            try:
                if received and (doubt := target.load(received)):
                    doubts.append(f"{target.title} differs from that of rank {root} after loading: {doubt}")
            except Exception as error:
                problem = problem or f"{target.title} could not load the state of rank {root}: {error}"
    problems = all_gather_object(comm, problem)
    if problem:
        raise UsageError(f"{_CALL}: {problem}")
    if failed := [rank for rank, text in enumerate(problems) if text]:
        raise MismatchError(f"{_CALL}: on {name_ranks(failed)}, {problems[failed[0]]}")
    for doubt in doubts:
        warnings.warn(f"{_CALL}: on rank {comm.rank}, {doubt}", UserWarning, stacklevel=2)


def describe_objects(objects: Sequence[Any]) -> dict[str, str | None]:
    """What they must have in common with those whose state they are to take. None stands for anything."""
    targets = _targets(objects)
    description: dict[str, str | None] = {"the objects": ", ".join(target.title for target in targets)}
    for target in targets:
        signature = target.signature() | dict.fromkeys(target.unshaped())
        description |= {f"{subject} of {target.title}": value for subject, value in signature.items()}
    return description


def _agree_on_objects(comm: Communicator, queue: WorkQueue, objects: Sequence[Any], root: Any) -> WorkItem:
    """The root piggybacks its parameters' shapes, which a rank with lazy layers needs to state its own."""
    root = checked_rank("root", root, comm.size)
    is_root, targets = comm.rank == root, _targets(objects)
    states = [_pack(target) if is_root else None for target in targets]

    def run(piggybacks: list[bytes]) -> tuple[list[Target], list[Packed | None]]:
        for target, layouts in zip(targets, pickle.loads(piggybacks[root]), strict=True):
            target.root_layouts = layouts
        return targets, states

    piggyback = pickle.dumps([target.layouts() for target in targets]) if is_root else b""
    return WorkItem(
        {"the root": root, "the objects": ", ".join(target.title for target in targets)}, run, piggyback
    )


def _targets(objects: Sequence[Any]) -> list[Target]:
    if "torch" not in sys.modules:
        return [Target(number, each) for number, each in enumerate(objects)]
    from .state_torch import torch_targets

    return torch_targets(objects)


def _pack(target: Target) -> Packed:
    try:
        return Packed(target.state())
    except (UsageError, pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
        raise UsageError(f"the state of {target.title} cannot be sent: {error}") from error


def _agree_on_parameters(comm: Communicator, queue: WorkQueue, targets: Sequence[Target]) -> WorkItem:
    signature: Signature = {}
    for target in targets:
        signature |= {f"{subject} of {target.title}": value for subject, value in target.signature().items()}
    return WorkItem(signature, lambda piggybacks: None)
