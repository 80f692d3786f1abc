"""Runs one rank's steps of a schedule on a work buffer."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from collectives.comm._base.buffer import Buffer
from collectives.comm._base.dtypes import ReduceOp
from collectives.comm.protocol import Meanwhile, Transfers

if TYPE_CHECKING:
    from collectives.topology import Schedule

RunTransfers = Callable[[Transfers, Transfers, Meanwhile], None]


class Span(NamedTuple):
    """Elements [start, stop), to or from `peer`."""

    peer: int
    start: int
    stop: int


class Reduction(NamedTuple):
    """Elements [start, stop) become the reduction of `inputs`: offsets in scratch, or None for our own."""

    start: int
    stop: int
    inputs: list[int | None]


class Stage(NamedTuple):
    sends: list[Span]
    stores: list[tuple[Span, bool]]  # True: the span is in scratch, to be reduced
    reductions: list[Reduction]
    needs_reductions: bool  # it touches what the previous stage reduces, so the two cannot overlap


class Program:
    """A schedule in elements, for one rank and one set of block lengths."""

    def __init__(self, schedule: "Schedule", rank: int, counts: Sequence[int]) -> None:
        cuts, segments = [0, *accumulate(counts)], schedule.segments

        def element(chunk: int) -> int:
            block, piece = divmod(chunk, segments)
            return cuts[block] + (counts[block] * piece // segments if piece else 0)

        def span(peer: int, start: int, stop: int) -> Span:
            return Span(peer, element(start), element(stop))

        self._stages: list[Stage] = []
        self._scratch = 0
        for step in schedule.steps(rank):
            sends = [s for send in step.sends if (s := span(*send)).start < s.stop]
            recvs = [(s, recv.reduce) for recv in step.recvs if (s := span(*recv[:3])).start < s.stop]
            if sends or recvs:
                self._add_stage(rank, sends, recvs)
        self._share = Span(rank, cuts[rank], cuts[rank + 1])

    @cached_property
    def writes_only_own_share(self) -> bool:
        _, start, stop = self._share
        return all(
            all(aside for _, aside in stage.stores)
            and all(start <= each.start and each.stop <= stop for each in stage.reductions)
            for stage in self._stages
        )

    def _add_stage(self, rank: int, sends: list[Span], recvs: list[tuple[Span, bool]]) -> None:
        stores, used = [], 0
        offsets: dict[tuple[int, int], list[tuple[int, int | None]]] = {}
        for (peer, start, stop), reduce in recvs:
            if reduce:
                offsets.setdefault((start, stop), [(rank, None)]).append((peer, used))
                start, stop = used, used + stop - start
                used = stop
            stores.append((Span(peer, start, stop), reduce))
        reductions = [
            Reduction(start, stop, [offset for _, offset in sorted(inputs, key=lambda pair: pair[0])])
            for (start, stop), inputs in offsets.items()
        ]
        touched = sends + [span for span, in_scratch in stores if not in_scratch]
        previous = self._stages[-1].reductions if self._stages else []
        needs_reductions = any(
            s.start < each.stop and each.start < s.stop for s in touched for each in previous
        )
        self._stages.append(Stage(sends, stores, reductions, needs_reductions))
        self._scratch = max(self._scratch, used)

    def run(
        self,
        work: Buffer,
        transfer: RunTransfers,
        op: ReduceOp = ReduceOp.SUM,
        divisor: int = 1,
        share: Buffer | None = None,
    ) -> None:
        """A stage's reductions run while the next stage's transfers are in flight, wherever they may.

        If it reduces only this rank's share, and each element once, that may go to `share` and not to `work`.
        """
        results, offset = (share, self._share.start) if share else (work, 0)

        def reduce_all(reductions: list[Reduction], scratch: Buffer) -> None:
            for start, stop, places in reductions:
                own = work.slice(start, stop)
                inputs = [own if at is None else scratch.slice(at, at + own.count) for at in places]
                results.slice(start - offset, stop - offset).fold(inputs, op, divisor)

        scratches = [work.scratch(self._scratch) if self._scratch else work for _ in self._stages[:2]]
        pending: Meanwhile = None
        for number, (sends, stores, reductions, needs_reductions) in enumerate(self._stages):
            if pending and needs_reductions:
                pending()
                pending = None
            scratch = scratches[number % 2]
            transfer(
                [(peer, work.slice(start, stop)) for peer, start, stop in sends],
                [
                    (peer, (scratch if aside else work).slice(start, stop))
                    for (peer, start, stop), aside in stores
                ],
                pending,
            )
            pending = partial(reduce_all, reductions, scratch) if reductions else None
        if pending:
            pending()
