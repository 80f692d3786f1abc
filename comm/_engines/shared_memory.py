"""Memory shared by a host's ranks, and the engine that works in it.

Blocks come from `memfd_create` and peers open them through /proc, so they need no room in /dev/shm
and vanish with the last process that maps them.
"""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from collectives.comm._base.buffer import Buffer
from collectives.comm._base.counters import Counters
from collectives.comm._base.dtypes import OP_CODES, ReduceOp
from collectives.comm._base.errors import MismatchError, in_call
from collectives.comm._base.extension import HAVE_CORE, core
from collectives.comm._base.gather import AllGather, all_gather_or_raise
from collectives.comm._base.pool import POOL, Bytes
from collectives.comm._runtime.control_plane import ControlPlane
from collectives.comm._system.rank_info import RankTable, cache_bytes, is_oversubscribed
from collectives.comm._transport.interface import PACKET_BYTES, Transport
from collectives.comm._transport.routed import RoutedTransport

if TYPE_CHECKING:
    from collectives.comm._core import Segment

T = TypeVar("T")

SWITCHED_OFF = "COLLECTIVES_SHARED_MEMORY is 0"
NO_CORE = "the C core is not built (install a C compiler, then reinstall the package)"
_MAP_FIXED = 0x10  # Linux's; Python has no name for it
_CELL_BYTES = 4096  # the least of a slot that each peer gets
_QUEUE_BUDGET, _SHORTEST_PACKET_QUEUE, _SHORTEST_NOTE_QUEUE = 4 << 20, 1 << 16, 1 << 15


class SharingError(Exception):
    """Some ranks cannot share memory, and every rank raises this. `problem` is `SWITCHED_OFF`, `NO_CORE`,
    or what the system said."""

    def __init__(self, ranks: str, problem: str) -> None:
        super().__init__(f"on {ranks}, {problem}")
        self.problem = problem


def map_blocks(
    all_gather: AllGather, my_sizes: Sequence[int], owners: Sequence[int], map_file: Callable[[int, int], T]
) -> list[T]:
    """Collective: make a zeroed block of each of `my_sizes`, and map all the blocks of `owners`, in order,
    with `map_file(descriptor, nbytes)`."""
    with ExitStack() as stack:
        offer, problem = [], "" if HAVE_CORE else NO_CORE
        try:
            for nbytes in () if problem else my_sizes:
                descriptor = core.memfd_create()
                stack.callback(os.close, descriptor)
                os.ftruncate(descriptor, nbytes)
                offer.append((f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino, nbytes))
        except OSError as error:
            problem = str(error)
        offers = all_gather_or_raise(all_gather, offer, problem, SharingError)
        try:
            mappings = [_open(map_file, *block) for owner in owners for block in offers[owner]]
        except OSError as error:
            problem = str(error)
        all_gather_or_raise(all_gather, None, problem, SharingError)
    return mappings


def _open(map_file: Callable[[int, int], T], path: str, inode: int, nbytes: int) -> T:
    found = os.stat(path)
    if (found.st_ino, found.st_size) != (inode, nbytes):
        raise OSError("the ranks are in different process namespaces")
    with open(path, "r+b", buffering=0) as file:
        return map_file(file.fileno(), nbytes)


def map_as_bytes(descriptor: int, nbytes: int) -> Bytes:
    """The file as an array, which unmaps it when its last view goes.

    The file is laid over private memory. Python's `mmap` of the file itself would use up a descriptor for
    each array, and the system would agree to a size that it can never provide.
    """
    import ctypes
    import mmap

    memory = np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), np.uint8)
    address, c_mmap = memory.ctypes.data, ctypes.CDLL(None, use_errno=True).mmap
    c_mmap.restype = ctypes.c_void_p
    c_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    access, sharing = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if c_mmap(address, nbytes, access, sharing, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    POOL.account(memory, nbytes, "shared")
    return memory


def _reason_against() -> str:
    if os.environ.get("COLLECTIVES_SHARED_MEMORY") == "0":
        return SWITCHED_OFF
    return "" if HAVE_CORE else NO_CORE


def join_segments(control: ControlPlane, ranks: RankTable) -> "Segment | None":
    """Collective: give each host that has several ranks a segment and queues, or raise SharingError."""
    rank, group, transport = ranks.rank, ranks.neighbours, control.endpoint.transport
    assert isinstance(transport, RoutedTransport)
    oversubscribed = is_oversubscribed(ranks.core_share)
    # Two slots of ours and two of a peer's fit in the private cache. Ranks that take turns on a core
    # cannot keep it anyway, and gain more from fewer rounds.
    fitting = min(cache_bytes(2, 1 << 20) // (2 if oversubscribed else 4), 1 << 19)
    mine = (
        int(os.environ.get("COLLECTIVES_SLOT_BYTES", 0)) or fitting,
        oversubscribed,
        os.environ.get("COLLECTIVES_SINGLE_COPY") != "0",
    )
    views = all_gather_or_raise(control.all_gather, mine, _reason_against(), SharingError)
    slot_sizes, crowding, pulling = zip(*(views[peer] for peer in group), strict=True)
    size, local_rank, process = len(group), group.index(rank), os.getpid() if all(pulling) else 0
    slot_bytes, oversubscribed = max(min(slot_sizes), _CELL_BYTES * size), any(crowding)
    capacities = _queue_capacities(size, slot_bytes)

    owners = group[:1] if size > 1 else []
    sizes = [core.segment_bytes(size, slot_bytes), core.queue_bytes(size, capacities)]
    blocks = map_blocks(control.all_gather, sizes if rank in owners else [], owners, core.Mapping)
    segment = None
    if size > 1:
        slots, rings = blocks
        segment = core.Segment(
            *(slots, local_rank, size, control),
            slot_bytes=slot_bytes,
            # Adding all slots saves a round, but has every rank read everything. When ranks outnumber
            # cores, a round costs a context switch for each.
            one_round_bytes=slot_bytes // (8 if oversubscribed else 16) // size,
            uncached_bytes=max(cache_bytes(3, 32 << 20) // size, 16 * slot_bytes),
            pull_bytes=2 * slot_bytes,
            process=process,
            # Waits that include a network round trip are not worth spinning for.
            spins=16 if len(ranks.hosts) > 1 else spins_for(oversubscribed),
            oversubscribed=oversubscribed,
        )
        network = transport.network
        transport.listen(
            core.Queues(
                rings, capacities, group, local_rank, ranks.size, process, network.isend, network.irecv
            )
        )
    control.all_gather(b"")  # until all ranks listen, the notice of a failure must go over the network
    if segment:
        transport.route(group)
    control.regroup(ranks.hosts, segment)
    return segment


def spins_for(oversubscribed: bool) -> int:
    """How often to look at shared memory before giving way. A spin is about 25 ns."""
    return 250 if oversubscribed else 4000


def _queue_capacities(size: int, slot_bytes: int) -> tuple[int, int]:
    """Those of a pair's packet queue and note queue. A rank's queues have a budget, which they divide."""
    share = max(min(_QUEUE_BUDGET // max(size - 1, 1), PACKET_BYTES, 16 * slot_bytes), _SHORTEST_PACKET_QUEUE)
    packets = 1 << (share.bit_length() - 1)
    return packets, max(packets // 4, _SHORTEST_NOTE_QUEUE)


def warn_of_fallback(error: SharingError, transport: Transport) -> None:
    if error.problem != SWITCHED_OFF:
        network = transport.network_name.upper()
        text = f"collectives: without shared memory, data goes through {network}, which is slower: {error}"
        warnings.warn(text, RuntimeWarning, stacklevel=1)


class SegmentEngine:
    """The all-to-all algorithm, for ranks that are all in one segment."""

    def __init__(self, segment: "Segment", counters: Counters) -> None:
        self._segment, self._counters = segment, counters

    def all_reduce(self, source: Buffer, target: Buffer, op: ReduceOp) -> None:
        self._exchange("all_reduce", source, target, [source.count], op)

    def broadcast(self, buffer: Buffer, root: int) -> None:
        self._exchange("broadcast", buffer, buffer, [buffer.count], sender=root)

    def reduce_scatter(self, source: Buffer, target: Buffer, counts: Sequence[int], op: ReduceOp) -> None:
        cuts = [start * source.dtype.itemsize for start in accumulate(counts, initial=0)]
        self._exchange("reduce_scatter", source, target, counts, op, cuts=cuts)

    def all_gather(self, source: Buffer, target: Buffer, counts: Sequence[int]) -> None:
        self._exchange("all_gather", source, target, counts)

    def _exchange(
        self,
        call: str,
        source: Buffer,
        target: Buffer,
        counts: Sequence[int],
        op: ReduceOp | None = None,
        sender: int = -1,
        cuts: list[int] | None = None,
    ) -> None:
        self._counters.took("shared_memory", "all_to_all")
        pattern = sender, source.dtype.id, OP_CODES[op] if op else -1
        fingerprint = hash((*pattern, *counts)) | 1  # a tuple of integers hashes alike in every process
        if not self._segment.exchange(fingerprint, source.owner, target.owner, *pattern, cuts):
            raise in_call(call, MismatchError("ranks passed different buffers to the communicator"))
