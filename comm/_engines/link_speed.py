"""Whether the network is so fast that the hosts' CPUs are what limits it.

Plans send messages of about 1 MiB, which suits a link that is the limit. If the CPUs are, MPI moves messages
of 4 MiB a third faster. A topology does not tell which it is, so the first long calls are timed.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from time import perf_counter
from typing import TYPE_CHECKING

from collectives import topology as planning
from collectives.comm._base.gather import AllGather

if TYPE_CHECKING:
    from collectives.topology import Plan

_LONG_MESSAGE_BYTES = 4 << 20
_FAST_RATE = 6e8  # bytes of a call's vector in a second
_TRIES = 8  # the first calls also connect the ranks and touch new memory
_TOLERANCE = 1.15  # how much slower the cost model may expect long messages to be, as in a deep pipeline


class LinkSpeed:
    def __init__(self, all_gather: AllGather) -> None:
        self._all_gather, self._tries_left = all_gather, _TRIES
        self.is_fast = False  # alike on all ranks

    def timing(self, nbytes: int) -> AbstractContextManager[None]:
        """Collective: goes round a call on a vector of that size."""
        is_telling = nbytes >= _LONG_MESSAGE_BYTES and self._tries_left and not self.is_fast
        return self._time(nbytes) if is_telling else nullcontext()

    @contextmanager
    def _time(self, nbytes: int) -> Iterator[None]:
        start = perf_counter()
        yield
        was_fast = nbytes > _FAST_RATE * (perf_counter() - start)
        self.is_fast, self._tries_left = all(self._all_gather(b"fast" * was_fast)), self._tries_left - 1


def with_long_messages(plan: "Plan") -> "Plan":
    """The same variant, so that the arithmetic does not depend on a timing."""
    candidates = planning.candidates(
        plan.topology, plan.operation, plan.nbytes, root=plan.root, segment_bytes=_LONG_MESSAGE_BYTES
    )
    for other in candidates:
        if (other.algorithm, other.variant) == (plan.algorithm, plan.variant):
            return other if other.seconds < _TOLERANCE * plan.seconds else plan
    return plan
