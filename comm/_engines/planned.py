"""The engine that runs what the planners choose."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from collectives import topology as planning
from collectives.comm._base.buffer import Buffer, even_counts
from collectives.comm._base.counters import Counters
from collectives.comm._base.dtypes import FLOAT32, DType, ReduceOp

from .executor import Program, RunTransfers
from .interface import reduce_as, share_of
from .link_speed import LinkSpeed, with_long_messages

if TYPE_CHECKING:
    from collectives.topology import Plan, Topology

_SIGNIFICANT_BITS = 5  # of a length, when it is planned for


class PlannedEngine:
    def __init__(
        self,
        topology: "Topology",
        algorithm: str | None,
        rank: int,
        transfer: RunTransfers,
        counters: Counters,
        path: str,
        speed: LinkSpeed | None = None,
    ) -> None:
        self._topology, self._algorithm, self._rank = topology, algorithm, rank
        self._transfer, self._counters, self._path = transfer, counters, path
        self._speed = speed
        self._segment_bytes = int(os.environ.get("COLLECTIVES_SEGMENT_BYTES", 0)) or None
        self._plan_for = lru_cache(maxsize=256)(self._plan)
        self._prepare = lru_cache(maxsize=256)(self._choose)

    def all_reduce(self, source: Buffer, target: Buffer, op: ReduceOp) -> None:
        with self._timed(source):
            self._reduce("all_reduce", source, target, even_counts(source.count, self._topology.size), op)

    def reduce_scatter(self, source: Buffer, target: Buffer, counts: Sequence[int], op: ReduceOp) -> None:
        with self._timed(source):
            self._reduce("reduce_scatter", source, target, counts, op)

    def broadcast(self, buffer: Buffer, root: int) -> None:
        counts = even_counts(buffer.count, self._topology.size)
        with self._timed(buffer):
            self._program("broadcast", counts, buffer.dtype, root=root)[0].run(buffer, self._transfer)

    def all_gather(self, source: Buffer, target: Buffer, counts: Sequence[int]) -> None:
        share_of(target, counts, self._rank).assign(source)
        with self._timed(target):
            self._program("all_gather", counts, target.dtype)[0].run(target, self._transfer)

    def _timed(self, vector: Buffer) -> AbstractContextManager[None]:
        return self._speed.timing(vector.nbytes) if self._speed else nullcontext()

    def _reduce(self, call: str, source: Buffer, target: Buffer, counts: Sequence[int], op: ReduceOp) -> None:
        rounds = source.dtype.narrow and op not in (ReduceOp.MIN, ReduceOp.MAX)
        program, plan, dtype = self._program(call, counts, source.dtype, rounds=rounds)
        size = self._topology.size
        divides_early = op is ReduceOp.MEAN and plan.single_fold
        divisor = size if divides_early else 1
        if call == "reduce_scatter" and size > 1 and plan.single_fold and program.writes_only_own_share:
            return program.run(source, self._transfer, op, divisor, target)  # it needs no copy to work on

        def reduce(work: Buffer, op: ReduceOp) -> Buffer:
            program.run(work, self._transfer, op, divisor)
            return work if call == "all_reduce" else share_of(work, counts, self._rank)

        reduce_as(dtype, source, target, ReduceOp.SUM if divides_early else op, size, reduce)

    def _program(
        self, call: str, counts: Sequence[int], dtype: DType, root: int = 0, rounds: bool = False
    ) -> "tuple[Program, Plan, DType]":
        has_long_messages = self._speed is not None and self._speed.is_fast and not self._segment_bytes
        program, plan, dtype, seconds = self._prepare(
            call, tuple(counts), dtype, root, rounds, has_long_messages
        )
        self._counters.took(self._path, plan.algorithm, seconds)
        return program, plan, dtype

    def _choose(
        self,
        call: str,
        counts: tuple[int, ...],
        dtype: DType,
        root: int,
        rounds: bool,
        has_long_messages: bool,
    ) -> "tuple[Program, Plan, DType, float]":
        """Planning takes longer than many a call, so lengths that are nearly equal share a plan."""
        count = sum(counts)
        grain = 1 << max(count.bit_length() - _SIGNIFICANT_BITS, 0)
        rounded = -(-count // grain) * grain
        plan, dtype = self._plan_for(call, rounded, dtype, root, rounds, has_long_messages)
        seconds = plan.seconds * (count / rounded if count else 1)
        return Program(plan.schedule, self._rank, counts), plan, dtype, seconds

    def _plan(
        self, call: str, count: int, dtype: DType, root: int, rounds: bool, has_long_messages: bool
    ) -> "tuple[Plan, DType]":
        """A narrow float may round only once, so it travels as float32 unless a plan reduces it in one go."""
        topology, segment_bytes = self._topology, self._segment_bytes
        best = partial(planning.plan, topology, call, root=root, segment_bytes=segment_bytes)
        plan = best(count * dtype.itemsize, self._algorithm)
        if rounds and not plan.single_fold:
            wide = best(count * FLOAT32.itemsize, self._algorithm)
            narrow = planning.candidates(topology, call, plan.nbytes, segment_bytes=segment_bytes)
            direct = [p for p in narrow if p.single_fold and self._algorithm in (None, p.algorithm)]
            plan = min([*direct, wide], key=lambda p: p.seconds)
            dtype = FLOAT32 if plan is wide else dtype
        return with_long_messages(plan) if has_long_messages else plan, dtype
