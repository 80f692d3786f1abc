"""Pickling and unpickling, with errors that say whose object it was."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from collectives.comm._api.base import UsageError, format_error, is_from_signal_handler, mark_as_outcome
from collectives.comm._api.group import WorkQueue


def dumps(obj: object, name: str = "obj", keeps_in_band: Callable[[Any], object] | None = None) -> bytes:
    try:
        return pickle.dumps(obj, 5, buffer_callback=keeps_in_band)
    except Exception as error:
        raise cannot_pickle(name, error) from error


def cannot_pickle(name: str, error: Exception) -> Exception:
    if is_from_signal_handler(error):  # it says nothing about the object
        raise error
    return UsageError(f"{name} cannot be pickled: {format_error(error)}")


def loads(queue: WorkQueue, data: Any, source: int, buffers: Sequence[Any] = ()) -> Any:
    """It raises whatever unpickling does. By then the data has moved, so the ranks are still in step."""
    try:
        return pickle.loads(data, buffers=buffers) if buffers else pickle.loads(data)
    except BaseException as error:
        _fail_if_interrupted(queue, error, source)
        raise


def loads_each(queue: WorkQueue, joined: Any, lengths: list[int]) -> list[Any]:
    """The same for one pickle from each rank, which follow each other."""
    objects: list[Any] = []
    memory, at = memoryview(joined), 0
    try:
        for length in lengths:
            objects.append(pickle.loads(memory[at : (at := at + length)]))
    except BaseException as error:
        _fail_if_interrupted(queue, error, len(objects))
        raise
    return objects


def _fail_if_interrupted(queue: WorkQueue, error: BaseException, source: int) -> None:
    if not _note_failure(error, source):  # the call has been made, and its result is lost
        queue.fail(error)


def _note_failure(error: BaseException, source: int) -> bool:
    """False for an interrupt."""
    if not isinstance(error, Exception) or is_from_signal_handler(error):
        return False
    error.add_note(f"This was in unpickling an object from rank {source}.")
    mark_as_outcome(error)
    return True


#: The fields of a recipe with which the fast path does as `loads` does.
FOR_RECIPES = {"unpickle": pickle.loads, "note_failure": _note_failure}
