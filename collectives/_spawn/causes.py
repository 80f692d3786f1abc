"""Which of several ranks' errors to raise."""

import sys
from collections.abc import Mapping

from collectives.comm._api.base import ECHOES, DistributedError

GRACE = 1.0  # seconds that the remaining ranks get to report a better cause


def first_cause(kinds: Mapping[int, type[BaseException]]) -> int:
    """The rank of the first error that no other rank can have caused, or else of the most telling one.

    `kinds` has the class of each failed rank's error, in the order in which they failed.
    """

    def remoteness(rank: int) -> int:
        return next((place for place, echo in enumerate(ECHOES, 1) if issubclass(kinds[rank], echo)), 0)

    return min(kinds, key=remoteness)


def abort_error(call: str, text: str) -> DistributedError:
    """What `call` raises for a rank's `abort`. It shows the exception that this thread is handling."""
    error = DistributedError(f"{call}: {text}")
    error.__context__ = sys.exception()
    return error


def note_rank(error: BaseException, rank: int, size: int) -> None:
    error.add_note(f"(raised on rank {rank} of {size})")
