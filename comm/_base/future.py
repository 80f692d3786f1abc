"""The outcome of work that another thread runs, and waiting for it.

`concurrent.futures` would do, if it were safe from interrupts: see `wakeup.py`.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from typing import Any, Generic, TypeVar

from .wakeup import Wakeup

T = TypeVar("T")


class Future(Generic[T]):
    """It is pending until one thread has called `run`, and then done. Any thread may wait for it."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work: Callable[[], T] | None = work  # None once it is done
        self._result: T
        self._error: BaseException | None = None
        self._callbacks: list[Callable[[Future[T]], object]] = []  # whoever takes one out calls it

    def run(self) -> None:
        assert self._work
        try:
            self._result = self._work()
        except BaseException as error:
            self._error = error
        self._work = None
        with suppress(IndexError):
            while True:
                self._callbacks.pop()(self)

    def done(self) -> bool:
        return self._work is None

    def exception(self) -> BaseException | None:
        """Wait, and return the work's error, if it raised one."""
        if self._work:
            wait_for_any([self])
        return self._error

    def result(self) -> T:
        if (error := self.exception()) is not None:
            raise error
        return self._result

    def add_done_callback(self, callback: "Callable[[Future[T]], object]") -> None:
        """`callback` must not raise. Other threads may see that the future is done before it is called."""
        self._callbacks.append(callback)
        if self.done() and self._remove_callback(callback):
            callback(self)

    def _remove_callback(self, callback: "Callable[[Future[T]], object]") -> bool:
        try:
            self._callbacks.remove(callback)
        except ValueError:
            return False
        return True


def wait_for_any(futures: Sequence[Future[Any]], seconds: float = inf) -> bool:
    """False if none of them is done after that time."""
    wakeup = Wakeup()

    def wake(future: Future[Any]) -> None:
        wakeup.set()

    try:
        for future in futures:
            future.add_done_callback(wake)
        return wakeup.wait(seconds)
    finally:
        for future in futures:
            future._remove_callback(wake)
