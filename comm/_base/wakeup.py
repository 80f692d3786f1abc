"""One thread wakes another, in a way that is safe from interrupts.

The standard library's ways are not. An exception from a signal handler can leave a `threading.Condition`
locked, and with it an `Event`, a `Queue` or a `Future`. A handler that outlasts the timeout of
`SimpleQueue.get` makes that wait for ever.
"""

import threading
from contextlib import suppress
from math import inf


class Wakeup:
    """It is set or clear. Any thread may set it, and the wait that finds it set clears it."""

    def __init__(self) -> None:
        self.count = 0  # changes each time it is set
        self._while_clear = threading.Lock()
        self._while_clear.acquire()

    def set(self) -> None:
        self.count += 1
        with suppress(RuntimeError):  # it was set already
            self._while_clear.release()

    def wait(self, seconds: float = inf) -> bool:
        """False if it is still clear after that time."""
        return self._while_clear.acquire(timeout=seconds if seconds < threading.TIMEOUT_MAX else -1)
