"""A job whose ranks run the real runtime, on the scripted clock and transport."""

from functools import partial
from random import Random

import numpy as np
from scripted_clock import Clock, Sleeper
from scripted_transport import Network, ScriptedTransport

from collectives.comm._base.buffer import Buffer
from collectives.comm._base.dtypes import UINT8
from collectives.comm._runtime.control_plane import ControlPlane
from collectives.comm._runtime.endpoint import Endpoint
from collectives.comm._runtime.messages import Messages
from collectives.comm._runtime.progress import ProgressEngine

#: A pause may last this much longer than was asked, so that long waits take few turns.
OVERSLEEP = 0.05

_MOST_CALLS_IN_A_TURN = 200_000


class Interrupt(BaseException):
    """What a signal handler raises."""


def contents(number, nbytes):
    """Bytes in which every word differs from all the others, and from those of any other number."""
    first = (number + 1) << 16
    return Buffer(np.arange(first, first + nbytes // 4, dtype=np.uint32).view(np.uint8), UINT8)


def blank(nbytes):
    return Buffer(np.zeros(nbytes, np.uint8), UINT8)


def holds(buffer, number):
    return buffer.owner.tobytes() == contents(number, buffer.nbytes).owner.tobytes()


class Comm:
    """One rank's parts of a communicator, with short ways to send and receive numbered contents."""

    def __init__(self, transport, progress, members, timeout):
        self.rank, self.size, self.transport = transport.rank, transport.size, transport
        self.endpoint = Endpoint(transport, progress, members, timeout)
        self.messages, self.control = Messages(self.endpoint), ControlPlane(self.endpoint)

    def send(self, number, nbytes, dest, tag=0):
        self.messages.send(b"%d" % number, contents(number, nbytes), dest, tag)

    def isend(self, number, nbytes, dest, tag=0):
        """Returns the request and its memory."""
        data = contents(number, nbytes)
        return self.messages.isend(b"%d" % number, data, dest, tag), data

    def recv(self, source, tag=0, timeout=None):
        """Returns the number that was sent, once it has checked the contents."""
        into = None

        def accept(envelope):
            nonlocal into
            into = blank(envelope.nbytes)
            return into

        number = int(self.messages.recv(source, tag, accept, timeout).header)
        assert holds(into, number), f"message {number} has the wrong contents"
        return number

    def barrier(self):
        self.control.all_gather(b"")

    def transfer(self, sends=(), recvs=()):
        self.control.step(self.control.transfer, sends, recvs)

    def close(self):
        self.endpoint.close("has closed the communicator")


class Process(Sleeper):
    """One rank of the job. `comm` is the first of its `comms`."""

    def __init__(self, job, rank):
        super().__init__()
        self.rank, self._job, self._clock = rank, job, job.clock
        self.progress = ProgressEngine(job.size, clock=job.clock.read)
        self.comms = {}
        self.slept = 0.0  # the seconds that the runtime has asked to sleep for
        self.interrupt_in = None  # pauses
        self._listening = False
        self._quiet_since = 0.0
        self._calls = 0

    @property
    def comm(self):
        return self.comms[0]

    def compute(self, seconds):
        """Stay away from the runtime."""
        self._calls = 0
        self._clock.sleep(self, seconds)
        self._quiet_since = self._clock.now

    def pause(self, seconds):
        """Sleep until something arrives. The longer nothing has, the more it oversleeps."""
        self.slept += seconds
        self._listening, self._calls = True, 0
        late = min(self._job.drowsiness * (self._clock.now - self._quiet_since), OVERSLEEP)
        self._clock.sleep(self, seconds + late + self._job.random.uniform(5e-5, 3e-4))
        self._listening = False
        if self.interrupt_in is not None:
            self.interrupt_in -= 1
            if self.interrupt_in < 0:
                self.interrupt_in = None
                raise Interrupt

    def notify(self):
        self._quiet_since = self._clock.now
        if self._listening:
            self._listening = False
            self._clock.wake(self, self._job.random.uniform(0, 3e-4))

    def risk_preemption(self):
        """Other ranks may run between any two calls of the transport."""
        self._calls += 1
        assert self._calls < _MOST_CALLS_IN_A_TURN, "a rank calls the transport for ever, and never pauses"
        if self._job.random.random() < self._job.preemption:
            self._clock.sleep(self, self._job.random.uniform(0, 1e-3))

    def exit(self):
        """Leave as a process does. Nothing may be left over."""
        self.interrupt_in = None
        self.progress.leave("has exited")
        while self.progress.endpoints:
            self.pause(0)
            self.progress.poll()
        if self.progress.control_transport:
            self.progress.control_transport.free()
        assert all(comm.transport.freed for comm in self.comms.values())
        assert self.progress.buffered_bytes == 0, "buffered bytes are still counted at exit"


class Job:
    """`groups` lists the members of each communicator. By default there is one, of all the ranks."""

    def __init__(self, size, seed=0, timeout=None, groups=None, most_events=200_000):
        self.size, self.random, self.clock = size, Random(seed), Clock(most_events)
        self.network = Network(self.clock, self.random)
        self.preemption = self.random.choice([0, 0.02])  # its chance at each call of the transport
        self.drowsiness = 0.1  # how much of the time that a rank has been idle it oversleeps
        self.processes = [Process(self, rank) for rank in range(size)]
        self._groups, self._timeout = groups or [range(size)], timeout

    def run(self, *mains):
        """Call `main(process)` on every rank, or one main on each, and exit. Returns their results."""
        results = [None] * self.size

        def play(process, main):
            results[process.rank] = main(process)
            process.exit()

        self._connect()
        mains = zip(self.processes, mains * self.size if len(mains) == 1 else mains, strict=True)
        for process in self.processes:
            self.clock.wake(process, self.network.delay())
        self.clock.run({process: partial(play, process, main) for process, main in mains})
        return results

    def _connect(self):
        preemption, self.preemption = self.preemption, 0  # the ranks have no threads yet
        for index, members in enumerate(self._groups):
            ends = []
            for rank, member in enumerate(members):
                process = self.processes[member]
                ends.append(ScriptedTransport(self.network, process, ends, rank, len(members)))
                process.comms[index] = Comm(ends[-1], process.progress, list(members), self._timeout)
        self.preemption = preemption
