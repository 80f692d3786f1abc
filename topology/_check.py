"""Proves a schedule by running it on symbols, as an executor whose sends wait for their receives would.

A value is a fold tree over ranks' contributions. Equal trees give equal bits, whatever the arithmetic.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import pairwise
from typing import Protocol

from ._errors import UsageError
from ._links import integer
from ._model import Topology
from ._plan import OPERATIONS
from ._quoting import quote
from ._schedule import Send, Step

_NOTHING = -1


class _Steps(Protocol):
    size: int
    segments: int

    def steps(self, rank: int) -> Sequence[Step]: ...


def check(schedule: _Steps, topology: Topology, operation: str, *, root: int = 0) -> None:
    """Raise `UsageError`, naming the first fault, unless the schedule is right.

    Right means: it uses only links that exist, cannot deadlock, has no races within a step, delivers each
    contribution exactly once, and gives all ranks results that were folded in the same order.
    """
    if operation not in OPERATIONS:
        raise UsageError(f"operation must be one of {', '.join(OPERATIONS)}, not {quote(operation)}.")
    if schedule.size != topology.size:
        raise UsageError(f"the schedule is for {schedule.size} ranks, the topology for {topology.size}.")
    root = integer(root, "root", 0, topology.size - 1)
    programs = [schedule.steps(rank) for rank in range(schedule.size)]
    for rank, steps in enumerate(programs):
        for index, step in enumerate(steps):
            _check_step(step, rank, f"rank {rank}, step {index}", schedule.size * schedule.segments, topology)
    machine = _Machine(programs, schedule.segments, operation, root)
    machine.run()
    machine.check_results()


def _check_step(step: Step, rank: int, where: str, chunks: int, topology: Topology) -> None:
    for peer, start, stop in (message[:3] for message in (*step.sends, *step.recvs)):
        if not (0 <= start < stop <= chunks and 0 <= peer < topology.size):
            raise UsageError(f"{where}: rank {peer} or chunks [{start}, {stop}) are out of range.")
    for send in step.sends:
        if not topology.bandwidth(rank, send.peer):
            raise UsageError(f"{where}: there is no link to rank {send.peer}.")
    copies = [(recv.start, recv.stop) for recv in step.recvs if not recv.reduce]
    folds = {(recv.start, recv.stop) for recv in step.recvs if recv.reduce}
    for first, second in pairwise(sorted([*copies, *folds])):
        if second[0] < first[1]:
            raise UsageError(f"{where}: the received ranges {first} and {second} overlap.")
    for start, stop in copies:
        if any(send.start < stop and start < send.stop for send in step.sends):
            raise UsageError(f"{where}: chunks [{start}, {stop}) are overwritten while they are sent.")


class _Machine:
    """All ranks' vectors. A value below `size` is that rank's contribution; later ones are folds."""

    def __init__(self, programs: list[Sequence[Step]], segments: int, operation: str, root: int) -> None:
        self.programs, self.segments, self.operation, self.root = programs, segments, operation, root
        self.size = size = len(programs)
        self.contributors = [1 << rank for rank in range(size)]  # by value, as bit sets
        self.folds: dict[tuple[int, ...], int] = {}
        self.vectors = [
            [rank if self._wanted(chunk) >> rank & 1 else _NOTHING for chunk in range(size * segments)]
            for rank in range(size)
        ]
        self.position = [0] * size
        self.sent: defaultdict[tuple[int, int], deque[tuple[Send, list[int]]]] = defaultdict(deque)
        self.unmatched = [0] * size  # messages of each rank's current step
        self.awaited: defaultdict[tuple[int, int], deque[int]] = defaultdict(deque)
        self.arrived: list[dict[int, list[int]]] = [{} for _ in range(size)]

    def _wanted(self, chunk: int) -> int:
        """The ranks whose contributions make up a chunk of the result."""
        if self.operation == "broadcast":
            return 1 << self.root
        return 1 << chunk // self.segments if self.operation == "all_gather" else (1 << self.size) - 1

    def run(self) -> None:
        ready = deque(range(self.size))
        while ready:
            rank = ready.popleft()
            if self.position[rank] < len(self.programs[rank]):
                for done in self._post(rank):
                    self._finish(done)
                    ready.append(done)
        stuck = [rank for rank in range(self.size) if self.position[rank] < len(self.programs[rank])]
        if stuck:
            raise UsageError(f"deadlock: rank {stuck[0]} never finishes step {self.position[stuck[0]]}.")

    def _step(self, rank: int) -> Step:
        return self.programs[rank][self.position[rank]]

    def _post(self, rank: int) -> list[int]:
        """Post a rank's step. Returns the ranks whose steps are now complete."""
        sends, recvs = self._step(rank)
        self.unmatched[rank] = len(sends) + len(recvs)
        for send in sends:
            values = self.vectors[rank][send.start : send.stop]
            if _NOTHING in values:
                raise UsageError(f"rank {rank} sends chunks [{send.start}, {send.stop}) before it has them.")
            self.sent[rank, send.peer].append((send, values))
        for index, recv in enumerate(recvs):
            self.awaited[recv.peer, rank].append(index)
        touched = {rank}
        for pair in [(rank, send.peer) for send in sends] + [(recv.peer, rank) for recv in recvs]:
            source, target = pair
            while self.sent[pair] and self.awaited[pair]:
                (send, values), index = self.sent[pair].popleft(), self.awaited[pair].popleft()
                recv = self._step(target).recvs[index]
                if (send.start, send.stop) != (recv.start, recv.stop):
                    raise UsageError(f"rank {source}'s {send} does not match rank {target}'s {recv}.")
                self.arrived[target][index] = values
                self.unmatched[source] -= 1
                self.unmatched[target] -= 1
                touched.update(pair)
        return [member for member in sorted(touched) if not self.unmatched[member]]

    def _finish(self, rank: int) -> None:
        vector = self.vectors[rank]
        operands: dict[tuple[int, int], list[tuple[int, list[int]]]] = {}
        for index, (peer, start, stop, reduce) in enumerate(self._step(rank).recvs):
            values = self.arrived[rank].pop(index)
            if reduce:
                operands.setdefault((start, stop), [(rank, vector[start:stop])]).append((peer, values))
            else:
                vector[start:stop] = values
        for (start, stop), terms in operands.items():
            columns = zip(*(values for _, values in sorted(terms)), strict=True)
            vector[start:stop] = [self.folds.get(column) or self._fold(column, rank) for column in columns]
        self.position[rank] += 1

    def _fold(self, values: tuple[int, ...], rank: int) -> int:
        union = 0
        for value in values:
            if value == _NOTHING:
                raise UsageError(f"rank {rank} reduces into chunks that it does not have.")
            if twice := union & self.contributors[value]:
                raise UsageError(
                    f"rank {rank} counts the contribution of rank {twice.bit_length() - 1} twice."
                )
            union |= self.contributors[value]
        self.folds[values] = len(self.contributors)
        self.contributors.append(union)
        return self.folds[values]

    def check_results(self) -> None:
        for chunk in range(self.size * self.segments):
            holders = [chunk // self.segments] if self.operation == "reduce_scatter" else range(self.size)
            wanted, first = self._wanted(chunk), self.vectors[holders[0]][chunk]
            for rank in holders:
                value = self.vectors[rank][chunk]
                if lacking := wanted & ~(0 if value == _NOTHING else self.contributors[value]):
                    other = lacking.bit_length() - 1
                    raise UsageError(f"chunk {chunk} on rank {rank} lacks the contribution of rank {other}.")
                if value != first:
                    raise UsageError(f"chunk {chunk} is folded in different orders on ranks 0 and {rank}.")
