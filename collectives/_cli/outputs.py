"""Files that a command writes: rank 0 alone touches them, and tries before any long work."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar, cast

import collectives as cc

_Result = TypeVar("_Result")


def on_first_rank(comm: cc.Communicator, action: Callable[[], _Result]) -> _Result:
    """Collective: rank 0 runs `action`, and every rank gets its result or its UsageError."""
    result = problem = None
    if comm.rank == 0:
        try:
            result = action()
        except cc.UsageError as error:
            problem = str(error)
    result, problem = cc.broadcast_object(comm, (result, problem))
    if problem:
        raise cc.UsageError(problem)
    return cast(_Result, result)


@contextmanager
def writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cc.UsageError(f"cannot write {path}: {error.strerror}.") from None


def require_writable(path: str) -> None:
    """Leaves an existing file as it is, and makes no new one."""
    target = os.path.realpath(path)
    if path.endswith(os.sep) or (os.path.exists(target) and not os.path.isfile(target)):
        raise cc.UsageError(f"cannot write {path or repr(path)}: it is not a regular file.")
    folder, name = os.path.split(target)
    with writing(path):
        tempfile.NamedTemporaryFile(dir=folder, prefix=name).close()
        if os.path.exists(target):
            open(target, "ab").close()
