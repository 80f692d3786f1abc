"""Test multi-rank code in one process, with no MPI."""

import ctypes
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from collectives._spawn.causes import GRACE, abort_error, first_cause, note_rank
from collectives.comm._api.backends import ABORT_LISTENERS, ThreadCommunicator, ThreadRank, current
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

_ABORT_GRACE = 0.2  # seconds that threads get to end after an abort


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
    ranks, aborts = ThreadRank.job(n, timeout), list[BaseException]()

    def on_abort(number: int, text: str) -> None:
        aborts.append(error := abort_error("testing.run", text))
        endings.put((number, None, error))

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

    def play_until_stopped(number: int) -> None:
        with suppress(SystemExit):  # that of `_stop` may come just as the rank ends
            play(number)

    threads = [
        threading.Thread(target=play_until_stopped, args=(number,), name=f"rank {number}", daemon=True)
        for number in range(n)
    ]
    try:
        for number, thread in enumerate(threads):
            ABORT_LISTENERS[ranks[number].progress] = partial(on_abort, number)
            thread.start()
        return _collect(ranks, endings, aborts, timeout)
    finally:
        for rank in ranks:  # a thread that still runs ends at its next call
            ABORT_LISTENERS.pop(rank.progress, None)
            rank.leave("was stopped by testing.run")
        if aborts:
            _stop(threads)


def _stop(threads: list[threading.Thread]) -> None:
    """Raise SystemExit in those that do not end by themselves. One that is in C gets it when it returns."""
    for thread in _survivors(threads):
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
        )
    _survivors(threads)


def _survivors(threads: list[threading.Thread]) -> list[threading.Thread]:
    deadline = time.monotonic() + _ABORT_GRACE
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(deadline - time.monotonic())
    return [thread for thread in threads if thread.is_alive()]


def _collect(
    ranks: list[ThreadRank],
    endings: "queue.SimpleQueue[tuple[int, T, BaseException | None]]",
    aborts: list[BaseException],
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
        if any(error is each for each in aborts):
            break
    if errors:
        number = first_cause({number: type(error) for number, error in errors.items()})
        note_rank(errors[number], number, len(ranks))
        raise errors[number]
    return [results[number] for number in range(len(ranks))]
