"""The bulk collectives of GPU buffers: NCCL's own wherever it has the arithmetic, and plans elsewhere."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from collectives.comm._base.buffer import Buffer
from collectives.comm._base.counters import Counters
from collectives.comm._base.dtypes import DTYPES, FLOAT32, DType, ReduceOp
from collectives.comm._cuda.buffer import GpuBuffer, pinned_buffer
from collectives.comm._engines.interface import Direct, Engine, reduce_as, share_of
from collectives.comm._group.patterns import Pattern
from collectives.comm.protocol import Meanwhile, Transfers

from .watchdog import Call, Watchdog

# From nccl.h.
BYTES = 1
_TYPE_NAMES = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16"
_TYPES = {DTYPES[name]: code for code, name in enumerate(_TYPE_NAMES.split())} | {DTYPES["bool"]: BYTES}
_OPS = {ReduceOp.SUM: 0, ReduceOp.MEAN: 0, ReduceOp.PROD: 1, ReduceOp.MAX: 2, ReduceOp.MIN: 3}

_PLANNED, _ON_HOST = "planned", "on the host"


@cache
def _method(dtype: DType, op: ReduceOp, algorithm: str | None) -> DType | str:
    """The dtype in which NCCL does this reduction, or who does it instead."""
    if dtype.name.startswith("float8"):  # NCCL needs compute capability 9.0, and CuPy has no kernels
        return _ON_HOST
    if algorithm not in (None, "native") or (dtype.kind == "complex" and op is ReduceOp.PROD):
        return _PLANNED
    if algorithm is None and dtype.kind == "float" and op in (ReduceOp.MIN, ReduceOp.MAX):
        return _PLANNED  # NCCL's may drop NaN
    if dtype.name == "float16" and op is ReduceOp.MEAN:  # the sum could overflow where the mean does not
        return FLOAT32
    return DTYPES["int32"] if dtype.name.endswith("int16") else dtype


def transfer(watchdog: Watchdog, sends: Transfers, recvs: Transfers, meanwhile: Meanwhile = None) -> None:
    """One group, so that all the transfers move together. Empty ones are skipped at both ends."""
    buffers: list[Any] = []
    calls: list[Call] = []
    for method, transfers in ((watchdog.nccl.recv, recvs), (watchdog.nccl.send, sends)):
        for peer, buffer in transfers:
            if buffer.count:
                buffers.append(buffer)
                calls.append((method, (buffer.address, buffer.nbytes, BYTES, peer)))
    if calls:
        watchdog.run(buffers, calls)
    if meanwhile:
        meanwhile()


class NCCLEngine:
    """Its buffers are all `GpuBuffer`s. `planned` and `host` are the engines that it hands work to."""

    def __init__(
        self,
        watchdog: Watchdog,
        rank: int,
        size: int,
        algorithm: str | None,
        counters: Counters,
        planned: Engine,
        host: Engine,
    ) -> None:
        self._watchdog, self._nccl, self._rank, self._size = watchdog, watchdog.nccl, rank, size
        self._algorithm, self._counters = algorithm, counters
        self._native = algorithm in (None, "native")
        self._planned, self._host = planned, host

    def direct(self, name: str, pattern: Pattern) -> Direct | None:
        """The exchange as one call of NCCL's, if it is no more than that. The fast path repeats it."""
        dtype, op, sender, _, is_cut, _ = pattern
        assert dtype
        if op:
            if op is ReduceOp.MEAN or dtype.kind == "complex" or _method(dtype, op, None) is not dtype:
                return None
            method = self._nccl.reduceScatter if is_cut else self._nccl.allReduce
            unit, rest = 1, [_TYPES[dtype], _OPS[op]]
        elif sender is not None:
            method, unit, rest = self._nccl.broadcast, dtype.itemsize, [BYTES, sender]
        elif not is_cut:
            method, unit, rest = self._nccl.allGather, dtype.itemsize, [BYTES]
        else:
            return None
        paths, enqueue = self._counters.paths, self._watchdog.enqueue

        def run(source: Any, target: Any) -> None:
            paths["nccl"] += 1
            count = unit * (target.count if is_cut else source.count)
            enqueue(name, target.device_stream, method, (source.pointer, target.pointer, count, *rest))

        return run

    def all_reduce(self, source: Any, target: Any, op: ReduceOp) -> None:
        method = _method(source.dtype, op, self._algorithm)
        if method is source.dtype:
            self._all_reduce(source, target, op)
        elif isinstance(method, DType):
            reduce_as(method, source, target, op, self._size, lambda w, op: self._all_reduce(w, w, op))
        elif method is _PLANNED:
            self._planned.all_reduce(source, target, op)
        else:
            staged = source.to_host()
            self._host.all_reduce(staged, staged, op)
            target.assign(staged)

    def _all_reduce(self, source: Any, target: Any, op: ReduceOp) -> Buffer:
        self._counters.took("nccl", "native")
        if source.dtype.kind == "complex":
            source, target = source.as_real(), target.as_real()
        if source.count:
            arguments = source.pointer, target.pointer, source.count, _TYPES[source.dtype], _OPS[op]
            self._watchdog.run((target, source), ((self._nccl.allReduce, arguments),))
        return self._divided(target) if op is ReduceOp.MEAN else target

    def reduce_scatter(self, source: Any, target: Any, counts: Sequence[int], op: ReduceOp) -> None:
        def in_place(work: Buffer, op: ReduceOp) -> Buffer:
            return self._reduce_scatter(work, share_of(work, counts, self._rank), counts, op)

        method = _method(source.dtype, op, self._algorithm)
        if method is source.dtype:
            self._reduce_scatter(source, target, counts, op)
        elif isinstance(method, DType):
            reduce_as(method, source, target, op, self._size, in_place)
        elif method is _PLANNED:
            self._planned.reduce_scatter(source, target, counts, op)
        else:
            result = pinned_buffer(target.count, target.dtype, target.device_stream)
            self._host.reduce_scatter(source.to_host(), result, counts, op)
            target.assign(result)

    def _reduce_scatter(self, source: Any, target: Any, counts: Sequence[int], op: ReduceOp) -> Buffer:
        self._counters.took("nccl", "native")
        result: GpuBuffer = target.as_real()
        how = _TYPES[result.dtype], _OPS[op]
        calls: list[Call] = []
        if len(set(counts)) == 1:
            calls.append((self._nccl.reduceScatter, (source.pointer, result.pointer, result.count, *how)))
        else:
            for root, part in _parts(source, counts):
                into = result.pointer if root == self._rank else part.pointer  # only the root's is written
                calls.append((self._nccl.reduce, (part.pointer, into, part.as_real().count, *how, root)))
        if source.count:
            self._watchdog.run((target, source), calls)
        return self._divided(result) if op is ReduceOp.MEAN else result

    def _divided(self, total: GpuBuffer) -> Buffer:
        """NCCL's own mean multiplies every input by a rounded 1/n, so the mean of equals is not exact."""
        total.fold([total], ReduceOp.MEAN, self._size)
        return total

    def broadcast(self, buffer: Any, root: int) -> None:
        if not self._native:
            return self._planned.broadcast(buffer, root)
        self._counters.took("nccl", "native")
        if buffer.count:
            arguments = buffer.pointer, buffer.pointer, buffer.nbytes, BYTES, root
            self._watchdog.run((buffer,), ((self._nccl.broadcast, arguments),))

    def all_gather(self, source: Any, target: Any, counts: Sequence[int]) -> None:
        if not self._native:
            return self._planned.all_gather(source, target, counts)
        self._counters.took("nccl", "native")
        calls: list[Call] = []
        if len(set(counts)) == 1:
            calls.append((self._nccl.allGather, (source.pointer, target.pointer, source.nbytes, BYTES)))
        else:
            for root, part in _parts(target, counts):
                mine = source.pointer if root == self._rank else part.pointer  # only the root's is read
                calls.append((self._nccl.broadcast, (mine, part.pointer, part.nbytes, BYTES, root)))
        if target.count:
            self._watchdog.run((target, source), calls)


def _parts(whole: GpuBuffer, counts: Sequence[int]) -> list[tuple[int, GpuBuffer]]:
    """The ranks whose parts are not empty, with those parts."""
    parts, start = [], 0
    for rank, count in enumerate(counts):
        if count:
            parts.append((rank, whole.slice(start, start := start + count)))
    return parts
