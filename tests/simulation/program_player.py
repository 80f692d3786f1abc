"""Makes the calls of a random program on the runtime, and tells the model what comes of each."""

from collections import Counter
from contextlib import contextmanager

from message_model import Model, Wanted
from random_programs import OWN_TAG
from simulated_job import Interrupt, Job, blank, contents, holds

from collectives import CollectiveTimeoutError, PeerLostError, UsageError

_PATIENCE = 0.25  # seconds, for a receive whose message may never come
_DEADLINE = 20  # of the communicators; no program should meet it


def play(programs, seed):
    """Run the programs. Returns how often each outcome was seen, and when the job ended."""
    job = Job(programs.size, seed, _DEADLINE, programs.groups, most_events=20_000)
    job.drowsiness = 3
    job.network.bandwidth = job.random.choice([2e6, 1e9])
    models, outcomes = [Model(len(members), job.clock) for members in programs.groups], Counter()

    def main(process):
        players = {i: Player(process, i, models[i], programs, outcomes) for i in process.comms}
        for name, index, *arguments in programs.calls[process.rank]:
            if name == "exit":
                break
            if not players[index].has_left:
                getattr(players[index], name)(*arguments)
        for player in players.values():
            player.model.leave(player.rank, exits=True)

    job.run(main)
    for model in models:
        outcomes["sent"] += len(model.sent)
        outcomes["withdrawn"] += sum(sent.withdrawn and not sent.received for sent in model.sent.values())
    return outcomes, job.clock.now


def _raise(error):
    raise error


class Player:
    """One rank on one communicator. Its public methods are the calls of a program."""

    def __init__(self, process, index, model, programs, outcomes):
        self._process, self._index, self._programs, self._outcomes = process, index, programs, outcomes
        self._comm, self.model = process.comms[index], model
        self._messages, self.rank = self._comm.messages, self._comm.rank
        self._sends, self._receives = [], []  # the open requests, with their records in the model
        self._outgoing, self._incoming = {}, {}  # memory, by those records

    @property
    def has_left(self):
        return self.rank in self.model.gone

    # Sending

    def send(self, number, nbytes, dest, tag):
        sent = self._prepare(number, nbytes, dest, tag)
        with self._sending(sent):
            self._messages.send(b"%d" % number, self._outgoing[sent], dest, tag)

    def isend(self, number, nbytes, dest, tag):
        sent = self._prepare(number, nbytes, dest, tag)
        request = self._messages.isend(b"%d" % number, self._outgoing[sent], dest, tag)
        self._sends.append((request, sent))

    def wait_for_sends(self):
        while self._sends:
            request, sent = self._sends.pop()
            with self._sending(sent):
                self._wait(request, _DEADLINE)

    def _prepare(self, number, nbytes, dest, tag):
        sent = self.model.send(number, nbytes, self.rank, dest, tag)
        self._outgoing[sent] = contents(number, nbytes)
        return sent

    @contextmanager
    def _sending(self, sent):
        try:
            yield
        except PeerLostError as error:
            self.model.lose_receiver(sent, error)
            self._note("lost a receiver", fails=True)
        except Interrupt:  # a send to a rank that has gone may never have begun
            self._note("interrupted a send", fails=sent.dest not in self.model.gone or self._has_failed())
        else:
            sent.ended = True
            self._outgoing.pop(sent).owner[:] = 0

    # Receiving

    def recv(self, source, tag, timeout=_PATIENCE):
        wanted = self.model.want(self.rank, source, tag)
        with self._receiving(wanted):
            self._messages.recv(source, tag, self._acceptor(wanted), timeout)

    def irecv(self, source, tag):
        wanted = self.model.want(self.rank, source, tag)
        self._receives.append((self._messages.irecv(source, tag, self._acceptor(wanted), _raise), wanted))

    def wait_for_receives(self):
        while self._receives:
            request, wanted = self._receives.pop()
            with self._receiving(wanted):
                self._wait(request, _PATIENCE)

    def receive_the_rest(self):
        """Every message that the programs send here must come, unless a rank leaves."""
        for number, source, tag in self._programs.addressed[self._index, self.rank]:
            while not (self.has_left or self.model.is_matched(number)):
                self.recv(source, tag if tag == OWN_TAG else None, timeout=None)

    def peek(self, source, tag):
        wanted = Wanted(self.rank, source, tag)
        if envelope := self._messages.peek(source, tag):
            self.model.show(wanted, envelope)
        else:
            self.model.find_nothing(wanted)

    def probe(self, source, tag):
        """A receive that turns its message down, which must then stay."""
        wanted = self.model.want(self.rank, source, tag)
        with self._receiving(wanted):
            self._messages.recv(source, tag, lambda each: self.model.show(wanted, each) and None, _PATIENCE)

    def _acceptor(self, wanted):
        def accept(envelope):
            self.model.match(wanted, envelope)
            self._incoming[wanted] = blank(envelope.nbytes)
            return self._incoming[wanted]

        return accept

    @contextmanager
    def _receiving(self, wanted):
        try:
            yield
        except CollectiveTimeoutError as error:
            self.model.time_out(wanted, error)
            self._note("timed out", fails=False)
        except PeerLostError as error:
            self.model.lose_sender(wanted, error)
            self._note("lost a sender halfway" if wanted.message else "lost a sender", fails=True)
        except UsageError:
            assert wanted.source == self.rank
            self.model.find_nothing(wanted)
        except Interrupt:
            self._note("interrupted a receive", fails=bool(wanted.message))
        else:
            if sent := wanted.message:
                assert holds(self._incoming[wanted], sent.number), f"{sent} has the wrong contents"
                sent.received = True
                self._note("received", fails=False)
        self.model.forget(wanted)

    # Collective steps

    def all_gather(self, parts):
        blobs = [contents(*part).owner.tobytes() for part in parts]
        with self._stepping():
            assert self._comm.control.all_gather(blobs[self.rank]) == blobs

    def transfer(self, parts):
        sends = [(dest, contents(*part)) for (source, dest), part in parts.items() if source == self.rank]
        recvs = [(source, blank(part[1])) for (source, dest), part in parts.items() if dest == self.rank]
        with self._stepping():
            self._comm.transfer(sends, recvs)
            assert all(holds(buffer, parts[source, self.rank][0]) for source, buffer in recvs)
            for _, buffer in sends:
                buffer.owner[:] = 0

    @contextmanager
    def _stepping(self):
        try:
            yield
        except PeerLostError as error:
            self.model.lose_step(self.rank, error)
            self._note("lost a step", fails=True)
        except Interrupt:
            self._note("interrupted a step", fails=True)
        else:
            self.model.steps[self.rank] += 1
            self._note("stepped", fails=False)

    # Delays and faults

    def compute(self, seconds):
        self._process.compute(seconds)

    def interrupt(self, pauses):
        self._process.interrupt_in = pauses

    def give_up(self, which):
        """Drop one of the sends that are under way."""
        if moving := [request for request, _ in self._sends if request.begun and not request.ended]:
            self._messages.give_up(moving[which % len(moving)], Interrupt())
            self._note("gave up", fails=True)

    def close(self):
        self._comm.close()
        self._leave()

    def _wait(self, request, timeout):
        try:
            self._messages.wait(request, timeout)
        except BaseException as error:
            self._messages.give_up(request, error)
            raise

    def _has_failed(self):
        return self._comm.endpoint.failure is not None

    def _note(self, outcome, fails):
        assert self._has_failed() == fails, f"{outcome}, and the failure is {self._comm.endpoint.failure!r}"
        self._outcomes[outcome] += 1
        if fails:
            self._leave()

    def _leave(self):
        """The memory of the open sends is the user's again, who overwrites it."""
        for request, sent in self._sends:
            sent.ended = request.ended
        self.model.leave(self.rank)
        for data in self._outgoing.values():
            data.owner[:] = 0
        self._sends, self._receives = [], []
