"""Test multi-rank code in one process, with no MPI."""

import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from collectives._spawn.causes import GRACE, first_cause, note_rank
from collectives.comm._api.backends import ThreadCommunicator, ThreadRank, current
from collectives.comm._api.base import (
    CollectiveTimeoutError,
    UsageError,
    checked_int,
    checked_timeout,
    name_ranks,
)
from collectives.comm._api.group import Backend

__all__ = ["run"]

T = TypeVar("T")


def run(n: int, fn: Callable[[Backend], T], timeout: float | None = 30) -> list[T]:
    """Run `fn(comm)` as `n` ranks on threads, and return their results or raise the first real error.

    `timeout` is the communicators', and also how long the run may go on with no rank communicating.
    """
    try:
        n, timeout = checked_int("n", n, 1), checked_timeout(timeout)
        if not callable(fn):
            raise UsageError(f"fn must be a function that takes a communicator, not {fn!r}")
    except UsageError as error:
        raise UsageError(f"testing.run: {error}") from None
    endings: queue.SimpleQueue[tuple[int, Any, BaseException | None]] = queue.SimpleQueue()
    ranks = ThreadRank.job(n, timeout)

    def play(number: int) -> None:
        rank = current.rank = ranks[number]
        try:
            comm = ThreadCommunicator(rank.open_group())
            result = fn(comm)
            rank.finish()
        except BaseException as error:
            endings.put((number, None, error))
            rank.leave(f"has exited after {type(error).__name__}: {error}", error)
        else:
            rank.leave("has exited")
            endings.put((number, result, None))

    try:
        for number in range(n):
            threading.Thread(target=play, args=(number,), name=f"rank {number}", daemon=True).start()
        return _collect(ranks, endings, timeout)
    finally:
        for rank in ranks:  # a thread that still runs ends at its next call
            rank.leave("was stopped by testing.run")


def _collect(
    ranks: list[ThreadRank],
    endings: "queue.SimpleQueue[tuple[int, T, BaseException | None]]",
    timeout: float | None,
) -> list[T]:
    results: dict[int, T] = {}
    errors: dict[int, BaseException] = {}
    limit = None if timeout is None else min(timeout + GRACE, threading.TIMEOUT_MAX)
    while running := set(range(len(ranks))) - results.keys() - errors.keys():
        before = [rank.activity() for rank in ranks]
        try:
            number, result, error = endings.get(timeout=GRACE if errors else limit)
        except queue.Empty:
            if errors:
                break
            if [rank.activity() for rank in ranks] != before:
                continue
            raise CollectiveTimeoutError(
                f"testing.run: {name_ranks(running)} neither returned nor communicated for {timeout:g} s. "
                "If that is only slow, raise `timeout`",
                running,
            ) from None
        if error is None:
            results[number] = result
        else:
            errors[number] = error
    if errors:
        number = first_cause({number: type(error) for number, error in errors.items()})
        note_rank(errors[number], number, len(ranks))
        raise errors[number]
    return [results[number] for number in range(len(ranks))]
