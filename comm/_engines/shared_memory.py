"""Memory shared by a host's ranks, and the engine that works in it.

Blocks come from `memfd_create` and peers open them through /proc, so they need no room in /dev/shm
and vanish with the last process that maps them.
"""

import os
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import TYPE_CHECKING

from collectives.comm._base.buffer import Buffer
from collectives.comm._base.counters import Counters
from collectives.comm._base.dtypes import OP_CODES, ReduceOp
from collectives.comm._base.errors import MismatchError, in_call
from collectives.comm._base.extension import CORE_CALLS, HAVE_CORE, core
from collectives.comm._base.gather import AllGather, all_gather_or_raise
from collectives.comm._runtime.control_plane import ControlPlane
from collectives.comm._system.rank_info import RankTable, cache_bytes, is_oversubscribed

if TYPE_CHECKING:
    from collectives.comm._core import Mapping, Segment

SWITCHED_OFF = "COLLECTIVES_SHARED_MEMORY is 0"
NO_CORE = "the C core is not built (install a C compiler, then reinstall the package)"
_ALL_REDUCE, _BROADCAST, _REDUCE_SCATTER, _ALL_GATHER = range(4)
_CELL_BYTES = 4096  # the least of a slot that each peer gets


class SharingError(Exception):
    """Some ranks cannot share memory, and every rank raises this. `problem` is `SWITCHED_OFF`, `NO_CORE`,
    or what the system said."""

    def __init__(self, ranks: str, problem: str) -> None:
        super().__init__(f"on {ranks}, {problem}")
        self.problem = problem


def map_blocks(all_gather: AllGather, my_bytes: int, owners: Sequence[int]) -> "list[Mapping]":
    """Collective: make a zeroed block of `my_bytes` (if not 0), and map the blocks of `owners`."""
    with ExitStack() as stack:
        offer, problem = None, ""
        try:
            if my_bytes:
                descriptor = core.memfd_create()
                stack.callback(os.close, descriptor)
                os.ftruncate(descriptor, my_bytes)
                offer = f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino, my_bytes
        except OSError as error:
            problem = str(error)
        offers = all_gather_or_raise(all_gather, offer, problem, SharingError)
        try:
            mappings = [_open(*offers[owner]) for owner in owners]
        except OSError as error:
            problem = str(error)
        all_gather_or_raise(all_gather, None, problem, SharingError)
    return mappings


def _open(path: str, inode: int, nbytes: int) -> "Mapping":
    found = os.stat(path)
    if (found.st_ino, found.st_size) != (inode, nbytes):
        raise OSError("the ranks are in different process namespaces")
    with open(path, "r+b", buffering=0) as file:
        return core.Mapping(file.fileno(), nbytes)


def _reason_against() -> str:
    if os.environ.get("COLLECTIVES_SHARED_MEMORY") == "0":
        return SWITCHED_OFF
    return "" if HAVE_CORE else NO_CORE


def join_segments(control: ControlPlane, ranks: RankTable) -> "Segment | None":
    """Collective: give each host that has several ranks a segment, or raise SharingError."""
    rank, group, hosts = ranks.rank, ranks.neighbours, ranks.hosts
    oversubscribed = is_oversubscribed(ranks.core_share)
    private, shared = cache_bytes(2, 1 << 20), cache_bytes(3, 32 << 20)
    # Two slots of ours and two of a peer's fit in the private cache. Ranks that take turns on a core
    # cannot keep it anyway, and gain more from fewer rounds.
    fitting = min(private // (2 if oversubscribed else 4), 1 << 19)
    slot_bytes = int(os.environ.get("COLLECTIVES_SLOT_BYTES", 0)) or fitting
    views = all_gather_or_raise(
        control.all_gather, (slot_bytes, oversubscribed), _reason_against(), SharingError
    )
    slot_bytes = max(min(views[peer][0] for peer in group), _CELL_BYTES * len(group))
    oversubscribed = any(views[peer][1] for peer in group)

    owns = len(group) > 1 and rank == group[0]
    nbytes = core.segment_bytes(len(group), slot_bytes) if owns else 0
    mappings = map_blocks(control.all_gather, nbytes, group[:1] if len(group) > 1 else [])
    # Adding all slots saves a round, but has every rank read everything. When ranks outnumber cores,
    # a round costs a context switch for each.
    one_round_bytes = slot_bytes // (8 if oversubscribed else 16) // len(group)
    uncached_bytes = max(shared // len(group), 16 * slot_bytes)
    # A spin is about 25 ns. Waits that include a network round trip are not worth spinning for.
    spins = 16 if len(hosts) > 1 else 250 if oversubscribed else 4000
    segment = None
    if mappings:
        sizes = slot_bytes, one_round_bytes, uncached_bytes
        segment = core.Segment(
            mappings[0], group.index(rank), len(group), *sizes, spins, oversubscribed, control
        )
    control.regroup(hosts, segment)
    return segment


def warn_of_fallback(error: SharingError) -> None:
    if error.problem != SWITCHED_OFF:
        text = f"collectives: without shared memory, data goes through MPI, which is slower: {error}"
        warnings.warn(text, RuntimeWarning, stacklevel=1)


class SegmentEngine:
    """The all-to-all algorithm, for ranks that are all in one segment."""

    def __init__(self, segment: "Segment", counters: Counters) -> None:
        self._segment, self._counters = segment, counters

    def all_reduce(self, source: Buffer, target: Buffer, op: ReduceOp) -> None:
        self._run(_ALL_REDUCE, source, target, op)

    def broadcast(self, buffer: Buffer, root: int) -> None:
        self._run(_BROADCAST, buffer, buffer, root=root)

    def reduce_scatter(self, source: Buffer, target: Buffer, counts: Sequence[int], op: ReduceOp) -> None:
        self._run(_REDUCE_SCATTER, source, target, op, counts=counts)

    def all_gather(self, source: Buffer, target: Buffer, counts: Sequence[int]) -> None:
        self._run(_ALL_GATHER, source, target, counts=counts)

    def _run(
        self,
        call: int,
        source: Buffer,
        target: Buffer,
        op: ReduceOp = ReduceOp.SUM,
        root: int = 0,
        counts: Sequence[int] = (),
    ) -> None:
        self._counters.took("shared_memory", "all_to_all")
        dtype = source.dtype
        offsets = [start * dtype.itemsize for start in accumulate(counts, initial=0)] if counts else None
        if not self._segment.run(call, source.owner, target.owner, dtype.id, OP_CODES[op], root, offsets):
            raise in_call(
                CORE_CALLS[call], MismatchError("ranks passed different buffers to the communicator")
            )
