"""One order for all of a process's NCCL work.

NCCL deadlocks if two ranks run two communicators' work in different orders. Each communicator has a
background thread, and those would race, so work is enqueued in the order of the user's calls.
"""

import threading
from collections.abc import Callable
from typing import Any

from collectives.comm._base.future import Future

#: The latest unfinished work item of each communicator that has one.
background: dict[object, Future[Any]] = {}
_lock = threading.RLock()


class _Item(threading.local):
    earlier: dict[object, Future[Any]] | None = None


_item = _Item()


def submit_in_order(key: object, submit: Callable[..., Future[Any]], work: Callable[[], Any]) -> Future[Any]:
    """`submit(work)`, noting which work items came before it."""
    earlier = _earlier()

    def item() -> Any:
        _item.earlier = earlier
        try:
            return work()
        finally:
            _item.earlier = None
            earlier.clear()

    def forget(future: Future[Any]) -> None:
        with _lock:
            if background.get(key) is future:
                del background[key]

    future = submit(item)
    with _lock:
        background[key] = future
    future.add_done_callback(forget)
    return future


def await_turn(key: object) -> None:
    """Wait for other communicators' earlier work items. They have deadlines of their own."""
    for other, future in _earlier().items():
        if other is not key:
            future.exception()


def is_quiet() -> bool:
    """Whether no work item can enqueue anything."""
    return all(future.done() for future in background.copy().values())


def _earlier() -> dict[object, Future[Any]]:
    return (background if _item.earlier is None else _item.earlier).copy()
