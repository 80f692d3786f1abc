"""Pickling and unpickling, with errors that say whose object it was."""

import pickle
from collections.abc import Callable, Iterable
from typing import Any

from collectives.comm._api.base import UsageError, format_error, is_from_signal_handler


def dumps(obj: object, name: str = "obj", keeps_in_band: Callable[[Any], object] | None = None) -> bytes:
    try:
        return pickle.dumps(obj, 5, buffer_callback=keeps_in_band)
    except Exception as error:
        raise cannot_pickle(name, error) from error


def cannot_pickle(name: str, error: Exception) -> Exception:
    if is_from_signal_handler(error):  # it says nothing about the object
        raise error
    return UsageError(f"{name} cannot be pickled: {format_error(error)}")


def loads(data: Any, source: int, buffers: Iterable[Any] = ()) -> Any:
    """It raises whatever unpickling does. By then the data has moved, so the ranks are still in step."""
    try:
        return pickle.loads(data, buffers=buffers)
    except Exception as error:
        if not is_from_signal_handler(error):
            error.add_note(f"This was in unpickling an object from rank {source}.")
            vars(error)["_is_from_unpickling"] = True
        raise


def is_from_unpickling(error: BaseException) -> bool:
    return "_is_from_unpickling" in vars(error)
