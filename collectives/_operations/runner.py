"""From a public collective to its communicator's work queue."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from collectives.comm._api.base import (
    Communicator,
    DistributedError,
    MismatchError,
    UsageError,
    in_call,
    name_ranks,
)
from collectives.comm._api.group import WorkItem, WorkQueue, queue_of


def collective(
    call: str, async_op: bool, prepare: Callable[..., WorkItem], comm: Communicator, *args: Any
) -> Any:
    """Run the work item that `prepare(comm, queue, *args)` returns, now or in the background."""
    queue = queue_of(comm, call)
    # Python runs signal handlers after a call with `*args`, which here would be outside the guard.
    return (queue.start if async_op else queue.run)(call, partial(prepare, comm, queue, *args))


def meet(call: str, comm: Communicator) -> None:
    """A collective that only checks that every rank has come to it."""
    queue_of(comm, call).run(call, WorkItem, {}, lambda piggybacks: None)


def refuse(call: str, comm: Communicator, error: UsageError) -> NoReturn:
    """Raise `error` here, and a MismatchError that quotes it on the ranks that make the call properly."""
    queue_of(comm, call).run(call, _raise, error)
    raise AssertionError("unreachable")


def refuse_in_background(call: str, comm: Communicator, error: UsageError) -> None:
    """The same for the other ranks, while this one neither waits for them nor raises."""
    with suppress(DistributedError):
        queue_of(comm, call).start(call, _raise, UsageError(str(error)))


def raise_on_all_ranks(
    comm: Communicator, queue: WorkQueue, problems: dict[int, str], what: str, cause: Exception | None = None
) -> None:
    """Within a work item, for problems that all ranks know of, by rank. The ranks that have one raise a
    UsageError, and the others a MismatchError which says that those did `what`."""
    if comm.rank in problems:
        raise UsageError(problems[comm.rank]) from cause
    if problems:
        text = f"{name_ranks(problems)} {what}: {next(iter(problems.values()))}"
        raise in_call(queue.running_call, MismatchError(text))


def _raise(error: UsageError) -> NoReturn:
    raise error
