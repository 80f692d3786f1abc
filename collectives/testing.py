"""Test multi-rank code in one process, with no MPI."""

import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from collectives.comm._arguments import checked_int, checked_timeout
from collectives.comm._backend import Backend
from collectives.comm._errors import CollectiveTimeoutError, MismatchError, PeerLostError, name_ranks
from collectives.comm._threads import ThreadCommunicator, ThreadRank, current

__all__ = ["run"]

T = TypeVar("T")

_ECHOES = (MismatchError, CollectiveTimeoutError, PeerLostError)  # what one rank's fault causes on others
_AFTER_ERROR = 1.0  # seconds that the remaining ranks get to report a better cause


def run(n: int, fn: Callable[[Backend], T], timeout: float | None = 30) -> list[T]:
    """Run `fn(comm)` as `n` ranks on threads, and return their results or raise the first real error.

    `timeout` is the communicator's, and also how long any rank may outlast the one before it.
    """
    n, timeout = checked_int("n", n, 1), checked_timeout(timeout)
    endings: queue.SimpleQueue[tuple[int, Any, BaseException | None]] = queue.SimpleQueue()
    ranks = ThreadRank.job(n)

    def play(number: int) -> None:
        rank = current.rank = ranks[number]
        try:
            comm = ThreadCommunicator(rank, timeout=timeout)
            result = fn(comm)
            comm.sync()
        except BaseException as error:
            endings.put((number, None, error))
            rank.station.leave(f"has exited after {type(error).__name__}: {error}")
        else:
            rank.station.leave("has exited")
            endings.put((number, result, None))

    for number in range(n):
        threading.Thread(target=play, args=(number,), name=f"rank {number}", daemon=True).start()

    results: dict[int, T] = {}
    errors: dict[int, BaseException] = {}
    while running := set(range(n)) - results.keys() - errors.keys():
        patience = (
            _AFTER_ERROR if errors else timeout + _AFTER_ERROR if results and timeout is not None else None
        )
        try:
            number, result, error = endings.get(timeout=patience)
        except queue.Empty:
            if errors:
                break
            text = f"testing.run: {name_ranks(running)} still ran {timeout:g} s after the others had returned"
            raise CollectiveTimeoutError(text, running) from None
        if error is None:
            results[number] = result
        else:
            errors[number] = error
    if errors:
        number = min(errors, key=lambda number: _remoteness(errors[number]))
        errors[number].add_note(f"(raised on rank {number} of {n})")
        raise errors[number]
    return [results[number] for number in range(n)]


def _remoteness(error: BaseException) -> int:
    return next((place for place, kind in enumerate(_ECHOES, 1) if isinstance(error, kind)), 0)
