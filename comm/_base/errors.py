"""The errors of communication, and the way their messages name a set of ranks."""

from collections.abc import Iterable
from itertools import groupby

from collectives.topology._errors import DistributedError as DistributedError
from collectives.topology._errors import UsageError as UsageError


class MismatchError(DistributedError):
    """Ranks disagree about a call. Tensors are untouched and the communicator still works."""

    __module__ = "collectives"


class CollectiveTimeoutError(DistributedError, TimeoutError):
    """The deadline passed. `missing_ranks` lists the ranks that never came."""

    __module__ = "collectives"

    def __init__(self, message: str, missing_ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing_ranks = sorted(missing_ranks)


class PeerLostError(DistributedError):
    """A rank that this call needs has exited, closed the communicator or given up on it."""

    __module__ = "collectives"


class BackendUnavailableError(DistributedError):
    """A named back end or device runtime cannot start."""

    __module__ = "collectives"


class LaunchError(DistributedError):
    """A launcher started several processes, but this one cannot join the others."""

    __module__ = "collectives"


def name_ranks(ranks: Iterable[int]) -> str:
    """Format ranks as "rank 3", "ranks 1, 2" or "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    words: list[str] = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        words += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    return f"rank{'s' * (len(ordered) != 1)} {', '.join(words)}"
