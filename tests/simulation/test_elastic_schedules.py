"""Elastic training with a death at every point, and under random mixes of faults.

To look at one seed: `COLLECTIVES_SEEDS=50:51 pytest tests/simulation/test_elastic_schedules.py -k random`.
"""

import os
import re
from functools import partial
from random import Random

import numpy as np
import pytest
from scripted_tcp import Door
from simulated_elastic_job import HEARTBEAT_TIMEOUT, World

import collectives as cc
from collectives.comm._bootstrap.launcher_link import Event
from collectives.comm._bootstrap.witness import INQUIRY_SECONDS

SEEDS = range(*map(int, os.environ.get("COLLECTIVES_SEEDS", "0:10").split(":")))
ROWS, PRIME = np.arange(1, 13), 1_000_003


class Model:
    """Any step that is skipped, repeated or partial changes its weights. `history` has the ranks of each."""

    def __init__(self, weights=(1, 2, 3)):
        self.weights, self.history = np.array(weights), []

    def gradient(self, index, rows):
        return ((self.weights + rows[:, None]) ** 2 * (index + 1) % PRIME).sum(axis=0)

    def update(self, gradient):
        self.weights = (31 * self.weights + gradient) % PRIME

    def state_dict(self):
        return {"weights": self.weights, "history": self.history}

    def load_state_dict(self, state):
        self.weights, self.history = state["weights"].copy(), list(state["history"])


def undisturbed(steps):
    model = Model()
    for index in range(steps):
        model.update(model.gradient(index, ROWS))
    return model.weights.tolist()


class Training(World):
    """`arrivals` has the step in which each newcomer starts. If the job is stuck, it starts anyway.

    Every rank checks its state before each step and at the end.
    """

    def __init__(self, seed, size, arrivals=(), hosts=1, steps=3, min_size=1):
        super().__init__(seed, size, len(arrivals), hosts)
        self.arrivals, self.steps, self.min_size = arrivals, steps, min_size
        self.begun, self.repeats, self._histories = set(), 0, {}
        self.at_first_step = lambda: None

    def train(self, process):
        is_new = process.link.is_newcomer
        while is_new and self.arrivals[process.rank - self.size] not in self.begun and self.clock.now < 3:
            process.compute(0.02)
        model = Model((0, 0, 0)) if is_new else Model()
        job = cc.Elastic(model, min_size=self.min_size, timeout=None, heartbeat_timeout=HEARTBEAT_TIMEOUT)
        for step in job.steps(self.steps):
            assert (step.index, model.weights.tolist()) == (len(model.history), undisturbed(step.index))
            if not self.begun:
                self.began_at = self.clock.now
                self.at_first_step()
            self.begun.add(step.index)
            with step:
                process.compute(0.03)
                gradient = model.gradient(step.index, ROWS[step.comm.rank :: step.comm.size])
                sums = cc.all_reduce(step.comm, np.append(gradient, 1 << process.rank))
            if step.committed:
                self.check_one_group(model)
                model.update(sums[:-1])
                model.history.append(int(sums[-1]))
            self.repeats += not step.committed
        self.check_one_group(model)
        assert model.weights.tolist() == undisturbed(len(model.history) if job.preempted else self.steps)
        self.check_released(process)
        return model.history

    def check_one_group(self, model):
        """A lost rank may have committed a step that the others repeat, but nobody builds on that one."""
        known = self._histories.setdefault(len(model.history), list(model.history))
        assert model.history == known, "two groups have gone on"

    def check_released(self, process):
        for _ in range(2):  # the first drops the transfers, and the second sees that they have ended
            process.progress.poll()
        [job] = process.jobs
        assert all(map(job.carries, process.progress.endpoints)), "an old job's endpoint is left"
        assert [port.owner for port in process.ports if not isinstance(port, Door)] == [job.network]

    def play(self, label, *checks):
        try:
            self.run(self.train)
            for check in (Training.check_ending, *(() if self.has_lost_first_state() else checks)):
                check(self)
        except BaseException as error:
            fates = (f"  {each.rank} on {each.host}: {each.fate!r} {each.result}" for each in self.processes)
            error.add_note("\n".join([label, *fates]))
            raise
        return self

    def has_lost_first_state(self):
        """No job outlives a rank 0 that is lost before another rank has its state."""
        first, *others = self.processes[: self.size]
        is_lost = first.fate == "killed" or "cannot go on" in str(first.fate)
        return is_lost and not self.begun and any("job's state" in str(each.fate) for each in others)

    def having(self, *fates):
        return [each for each in self.processes if each.fate in fates]

    def failures(self):
        """A newcomer that comes too late is none."""
        return [
            each
            for each in self.processes
            if each.fate not in ("finished", "left", "killed")
            and not (
                each.link.is_newcomer and re.search("could join|answers|admitted|job's state", str(each.fate))
            )
        ]

    def check_ending(self):
        finished = self.having("finished")
        assert len({len(each.result) for each in finished}) <= 1, "they end at different steps"
        for each in self.failures() if finished else ():
            assert isinstance(each.fate, cc.PeerLostError)
            reports = each.launcher.reports(Event.DROPPED)
            assert each.rank in [report["process"] for report in reports], "its error would fail the job"


def survivors_finish(training):
    assert not training.failures()


# A death at every point


def calm(seed, size, hosts):
    return Training(seed, size, hosts=hosts, steps=1)


def recovery(seed, size, hosts):
    training = Training(seed, size + 1, hosts=hosts, steps=1)
    training.at_first_step = partial(training.after, 0.03, training.processes[seed % size].kill)
    return training


def admission(seed, size, hosts):
    return Training(seed, size - 1, arrivals=[0], hosts=hosts, steps=3)


def departure(seed, size, hosts):
    training = Training(seed, size, hosts=hosts, steps=2)
    training.at_first_step = partial(training.after, 0.02, training.processes[seed % size].terminate)
    return training


def sweep(scenario, *arguments):
    """Only `calm` has deaths before the first step, while the ranks share their state."""
    trial = scenario(*arguments).play("No death", survivors_finish)
    assert bool(trial.repeats) == (scenario is recovery)
    assert len(trial.having("finished")) == arguments[1] - (scenario is departure)
    for process in trial.processes:
        for act, time in enumerate(process.acts):
            if scenario is calm or time >= trial.began_at:
                training = scenario(*arguments)
                training.at_act[process.rank, act] = training.processes[process.rank].kill
                training.play(f"Rank {process.rank} dies at act {act}", survivors_finish)
                assert not training.at_act, "the run has differed from the trial"


every_scenario = pytest.mark.parametrize("scenario", [calm, recovery, admission, departure])


@every_scenario
def test_a_death_at_every_point(scenario):
    sweep(scenario, 0, 3, 1)


@pytest.mark.slow
@every_scenario
def test_a_death_at_every_point_on_several_hosts(scenario):
    sweep(scenario, 1, 5, 2)


# Random faults


def randomly(seed, faults, *checks, newcomers=2, min_size=1):
    """A job in which each fault strikes once, at a random act of a random rank."""
    random = Random(seed)
    size, steps = random.randint(3, 5), 6
    arrivals = [random.randrange(steps) for _ in range(random.randint(0, newcomers))]
    training = Training(seed, size, arrivals, random.randint(1, 3), steps, min_size)
    for fault in faults:
        process = random.choice(training.processes)
        training.at_act[process.rank, random.randrange(120)] = partial(fault, training, process, random)
    return training.play(f"Seed {seed}", *checks)


def death(training, process, random):
    process.kill()


def double_death(training, process, random):
    process.kill()
    training.after(random.uniform(0, 0.1), random.choice(training.processes).kill)


def sigterm(training, process, random):
    process.terminate()


def sigterm_for_all(training, process, random):
    for each in training.processes:
        training.after(random.uniform(0, 0.2), each.terminate)


def freeze(training, process, random):
    process.freeze(random.uniform(0.5, 4) * HEARTBEAT_TIMEOUT)


def cut_link(training, process, random):
    link = {process, random.choice([each for each in training.processes if each is not process])}
    cut(training, random, lambda one, other: {one, other} == link)


def split(training, process, random):
    cut(training, random, lambda one, other: (one.host == process.host) != (other.host == process.host))


def cut(training, random, parts):
    training.cuts.append(parts)
    training.after(random.choice([0.5, 1, 1.2, 3, 100]) * HEARTBEAT_TIMEOUT, training.cuts.remove, parts)


def deaths(seed):
    return randomly(seed, [death, double_death, sigterm, death], survivors_finish)


def departures(seed):
    def no_step_is_repeated(training):
        assert not training.repeats or training.having("killed")  # a SIGTERM kills before the loop

    return randomly(seed, [sigterm, sigterm], survivors_finish, no_step_is_repeated)


def preemption(seed):
    def none_leaves_early(training):
        assert not training.having("left")

    return randomly(seed, [sigterm_for_all], survivors_finish, none_leaves_early, newcomers=0)


def frozen_rank(seed):
    """One that wakes just as the others give up on it may take some of them with it."""

    def freeze_for_long(training, process, random):
        process.freeze(random.uniform(2.5, 5) * HEARTBEAT_TIMEOUT)

    def the_rest_finish(training):
        assert len(training.failures()) <= 1

    return randomly(seed, [freeze_for_long], the_rest_finish)


def lasting_split(seed):
    def cut_off_first_host(training, process, random):
        training.cuts.append(lambda one, other: (one.host == "host 0") != (other.host == "host 0"))

    def only_halves_stop(training):
        cut_off = sum(each.host == "host 0" for each in training.processes)
        assert training.having("finished") or 2 * cut_off == training.size

    return randomly(seed, [cut_off_first_host], only_halves_stop, newcomers=0)


def anything(seed):
    """The job may stop. Even one cut link can do that, since a rank gives up on whoever another has."""
    faults = Random(-seed).choices([death, double_death, sigterm, freeze, cut_link, split, split], k=3)
    return randomly(seed, faults, min_size=1 + seed % 3)


every_schedule = pytest.mark.parametrize(
    "schedule", [deaths, departures, preemption, frozen_rank, lasting_split, anything]
)


@every_schedule
def test_random_faults(schedule):
    for seed in SEEDS:
        schedule(seed)


@pytest.mark.slow
@every_schedule
def test_many_more_faults(schedule):
    for seed in range(100, 180):
        schedule(seed)


@pytest.mark.parametrize(("size", "hosts"), [(4, 2), (8, 2), (6, 3)])
def test_the_ranks_of_a_side_without_a_quorum_stop_together_and_blame_only_the_rest(size, hosts):
    for seed in range(4):
        training = Training(seed, size, hosts=hosts)
        training.at_first_step = partial(training.cuts.append, lambda one, other: one.host != other.host)
        training.play(f"Seed {seed}")
        for process in training.processes:
            beyond = [each.rank for each in training.processes if each.host != process.host]
            assert list(process.fate.lost_ranks) == beyond
            assert f"only {size - len(beyond)} of {size} ranks" in str(process.fate)
        assert training.clock.now < training.began_at + 2 * HEARTBEAT_TIMEOUT + INQUIRY_SECONDS + 1


def test_a_newcomer_that_cannot_reach_one_rank_does_not_hold_the_job_up_for_ever():
    training = Training(0, 3, arrivals=[0])
    training.cuts.append(lambda one, other: {one.rank, other.rank} == {2, 3})
    training.play("Rank 3 cannot reach rank 2", survivors_finish)
    assert isinstance(training.processes[3].fate, cc.LaunchError)


def test_a_seed_always_gives_the_same_run():
    first, second = (
        [[each.acts for each in anything(seed).processes] for seed in range(3)] for _ in range(2)
    )
    assert first == second
