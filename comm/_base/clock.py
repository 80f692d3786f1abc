"""The clock of every deadline."""

import os
from collections.abc import Callable
from time import monotonic

#: The seconds after which a wait for other ranks warns.
WARN_AFTER = float(os.environ.get("COLLECTIVES_WARN_AFTER", 60))

_LONGEST_GAP = 0.1  # seconds


class RunningClock:
    """Counts the seconds in which this process was running, for code that reads it often.

    A long gap between two readings means that the process was stopped, and counts as a short one.
    """

    __slots__ = ("_last", "_seconds", "_source")

    def __init__(self, source: Callable[[], float] = monotonic) -> None:
        self._source, self._last, self._seconds = source, source(), 0.0

    def read(self, slept: float = 0) -> float:
        """The seconds since it was made. `slept` is how long the caller chose to be away."""
        last, self._last = self._last, self._source()
        self._seconds += min(self._last - last, slept + _LONGEST_GAP)
        return self._seconds
