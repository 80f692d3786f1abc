"""Stands in for what an elastic job does with sockets: the C network, its connector, and the doors.

A connection is made when it is first wanted, and keeps its records in order. Each end learns of a loss in its
own time: from the last record, from a refused call, from silence, or from a third rank.
"""

from collections import defaultdict, deque
from types import SimpleNamespace

from scripted_transport import Transfer

from collectives.comm._backends.membership.door import Admission
from collectives.comm._backends.membership.succession import Listeners, Member
from collectives.comm._base.errors import LaunchError
from collectives.comm._transport.interface import PACKET_TAG

GOODBYE, BROKEN, DISMISSAL = "has exited", "was killed or cut off", "has given this rank up for lost"
_TICK = 0.05  # seconds between two looks at a peer that does not answer
_DOOR_SECONDS = 10


class Port:
    """A listener. Once a network has taken it, that is its `owner`, and closes it."""

    def __init__(self, process):
        self.process, self.world, self.number = process, process.world, len(process.world.ports)
        self.is_open, self.owner = True, None
        self.world.ports.append(self)

    def getsockname(self):
        return self.process.host, self.number

    def dup(self):
        return self

    def close(self):
        self.is_open &= self.owner is not None

    detach = close


class Network:
    """Both `core.Network` and the `Connector` on it."""

    def __init__(self, process):
        self.process, self.world = process, process.world
        self.lost, self.dead, self.exit_status, self.heartbeat_timeout = {}, set(), None, None
        self.connected, self._silence = {}, {}  # the other ends, and for each wanted peer its seconds
        self._unsent, self._wires = defaultdict(list), defaultdict(deque)
        self.arrived, self.posted = defaultdict(deque), defaultdict(deque)

    def start(self, rank, directory, on_abort, inquire):
        self.rank, self._directory, self._on_abort, self._inquire = rank, directory, on_abort, inquire
        self._port, directory.listener.owner = directory.listener, self
        self.thread = SimpleNamespace(join=lambda: None)
        self.world.after(self.world.random.uniform(0, _TICK), self._tick)
        return self

    def answer_pings(self, listener):
        pass

    def sleep(self, seconds):
        self.process.pause(seconds)

    def is_drained(self):
        return not any(self._wires[peer] for peer in self.connected if peer not in self.lost)

    # Records

    def want(self, peer):
        if peer not in self._silence:
            self._silence[peer] = 0
            self.world.soon(self._dial, peer)

    def send(self, peer, address, transfer):
        self.want(peer)
        if peer not in self.connected:
            self._unsent[peer].append((address, transfer))
        elif peer not in self.lost and self._port.is_open:
            self._write(peer, (address, bytes(transfer.memory)))
            transfer.done = True

    def match(self, address):
        while self.arrived[address] and self.posted[address]:
            data, receive = self.arrived[address].popleft(), self.posted[address].popleft()
            receive.memory[: len(data)], receive.done = data, True

    def _write(self, peer, record):
        self._wires[peer].append(record)
        self.world.soon(self._deliver, peer)

    def _deliver(self, peer):
        other = self.connected[peer]
        if other.process.is_frozen or self.world.parts(self.process, other.process):
            self.world.after(_TICK, self._deliver, peer)
        elif record := self._wires[peer].popleft():
            other._read(self.rank, record)
            self.process.notify()

    def _read(self, peer, record):
        if peer in self.lost or not self._port.is_open:
            return
        if isinstance(record, tuple):
            self.arrived[record[0]].append(record[1])
            self.match(record[0])
        else:
            self.dead |= {peer} if record == GOODBYE else set()
            self._lose(peer, record, tells=record == BROKEN)
        self.process.notify()

    # Calls

    def _call(self, peer):
        """The peer's network, if it answers."""
        port = self.world.ports[self._directory.addresses[peer].port]
        if self.process.is_frozen or peer in self.lost or self.world.parts(self.process, port.process):
            return None
        other = port.owner
        if port.is_open and (not other or port.process.is_frozen):
            return None
        if not port.is_open or other._directory.key != self._directory.key:
            self._lose_unless_connected(peer, "has exited or died")
        elif self.rank in other.lost:
            self._lose_unless_connected(peer, DISMISSAL)
        else:
            return other
        return None

    def _dial(self, peer):
        if self._port.is_open and peer not in self.connected and (other := self._call(peer)):
            for one, another in (self, other), (other, self):
                one.connected[another.rank], one._silence[another.rank] = another, 0
                for address, transfer in one._unsent.pop(another.rank, ()):
                    one.send(another.rank, address, transfer)
                one.process.notify()

    def _tick(self):
        for peer in [] if self.process.is_frozen else sorted(self._silence.keys() - self.lost.keys()):
            self._dial(peer)
            other = self.connected.get(peer)
            beats = other and not (other.process.is_frozen or self.world.parts(self.process, other.process))
            self._silence[peer] = 0 if beats else self._silence[peer] + _TICK
            if self._port.is_open and self._silence[peer] > self.heartbeat_timeout:
                self._lose(peer, "has been silent", tells=bool(other))
        if self._port.is_open:
            self.world.after(_TICK, self._tick)

    def _tell_all(self, hear):
        def tell(peer):
            if self._port.is_open and (other := self._call(peer)):
                hear(other)
            elif self._port.is_open and peer not in self.lost:
                self.world.after(_TICK, tell, peer)

        for peer in set(range(len(self._directory.cards))) - {self.rank}:
            self.world.soon(tell, peer)

    def abort(self):
        def hear(other):
            other._on_abort(self.rank, 1).close()
            self.world.after(2, other.process.kill, "aborted")

        self._tell_all(hear)

    # Losses

    def give_up(self, reasons):
        for peer, reason in reasons.items():
            self.process.act()
            self._lose(peer, reason)

    def _lose_unless_connected(self, peer, reason):
        if peer != self.rank and peer not in self.connected:
            self._lose(peer, reason)

    def _lose(self, peer, reason, tells=False):
        if peer in self.lost:
            return
        self.lost = {**self.lost, peer: reason}
        if peer in self.connected:
            self._write(peer, DISMISSAL)
        self.world.after(self.world.lag(), self._look_into_loss, peer, self._inquire(peer))
        if tells:
            self._tell_all(lambda other: other._lose_unless_connected(peer, reason))

    def _look_into_loss(self, peer, inquiry):
        try:
            if self._port.is_open and peer not in self.dead:
                seconds = _TICK if self.process.is_frozen else next(inquiry)
                self.world.after(seconds, self._look_into_loss, peer, inquiry)
        except StopIteration as end:
            self.dead |= {peer} if end.value else set()

    def stop(self):
        self.process.act()
        self.hang_up(GOODBYE)

    def hang_up(self, last):
        """A death takes some of the latest records with it, and each peer sees it at another time."""
        for peer in sorted(self.connected.keys() - self.lost.keys()) if self._port.is_open else ():
            wire = self._wires[peer]
            for index in range(self.world.random.randint(0, len(wire)), len(wire)) if last == BROKEN else ():
                wire[index] = None
            self.world.after(self.world.lag(), self._write, peer, last)
        self._port.is_open = False

    def close(self):
        pass


class Channel:
    """As `core.Channel`. A record's address is its context, its tag and, but for a packet, its source."""

    def __init__(self, network, context, ids, rank):
        self._network, self._process, self._context, self._ids = network, network.process, context, ids
        self._packets, self._transfers = network.arrived[context, PACKET_TAG], []

    def isend(self, memory, peer, tag):
        self._process.act()
        address = (self._context, tag) + (self._network.rank,) * (tag != PACKET_TAG)
        self._transfers.append(send := Transfer(memory))
        self._network.send(self._ids[peer], address, send)
        return send

    def irecv(self, memory, peer, tag):
        self._process.risk_preemption()
        address = self._context, tag, self._ids[peer]
        self._transfers.append(receive := Transfer(memoryview(memory), self._network.posted[address]))
        receive.queue.append(receive)
        self._network.want(self._ids[peer])
        self._network.match(address)
        return receive

    def poll(self, memory):
        self._process.risk_preemption()
        packet = self._packets.popleft() if self._packets else b""
        memory[: len(packet)] = packet
        return bool(packet)

    def discard(self):
        while self._transfers:
            self._transfers[-1].Cancel()
            self._transfers.pop().done = True

    close = discard

    def set_wary(self, is_wary):
        pass

    def is_wary(self, peer):
        return False


class Door(Port):
    """`waiting` has each newcomer's listener, which takes the `admission`."""

    def __init__(self, process):
        super().__init__(process)
        self.port, self.waiting = self.number, {}

    def welcome(self, view, terms):
        def let_in(member):
            if self.process.is_frozen:
                self.world.after(_TICK, let_in, member)
            elif self.is_open and (line := self.waiting.pop(member, None)):
                line.admission = None if self.world.parts(self.process, line.process) else (view, terms)
                line.process.notify()

        for member in [each for each in self.waiting if each in view.members]:
            self.process.act()
            self.world.soon(let_in, member)

    def admit(self, process):
        """A newcomer's wait here, with a card of its own for this try."""
        witness, listeners = process.new_witness(), Listeners(process.host)
        witness.hold()
        line, member = (
            self.world.ports[listeners.ports[0]],
            Member((*witness.card,), process.host, listeners.ports),
        )
        line.admission, self.waiting[member], until = None, line, self.world.clock.now + _DOOR_SECONDS
        try:
            process.act()
            while self.is_open and not line.admission and self.world.clock.now < until:
                process.pause(_TICK)
        finally:
            self.world.after(self.world.lag(), self.waiting.pop, member, None)
        if line.admission:
            return Admission(*line.admission, witness, listeners)
        witness.release()
        listeners.close()
        return None


def knock(process):
    world = process.world
    for _ in range(20):
        doors = [door for _, number in process.launcher.contacts() if (door := world.ports[number]).is_open]
        if not doors:
            raise LaunchError("the job has ended before this process could join it")
        for door in doors:
            answers = door.is_open and not (door.process.is_frozen or world.parts(process, door.process))
            if answers and (admission := door.admit(process)):
                return admission
        process.compute(0.2)
    raise LaunchError("no rank of the job answers")
