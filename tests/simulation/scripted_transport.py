"""A transport whose timing a seed decides. It is as awkward as MPI may be, and asserts that it is used well.

Order is kept only for each peer and tag. A transfer is either eager, and copies the sender's memory at once,
or a rendezvous, which reads it some time after the receiver has asked. As in MPI, what a rendezvous has read
does not land ahead of the packets that were sent before the reading.
"""

from collections import defaultdict, deque

from collectives.comm._transport.interface import PACKET_TAG, Transport


class Network:
    """The links of one job. A test may change the attributes while the job runs."""

    def __init__(self, clock, random):
        self.clock, self.random = clock, random
        self.latency = random.choice([1e-5, 3e-4, 3e-3])  # the most; each delay is drawn anew
        self.eager_share = random.choice([0, 0, 0.5, 1])
        self.bandwidth = float("inf")  # bytes a second into each rank; packets do not queue behind them
        self.stalled_until = 0.0  # no data lands before then, but packets do
        self._busy_until = defaultdict(float)

    def delay(self):
        return self.latency * self.random.random() ** 3

    def reserve(self, process, nbytes):
        """The time at which that many more bytes will have reached the process."""
        start = max(self.clock.now, self._busy_until[process])
        self._busy_until[process] = start + nbytes / self.bandwidth
        return self._busy_until[process] + self.delay()


class Transfer:
    def __init__(self, memory, queue=None):
        self.memory, self.done = memory, False
        self.queue = queue  # where a receive waits for its send

    def Test(self):
        return self.done

    def Cancel(self):
        """It is too late for that once it has been matched."""
        if self.queue and self in self.queue:
            self.queue.remove(self)
            self.done = True


class ScriptedTransport(Transport):
    """One rank's end. `ends` lists all those of the communicator, by rank."""

    name = "scripted"
    thread_safe = False  # so no progress thread starts

    def __init__(self, network, process, ends, rank, size):
        self._network, self._clock, self._process, self._ends = network, network.clock, process, ends
        self.rank, self.size = rank, size
        self.spins = network.random.choice([0, 2])
        self.freed = False
        self._packets = deque()
        self._last_packet_at = [0.0] * size  # by source
        self._sends = defaultdict(deque)  # the unmatched ones to this rank, by source and tag
        self._receives = defaultdict(deque)
        self._started = []

    def isend(self, memory, peer, tag):
        self._enter()
        other, send = self._ends[peer], Transfer(memoryview(memory))
        assert not other.freed, f"rank {self.rank} sends to rank {peer}, which has freed its transport"
        self._started.append(send)
        if self._network.random.random() < (0.8 if tag == PACKET_TAG else self._network.eager_share):
            send.memory, send.done = bytes(memory), True
        if tag == PACKET_TAG:
            other._expect_packet(self.rank, send)
        else:
            other._sends[self.rank, tag].append(send)
            other._match(self.rank, tag)
        return send

    def irecv(self, memory, peer, tag):
        self._enter()
        receive = Transfer(memoryview(memory), self._receives[peer, tag])
        self._started.append(receive)
        receive.queue.append(receive)
        self._match(peer, tag)
        return receive

    def poll(self, memory):
        self._enter()
        if not self._packets:
            return False
        packet = self._packets.popleft()
        memory[: len(packet)] = packet
        return True

    def pause(self, seconds):
        self._process.pause(seconds)

    def discard(self):
        self._enter()
        self._packets.clear()
        for (source, _), sends in self._sends.items():
            while sends:
                self._ends[source]._finish(sends.popleft())

    def free(self):
        self._enter()
        assert all(each.done for each in self._started), "the transport is freed with transfers under way"
        assert not self._packets and not any(self._sends.values()), "the transport is freed with data in it"
        self.freed = True

    def _enter(self):
        assert not self.freed, "the transport is used after it was freed"
        self._process.risk_preemption()

    def _expect_packet(self, source, send):
        def arrive():
            assert not self.freed, "a packet reaches a transport that has been freed"
            self._packets.append(bytes(send.memory))
            self._ends[source]._finish(send)
            self._process.notify()

        time = max(self._clock.now + self._network.delay(), self._last_packet_at[source])
        self._last_packet_at[source] = time
        self._clock.at(time, arrive)

    def _match(self, source, tag):
        sends, receives = self._sends[source, tag], self._receives[source, tag]
        if sends and receives:
            send, receive = sends.popleft(), receives.popleft()
            assert len(send.memory) <= len(receive.memory), "a transfer is longer than the memory for it"
            self._carry(source, send, receive)

    def _carry(self, source, send, receive):
        def read():
            if self._clock.now < self._network.stalled_until:
                self._clock.at(self._network.stalled_until, read)
                return
            receive.memory[: len(send.memory)] = send.memory
            lands_at = self._clock.now if send.done else max(self._clock.now, self._last_packet_at[source])
            self._ends[source]._finish(send)
            self._clock.at(lands_at, lambda: self._finish(receive))

        self._clock.at(self._network.reserve(self._process, len(send.memory)), read)

    def _finish(self, transfer):
        if not transfer.done:
            transfer.done = True
            self._process.notify()
