"""The errors of background calls that nobody has waited for. None of them may go unseen.

A communicator's `sync` or `close` raises them. Those that are left at exit are printed, and fail the process.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from .last_words import AfterAtexit, announce, flush_output

T = TypeVar("T")


class UntakenErrors:
    """Those of one communicator, oldest first. Any thread may add or take one."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self._ignored = False

    def add(self, error: BaseException) -> None:
        if not self._ignored:
            _errors[id(error)] = self, error
            _watch_exit(os.getpid())

    def watch(self, function: Callable[..., T], *args: Any) -> T:
        """Return `function(*args)`, and add the error that it raises."""
        try:
            return function(*args)
        except BaseException as error:
            self.add(error)
            raise

    def raise_oldest(self) -> None:
        """Take them all, and raise the first."""
        if errors := self._take_all():
            more = f", and neither did anyone for {len(errors) - 1} more that failed" * (len(errors) > 1)
            errors[0].add_note(f"This is the error of a background call. Nobody waited for it{more}.")
            raise errors[0]

    def ignore(self) -> None:
        """Drop them, and all that follow. That is for when the user has an error that caused them."""
        self._ignored = True
        self._take_all()

    def _take_all(self) -> list[BaseException]:
        errors = [error for owner, error in _errors.copy().values() if owner is self]
        for error in errors:
            take(error)
        return errors


_errors: dict[int, tuple[UntakenErrors, BaseException]] = {}
os.register_at_fork(after_in_child=_errors.clear)


def take(error: BaseException) -> None:
    """Note that the user has been given the error."""
    _errors.pop(id(error), None)


def report() -> str:
    """What to print at exit, or "" if every error has been taken."""
    if not _errors:
        return ""
    from traceback import format_exception_only

    _, oldest = next(iter(_errors.values()))
    text = "".join(format_exception_only(oldest))
    return f"a background call failed, and nobody waited for it; ending the job\n{text}"


@cache
def _watch_exit(pid: int) -> None:
    AfterAtexit(_fail_the_process)


def _fail_the_process(really: bool) -> None:
    if really and (text := report()):
        owner, _ = next(iter(_errors.values()))
        announce(owner.rank, text)
        flush_output()
        os._exit(1)
