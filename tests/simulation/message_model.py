"""What one communicator may do, by the documentation. It is told what happens, and asserts that it is right.

It shares no code with the runtime: it keeps plain lists, and searches them.
"""

import re
from dataclasses import dataclass

from random_programs import OWN_TAG

_LONGEST_TRIP = 0.1  # seconds after which a message has surely arrived


@dataclass(eq=False)
class Sent:
    number: int
    nbytes: int
    source: int
    dest: int
    tag: int
    time: float
    ended: bool = False  # the sender has been told so
    withdrawn: bool = False  # the sender gave up first, so its receive may fail
    matched: bool = False
    received: bool = False


@dataclass(eq=False)
class Wanted:
    dest: int
    source: int | None
    tag: int | None
    message: Sent | None = None

    def fits(self, sent):
        tag_fits = sent.tag != OWN_TAG if self.tag is None else sent.tag == self.tag
        return tag_fits and sent.dest == self.dest and self.source in (None, sent.source)


class Model:
    def __init__(self, size, clock):
        self._size, self._clock = size, clock
        self.sent = {}  # by number, oldest first
        self._wanted = []  # the receives that have no message yet, oldest first
        self.steps = [0] * size  # that each rank has completed
        self.gone = set()  # the ranks that have closed, failed or exited

    def is_matched(self, number):
        return number in self.sent and self.sent[number].matched

    # What ranks do

    def send(self, number, nbytes, source, dest, tag):
        self.sent[number] = Sent(number, nbytes, source, dest, tag, self._clock.now)
        return self.sent[number]

    def want(self, dest, source, tag):
        self._wanted.append(Wanted(dest, source, tag))
        return self._wanted[-1]

    def forget(self, wanted):
        if wanted in self._wanted:
            self._wanted.remove(wanted)

    def leave(self, rank, exits=False):
        """What a rank has started to send outlives its exit, but not its close or its failure."""
        self.gone.add(rank)
        for sent in self.sent.values():
            sent.withdrawn |= sent.source == rank and not sent.ended and not exits

    # What the runtime answers

    def show(self, wanted, envelope):
        sent = self.sent[int(envelope.header)]
        assert (envelope.source, envelope.tag, envelope.nbytes) == (sent.source, sent.tag, sent.nbytes)
        assert wanted.fits(sent), f"{wanted} is offered {sent}"
        assert not sent.matched, f"{sent} is offered twice"
        older = [each for each in self._unmatched(wanted) if each.source == sent.source]
        assert not older or older[0].number >= sent.number, f"{sent} overtakes {older[0]}"
        first = next(each for each in [*self._wanted, wanted] if each.fits(sent))
        assert first is wanted, f"{wanted} takes {sent} from the older {first}"
        return sent

    def match(self, wanted, envelope):
        wanted.message = self.show(wanted, envelope)
        wanted.message.matched = True
        self.forget(wanted)

    def find_nothing(self, wanted):
        overdue = [sent for sent in self._due(wanted) if sent.time < self._clock.now - _LONGEST_TRIP]
        assert not overdue, f"{wanted} does not find {overdue[0]}"

    def time_out(self, wanted, error):
        assert not wanted.message, f"{wanted} has stalled"
        assert error.missing_ranks == self._senders(wanted)
        self.find_nothing(wanted)

    def lose_sender(self, wanted, error):
        if wanted.message:
            assert wanted.message.withdrawn, f"{wanted.message} is lost halfway"
            assert self._blamed(error) == {wanted.message.source}
        else:
            assert not self._due(wanted), f"{self._due(wanted)[0]} is lost"
            assert self._blamed(error) <= set(self._senders(wanted)) <= self.gone

    def lose_receiver(self, sent, error):
        assert not sent.received, f"{sent} has been received, but its send fails"
        assert self._blamed(error) == {sent.dest}

    def lose_step(self, rank, error):
        for blamed in self._blamed(error):
            assert self.steps[blamed] <= self.steps[rank], f"rank {blamed} has done its part"

    def _unmatched(self, wanted):
        return [each for each in self.sent.values() if wanted.fits(each) and not each.matched]

    def _due(self, wanted):
        """The messages that the receive can count on."""
        return [each for each in self._unmatched(wanted) if not each.withdrawn]

    def _senders(self, wanted):
        return [rank for rank in range(self._size) if rank != wanted.dest and wanted.source in (None, rank)]

    def _blamed(self, error):
        """The ranks that a `PeerLostError` names. They must have gone."""
        ranks = set()
        for run in re.search(r": ranks? ([-\d, ]+) ", str(error))[1].split(", "):
            first, _, last = run.partition("-")
            ranks.update(range(int(first), int(last or first) + 1))
        assert ranks <= self.gone, f"only {self.gone} have gone"
        return ranks
