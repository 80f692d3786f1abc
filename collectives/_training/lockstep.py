"""lockstep: equal step counts from iterables of different lengths."""

from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import Any, TypeVar, overload

from collectives._operations.runner import collective, refuse
from collectives.comm._api.base import Communicator, UsageError
from collectives.comm._api.group import WorkItem, WorkQueue

T = TypeVar("T")
F = TypeVar("F")

_ENDED = object()


@overload
def lockstep(comm: Communicator, iterable: Iterable[T]) -> Iterator[T | None]: ...
@overload
def lockstep(comm: Communicator, iterable: Iterable[T], fill: F) -> Iterator[T | F]: ...
def lockstep(comm: Communicator, iterable: Iterable[Any], fill: Any = None) -> Iterator[Any]:
    """Yield the items, then `fill` until every rank's iterable has ended. Each step is a collective."""
    if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
        problem = f"iterable must be something to loop over, not {type(iterable).__name__}"
        refuse("lockstep", comm, UsageError(problem))
    return _steps(comm, iterable, fill)


def _steps(comm: Communicator, iterable: Iterable[Any], fill: Any) -> Iterator[Any]:
    for item in chain(iterable, repeat(_ENDED)):
        if not collective("lockstep", False, _vote, comm, item is not _ENDED):
            return
        yield fill if item is _ENDED else item


def _vote(comm: Communicator, queue: WorkQueue, has_item: bool) -> WorkItem:
    def run(piggybacks: list[bytes]) -> bool:
        queue.counters.took(queue.inline_path)
        return any(piggybacks)

    return WorkItem({}, run, b"1" if has_item else b"")
