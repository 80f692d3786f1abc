"""The real `Ballot` on random schedules, in jobs too large for `tests/models/survivors.pml`.

`Network` stands for all that surrounds it: `Election`, `Succession` and the witness. A view is known by its
line of descent, which lists the members of each view from the job's start.
"""

import random
from collections import Counter, defaultdict, deque
from itertools import combinations

import pytest

from collectives.comm._backends.membership.ballot import Ballot


class Network:
    """Each member starts in a ballot. It checks every message, every decision and every view that forms."""

    def __init__(self, size):
        self.wires = defaultdict(deque)  # by the line, the source and the destination
        self.gave_up = {member: set() for member in range(size)}
        self.exited = set()
        self.lines = dict.fromkeys(range(size), (tuple(range(size)),))
        self.ballots = {}  # only of the members that are in one
        self.entered = defaultdict(set)  # the members, by the line
        self.decisions = defaultdict(set)  # by the line
        self.latest = self.lines[0]  # of the views that have formed
        for member in range(size):
            self.join_ballot(member)

    def view(self, member):
        return self.lines[member][-1]

    def survivors(self, member):
        return {self.view(member)[rank] for rank in self.ballots[member].survivors}

    def join_ballot(self, member):
        line, view = self.lines[member], self.view(member)

        def send(rank, message):
            assert view[rank] not in self.gave_up[member], "it writes to one that it gave up on"
            left_out = set(view) - self.survivors(member)
            assert left_out <= self.gave_up[member] | self.exited, "it has not said whom it gave up on"
            self.wires[line, member, view[rank]].append(message)

        def give_up(ranks):
            self.gave_up[member].update(view[rank] for rank in ranks)

        self.ballots[member] = Ballot(view.index(member), len(view), (line, member), send, give_up)
        self.lose(member, self.gave_up[member].intersection(view))

    def can_witness(self, member, other):
        return other in self.exited and member not in self.gave_up[other]

    def lose(self, member, lost=(), dead=()):
        assert all(self.can_witness(member, other) for other in dead)
        self.ballots[member].lose(
            *([self.view(member).index(each) for each in some] for some in (lost, dead))
        )
        self._act(member)

    def hear(self, member, sources, most=None):
        """Deliver up to `most` messages from each. It is left to the ballot not to listen."""
        ballot, view = self.ballots[member], self.view(member)
        for source in sources:
            wire = self.wires[self.lines[member], source, member]
            for _ in range(min(len(wire), most or len(wire))):
                before = set(ballot.survivors), set(ballot.dead), ballot.decision
                ballot.hear(view.index(source), wire.popleft())
                if source in self.gave_up[member]:
                    assert (ballot.survivors, ballot.dead, ballot.decision) == before, (
                        "it listens to the lost"
                    )
        self._act(member)

    def _act(self, member):
        ballot, line, view = self.ballots[member], self.lines[member], self.view(member)
        ballot.act()
        if ballot.decision is None:
            return
        decided = tuple(view[rank] for rank in ballot.decision)
        assert member in decided
        assert list(ballot.decision.values()) == [(line, each) for each in sorted(decided)]
        self.decisions[line].add(decided)
        for one, other in combinations(map(set, self.decisions[line]), 2):
            assert one < other or other < one, "neither decision lies within the other"
        del self.ballots[member]
        self.lines[member] = line = (*line, decided)
        self.entered[line].add(member)
        if self.has_formed(line):
            earlier, self.latest = sorted([line, self.latest], key=len)
            assert self.latest[: len(earlier)] == earlier, "two groups go on"

    def has_formed(self, line):
        return self.entered[line] == set(line[-1])


class Schedule:
    """Plays at random until nothing is left to happen. With `suspicions`, living members are lost too."""

    def __init__(self, seed, suspicions):
        self.random = random.Random(seed)
        size = self.random.randint(2, 8)
        self.network = Network(size)
        self.deaths = self.random.randrange(size)
        self.suspicions = self.random.randint(1, size) if suspicions else 0
        self.trouble = self.random.choice([0.02, 0.1, 0.3])  # how often, for each event

    def play(self):
        while True:
            member, events = self.pick()
            if (self.deaths or self.suspicions) and (not events or self.random.random() < self.trouble):
                self.make_trouble()
            elif events:
                action, *arguments = self.random.choice(events)
                action(member, *arguments)
            else:
                return self.network

    def living(self):
        return sorted(self.network.lines.keys() - self.network.exited)

    def pick(self):
        """A member to which something can happen, and those events."""
        living = self.living()
        self.random.shuffle(living)
        return next(((each, events) for each in living if (events := list(self.events(each)))), (None, []))

    def events(self, member):
        network = self.network
        line, view = network.lines[member], network.view(member)
        if member not in network.ballots:
            if any(self.fails(other, member) for other in view):
                yield (network.join_ballot,)
            return
        ballot = network.ballots[member]
        for rank, other in enumerate(view):
            if network.wires[line, other, member]:
                yield network.hear, [other], self.random.choice([1, None])
            if rank not in ballot.dead and network.can_witness(member, other):
                yield network.lose, [], [other]
            if rank in ballot.survivors and (other in network.exited or member in network.gave_up[other]):
                yield network.lose, [other]

    def fails(self, other, member):
        """Whether `other` ends the calls of `member`."""
        network = self.network
        has_begun = network.wires[network.lines[member], other, member]
        return has_begun or other in network.exited or member in network.gave_up[other]

    def make_trouble(self):
        network, member = self.network, self.random.choice(self.living())
        if self.random.randrange(self.deaths + self.suspicions) < self.deaths:
            self.deaths -= 1
            network.exited.add(member)
            return
        self.suspicions -= 1
        if member not in network.ballots:
            network.join_ballot(member)
        if member in network.ballots and (others := sorted(network.survivors(member) - {member})):
            network.lose(
                member, self.random.sample(others, self.random.choice([1, 1, (len(others) + 1) // 2]))
            )


def play(seed, suspicions):
    try:
        return Schedule(seed, suspicions).play()
    except AssertionError as error:
        error.add_note(f"Seed {seed}")
        raise


def test_after_confirmed_deaths_all_the_living_go_on_together():
    ballots = Counter()
    for seed in range(1000):
        network = play(seed, suspicions=False)
        living = network.lines.keys() - network.exited
        assert not living & network.ballots.keys(), f"seed {seed}: some wait for ever"
        assert {network.lines[member] for member in living} == {network.latest}, f"seed {seed}"
        assert set(network.latest[-1]) == living, f"seed {seed}"
        ballots[len(network.latest) - 1] += 1
    assert ballots[3] > 10, "the schedules hardly reach later ballots"


def test_no_two_groups_go_on_after_false_suspicions():
    dropped = disagreed = 0
    for seed in range(2000):
        network = play(seed, suspicions=True)
        dropped += bool(network.lines.keys() - network.exited - set(network.latest[-1]))
        disagreed += any(len(each) > 1 for each in network.decisions.values())
    assert dropped > 100 and disagreed > 10, "the schedules hardly reach the hard cases"


@pytest.mark.parametrize(("size", "goes_on"), [(2, False), (3, True), (4, False), (5, True)])
def test_a_side_of_a_split_needs_more_than_half(size, goes_on):
    network, side = Network(size), range((size + 1) // 2)
    for member in side:
        network.lose(member, range(len(side), size))
    for member in side:
        if member in network.ballots:
            network.hear(member, side)
    assert (network.latest[-1] == tuple(side)) == goes_on


def test_a_stalemate_outlasts_the_loss_of_its_own_members():
    network = Network(6)
    for member in (0, 1, 2):
        network.lose(member, [3, 4, 5])
    assert network.ballots[0].stalemate is None
    for source in (1, 2):  # it learns of the loss before it can act on these
        for message in network.wires[network.lines[0], source, 0]:
            network.ballots[0].hear(source, message)
    network.lose(0, [2])
    assert network.ballots[0].stalemate == {0, 1, 2}


@pytest.mark.parametrize("dead", [[3], [3, 4, 5]])
def test_deaths_on_the_other_side_end_a_stalemate_while_a_report_is_awaited(dead):
    network = Network(6)
    for member in (0, 1, 2):
        network.lose(member, [3, 4, 5])
    network.hear(0, [1, 2])
    network.lose(0, [2])
    network.exited.update(dead)
    network.lose(0, dead=dead)
    assert (network.ballots[0].stalemate, network.ballots[0].awaited) == (None, [1])


def test_one_witness_of_a_death_gives_all_a_quorum():
    network = Network(4)
    network.exited.add(3)
    for member in (0, 1):
        network.lose(member, [2, 3])
    network.lose(0, dead=[3])
    network.hear(1, [0])
    assert network.view(1) == (0, 1)


def test_a_member_gives_up_on_whoever_its_survivors_have():
    network = Network(3)
    network.lose(0, [2])
    network.hear(1, [2, 0])
    network.hear(0, [1])
    assert network.latest[-1] == (0, 1)


def test_a_member_does_not_vote_with_those_whose_deaths_it_has_reported():
    """Member 3 reports that 5 and 6 are dead, which makes 0, 1 and 2 a quorum. It then adopts an older
    decision. The last words of 5 and 6 in the next ballot must not make a second quorum with it and 4."""
    network = Network(8)
    network.exited.add(7)
    for member in range(7):
        network.lose(member, dead=[7])
    for member in (4, 5, 6):
        network.hear(member, range(7))
        network.join_ballot(member)
        network.lose(member, [0, 1, 2])
    network.hear(4, [5, 6])
    network.exited |= {5, 6}
    network.lose(3, dead=[5, 6])
    for member in (0, 1, 2):
        network.hear(member, [3])
        network.lose(member, [3, 4])
    for member in (0, 1, 2):
        network.hear(member, [0, 1, 2])
    assert network.latest[-1] == (0, 1, 2)

    network.lose(3, [0, 1, 2])
    network.hear(3, [4])
    assert network.view(3) == tuple(range(7))
    network.join_ballot(3)
    network.hear(4, [3])
    network.hear(3, [4])
    for member in (3, 4):
        if member not in network.ballots:
            network.join_ballot(member)
        network.lose(member, dead=[5, 6])
    network.hear(3, [4])
    network.hear(4, [3])
    assert [network.ballots[member].has_quorum for member in (3, 4)] == [False, False]
