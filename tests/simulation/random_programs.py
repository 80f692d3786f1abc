"""Writes a random program for each rank of a job.

The calls are drawn in one order for the whole job, and a call waits only for earlier ones, so the programs
cannot deadlock. A receive may find that a wildcard has taken its message. It then times out, which is fine.
"""

from collections import defaultdict
from itertools import count
from random import Random

from small_limits import EAGER, PIECE

from collectives.comm._base.arguments import LAST_TAG

OWN_TAG = LAST_TAG + 1  # one of the package's, which "any tag" leaves out
_TAGS = [0, 0, 0, 1, 1, LAST_TAG, OWN_TAG]
_SIZES = [0, 4, EAGER, EAGER + 4, EAGER + 4, PIECE, PIECE + 4, 3 * PIECE]


class Programs:
    """`calls[rank]` lists tuples of a `Player`'s method, a communicator's index and further arguments."""

    def __init__(self, seed):
        self._random = random = Random(f"programs {seed}")
        self.size = random.choice([2, 2, 3, 3, 4])
        self.groups = [range(self.size), random.sample(range(self.size), random.randint(2, self.size))]
        self.payload_tags = random.choice([1, 2, None])
        self.buffer_limit = random.choice([1, 2 * PIECE, None, None, None])
        self.calls = [[] for _ in range(self.size)]
        self.addressed = defaultdict(list)  # each message's number, source and tag, by communicator and dest
        self._numbers = count()
        self._unreceived = []
        self._route = self._any_route()
        writers = [self._send, self._receive, self._post, self._wait, self._look, self._step, self._compute]
        moves = random.choices(writers, [10, 6, 2, 2, 1, 1.5, 1.5], k=random.randint(6, 24))
        for _ in range(random.choice([0, 0, 1, 1, 2])):
            fault = random.choice([self._fault, self._fault, self._cut_short])
            moves.insert(random.randint(len(moves) // 3, len(moves)), fault)
        for move in moves:
            move()
        self._finish()

    def _add(self, name, index, rank, *arguments):
        self.calls[self.groups[index][rank]].append((name, index, *arguments))

    def _any_route(self):
        index = self._random.randrange(len(self.groups))
        source, dest = self._random.sample(range(len(self.groups[index])), 2)
        return index, source, source if self._random.random() < 0.05 else dest

    def _next_route(self):
        """It is mostly the last one again, since messages meet only on the same route."""
        if self._random.random() < 0.35:
            self._route = self._any_route()
        return self._route

    def _pattern(self, source, tag):
        if tag != OWN_TAG and self._random.random() < 0.3:
            tag = None
        return None if self._random.random() < 0.3 else source, tag

    def _send(self):
        index, source, dest = self._next_route()
        tag, nbytes = self._random.choice(_TAGS), self._random.choice(_SIZES)
        may_block = nbytes <= EAGER or not self.buffer_limit  # a full receiver would leave it waiting
        name = "send" if may_block and self._random.random() < 0.5 else "isend"
        self._add_message(name, index, source, dest, tag, nbytes)

    def _add_message(self, name, index, source, dest, tag, nbytes):
        number = next(self._numbers)
        self._add(name, index, source, number, nbytes, dest, tag)
        self.addressed[index, dest].append((number, source, tag))
        self._unreceived.append((index, source, dest, tag))

    def _receive(self):
        if self._unreceived:
            index, source, dest, tag = self._unreceived.pop(self._random.randrange(len(self._unreceived)))
            name = self._random.choice(["recv", "recv", "irecv"])
            self._add(name, index, dest, *self._pattern(source, tag))

    def _post(self):
        """Receives that are posted ahead of their messages."""
        index, source, dest = self._route
        for _ in range(self._random.randint(1, 2)):
            self._add("irecv", index, dest, *self._pattern(source, self._random.choice(_TAGS)))

    def _wait(self):
        index, source, dest = self._route
        if self.buffer_limit or self._random.random() < 0.5:
            self._add("wait_for_receives", index, dest)
        else:
            self._add("wait_for_sends", index, source)

    def _look(self):
        if self._unreceived:
            index, source, dest, tag = self._random.choice(self._unreceived)
            self._add(self._random.choice(["peek", "probe"]), index, dest, *self._pattern(source, tag))

    def _step(self):
        index = self._random.randrange(len(self.groups))
        ranks = range(len(self.groups[index]))
        if self._random.random() < 0.5:
            name, parts = "all_gather", [self._part() for _ in ranks]
        else:
            pairs = [(a, b) for a in ranks for b in ranks if a != b and self._random.random() < 0.4]
            name, parts = "transfer", {pair: self._part() for pair in pairs}
        for rank in ranks:
            self._add(name, index, rank, parts)

    def _part(self):
        return next(self._numbers), self._random.choice(_SIZES)

    def _compute(self):
        index, *ranks = self._route
        self._add("compute", index, self._random.choice(ranks), self._random.choice([1e-3, 1e-2, 0.06]))

    def _fault(self):
        index, *ranks = self._route
        name = self._random.choice(["close", "exit", "give_up", "give_up", "interrupt", "interrupt"])
        arguments = [] if name in ("close", "exit") else [self._random.randrange(4)]
        self._add(name, index, self._random.choice(ranks), *arguments)

    def _cut_short(self):
        """A long message, with faults at its ends while it is under way."""
        index, source, dest = self._next_route()
        self._add_message("isend", index, source, dest, 0, _SIZES[-1])
        for name in ["probe", "peek", "peek"][: self._random.choice([0, 1, 3, 3])]:  # the last one buffers it
            self._add(name, index, dest, source, 0)
        self._add("irecv", index, dest, source, 0)
        for rank in self._random.choice([[source], [dest], [source, dest]]):
            self._add("compute", index, rank, self._random.choice([0, 1e-3, 3e-3]))
            self._add(self._random.choice(["close", "exit"]), index, rank)

    def _finish(self):
        names = ["wait_for_receives", "receive_the_rest", "wait_for_sends"]
        if self._random.random() < 0.5:
            names.append("close")
        for name in names:
            for index, members in enumerate(self.groups):
                for rank in range(len(members)):
                    self._add(name, index, rank)

    def __str__(self):
        limits = f"groups {self.groups}, payload tags {self.payload_tags}, buffer limit {self.buffer_limit}"
        return "\n".join([limits, *(f"rank {rank}: {calls}" for rank, calls in enumerate(self.calls))])
