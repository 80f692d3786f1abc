"""An elastic job on the scripted clock. Its ranks run the real `cc.Elastic`, down to the sockets.

The witnesses and their journals are real too. Processes and launchers are imitated here.
"""

import gc
import logging
from functools import cache, partial
from itertools import repeat
from operator import itemgetter
from random import Random
from types import SimpleNamespace
from weakref import WeakKeyDictionary

import pytest
import scripted_tcp
import simulated_job
from scripted_clock import Clock
from scripted_tcp import BROKEN, Channel, Door, Network, Port

from collectives import topology
from collectives._elastic import job as elastic
from collectives.comm._backends.membership import membership, succession
from collectives.comm._backends.tcp import communicator, job
from collectives.comm._base.errors import DistributedError
from collectives.comm._bootstrap import interface, witness
from collectives.comm._bootstrap.addresses import Address
from collectives.comm._bootstrap.journal import Journal
from collectives.comm._bootstrap.launcher_link import Event, LauncherLink
from collectives.comm._engines.engine_set import EngineSet
from collectives.comm._group.communicator import communicator_for
from collectives.comm._runtime.endpoint import endpoints_of
from collectives.comm._transport import routed, tcp

HEARTBEAT_TIMEOUT = 1.0
_LONGEST_JOB = 50  # seconds
_plan_once = cache(topology.plan)  # planning would take a third of the time


class Killed(BaseException):
    """Unwinds a dead process's thread. Nothing that it still does gets out."""


class OrderedWeakSet(WeakKeyDictionary):
    """A `WeakSet`'s order follows addresses in memory, which no seed decides."""

    def add(self, item):
        self[item] = None


class Launcher:
    def __init__(self, host):
        self.host, self.rank, self.journal = host, None, Journal()
        self._entries = self.journal.entries()  # they grow as it reads

    def reports(self, event):
        return [each for each in self._entries if each.get("event") == event]

    def contacts(self):
        self.journal.entries()
        return next((each["addresses"] for each in reversed(self.reports(Event.CONTACTS))), [])


class Process(simulated_job.Process):
    """Its `rank` never changes. It is also its own `Preemption`.

    Its `fate` is "finished", "left", "killed", "aborted" or an error.
    """

    def __init__(self, world, rank, host):
        super().__init__(world, rank)
        self.world, self.host, self.launcher = world, host, world.launchers[host]
        self.link = LauncherLink(self.launcher.journal.address, Address(host, 0), rank, rank >= world.size)
        self.progress.communicators = OrderedWeakSet()
        self.fate = self.result = None
        self.acts = []  # their times
        self.is_asked = self._catches_sigterm = self._is_dead = False
        self._frozen_until, self._witnesses = 0.0, []

    def act(self):
        """Comes before each thing that others can notice. For them, a death between two is all the same."""
        self.risk_preemption()
        if self.world.has_started:
            self.world.at_act.pop((self.rank, len(self.acts)), lambda: None)()
            self.acts.append(self._clock.now)
        self.resume()

    def resume(self):
        if self.is_frozen:
            Clock.sleep(self._clock, self, self._frozen_until - self._clock.now)
        self.world.current, membership.PROGRESS, communicator.PROGRESS = self, self.progress, self.progress
        if self._is_dead:
            raise Killed

    @property
    def is_frozen(self):
        return self._clock.now < self._frozen_until - 1e-9 and not self._is_dead

    @property
    def ports(self):
        return [port for port in self.world.ports if port.process is self and port.is_open]

    @property
    def jobs(self):
        return [each for each in job.JOBS if each.network.process is self]

    def new_witness(self):
        self._witnesses.append(witness.Witness(self.host, self.link))
        return self._witnesses[-1]

    # What can happen to it

    def freeze(self, seconds):
        self._frozen_until = max(self._frozen_until, self._clock.now + seconds)

    def terminate(self):
        self.is_asked = True
        if not self._catches_sigterm:
            self.kill()

    def listen(self):
        self._catches_sigterm = True

    def stop_listening(self):
        pass

    def kill(self, fate="killed"):
        self.fate, self._is_dead, self._listening = self.fate or fate, True, False
        for port in self.ports:
            if port.owner:
                port.owner.hang_up(BROKEN)
            port.is_open = False
        for each in self._witnesses:
            each._journal.close()

    # Its life

    def live(self, main):
        try:
            self.resume()
            try:
                self.result, fate = main(self), "finished"
            except SystemExit:
                fate = "left"
            except DistributedError as error:
                fate = error
                for each in self.jobs:
                    each.connector.abort()
                self.compute(0.1)
            self.fate = fate
            self._exit()
        except Killed:
            pass
        self.kill()

    def _exit(self):
        """As `TCPShutdown` does."""
        self.progress.leave("has exited")
        while any(
            each.point_to_point.owes(each.still_open) for each in endpoints_of(self.progress)
        ) or not all(each.network.is_drained() for each in self.jobs):
            self.pause(0.002)
            self.progress.poll()
        for each in self.jobs:
            each.close()

    def init(self, timeout, heartbeat_timeout):
        """The first ranks meet as the survivors of a loss do."""
        mine, listeners, members = self.new_witness(), succession.Listeners(self.host), self.world.members
        members[self.rank] = succession.Member((*mine.card,), self.host, listeners.ports)
        while None in members:
            self.compute(0.001)
        first = listeners.start_job(succession.View(members, 0, b""), mine, heartbeat_timeout)
        group = communicator.open_tcp_group(first.open_transport, "cpu", None, timeout)
        self.world.starting.remove(self.rank)
        return communicator_for(communicator.TCPCommunicator, group)


class ProcessClock(Clock):
    def sleep(self, sleeper, seconds):
        super().sleep(sleeper, seconds)
        sleeper.resume()


class World:
    """The `size` first ranks and the `newcomers` are spread over `hosts`, each with a launcher.

    `at_act[rank, k]` is called just before that rank's k-th act. `cuts` has tests for pairs that are parted.
    """

    def __init__(self, seed, size, newcomers=0, hosts=1):
        self.size, self.random, self.clock = size, Random(seed), ProcessClock(most_events=500_000)
        self.preemption, self.drowsiness = self.random.choice([0, 0.02]), 0.3
        self._latency, self._lag = self.random.choice([1e-5, 3e-3]), self.random.choice([1e-3, 0.03, 0.3])
        self.launchers = {f"host {number}": Launcher(f"host {number}") for number in range(hosts)}
        self.processes = [Process(self, rank, f"host {rank % hosts}") for rank in range(size + newcomers)]
        self.at_act, self.cuts, self.ports, self.current = {}, [], [], None
        self.members, self.starting = [None] * size, set(range(size))

    @property
    def has_started(self):
        return not self.starting

    def after(self, seconds, function, *arguments):
        self.clock.at(self.clock.now + seconds, partial(function, *arguments))

    def soon(self, function, *arguments):
        self.after(self._latency * self.random.random() ** 3, function, *arguments)

    def lag(self):
        """How long it takes one rank to hear of an exit."""
        return self._lag * self.random.random() ** 3

    def parts(self, one, other):
        return any(cut(one, other) for cut in self.cuts)

    def run(self, main):
        def hang():
            raise AssertionError(f"ranks {[each.rank for each in self.processes if not each.fate]} hang")

        self.after(_LONGEST_JOB, hang)
        for process in self.processes:
            self.clock.wake(process, 0)
        gc.disable()  # a collection would close dropped communicators, at a time that no seed decides
        try:
            with pytest.MonkeyPatch.context() as monkeypatch:
                self._replace_the_system(monkeypatch)
                self.clock.run({process: partial(process.live, main) for process in self.processes})
        finally:
            gc.enable()
            for launcher in self.launchers.values():
                launcher.journal.entries()
                launcher.journal.close()

    def _has_exited(self, address, question, card, asker):
        launcher = self.launchers[address.host]
        yield self.lag()
        [process] = [each for each in self.processes for one in each._witnesses if one.card.id == asker]
        return not self.parts(process, launcher) and witness.has_exited(
            launcher.journal, witness.Card(*card), asker
        )

    def _replace_the_system(self, monkeypatch):
        def replace(target, **values):
            for name, value in values.items():
                monkeypatch.setattr(target, name, value)

        def mine(make):
            return lambda *arguments, **options: make(self.current)

        def init(timeout, heartbeat_timeout):
            return self.current.init(timeout, heartbeat_timeout)

        def is_newcomer_on_its_way(question):
            return any(not (each.fate or each.jobs) for each in self.processes)

        nothing, locate = mine(lambda me: None), mine(lambda me: interface.Location(me.host, me.host))
        monkeypatch.setenv("RANK", "0")
        replace(logging.getLogger("collectives"), disabled=True)
        replace(elastic, init=init, cap_compute_threads=nothing)
        replace(elastic, Preemption=mine(lambda me: me), _numbers=repeat(1))
        replace(elastic, find_seat=mine(lambda me: SimpleNamespace(launchers_place=None)))
        replace(LauncherLink, of_this_process=mine(lambda me: me.link))
        replace(membership, Door=mine(Door), knock=mine(scripted_tcp.knock), locate=locate, PROGRESS=None)
        replace(membership, ask=nothing, reactor=SimpleNamespace(run=is_newcomer_on_its_way))
        replace(membership, watch_exit=mine(lambda me: SimpleNamespace()))
        replace(succession, addresses=SimpleNamespace(listen=mine(Port)))
        replace(job, core=SimpleNamespace(Network=mine(Network)), Connector=Network.start, JOBS=[])
        replace(job, addresses=SimpleNamespace(ip_of=itemgetter(0)))
        replace(communicator, locate=locate, PROGRESS=None)
        replace(communicator.open_tcp_group, __defaults__=(EngineSet,))
        replace(topology, plan=_plan_once)
        replace(interface, numa_node=nothing)
        replace(tcp, core=SimpleNamespace(Channel=Channel))
        replace(tcp.TCPTransport, thread_safe=False, spins=2)
        replace(routed, give_way=mine(lambda me: me.pause(0)))
        replace(witness, monotonic=self.clock.read, sleep=lambda seconds: [seconds], ask=self._has_exited)
