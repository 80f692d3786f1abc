"""Small training jobs for cc.Elastic, whose every step leaves a mark on the weights, and ways to run them."""

import json
import os
import signal
import textwrap
import time
from functools import cache
from typing import NamedTuple

import numpy as np

import collectives as cc
from collectives.comm._bootstrap.launcher_link import LauncherLink
from collectives.comm._system import launchers

ROWS, BATCH, FEATURES = 240, 24, 6
RANK = launcher.rank if (launcher := launchers.detect()) else 0
IS_NEWCOMER = bool((link := LauncherLink.of_this_process()) and link.is_newcomer)

_random = np.random.default_rng(0)
INPUTS, TARGETS = _random.normal(size=(ROWS, FEATURES)), _random.normal(size=(ROWS, 2))


class State:
    def __init__(self, **values):
        vars(self).update(values)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class WithNumpy:
    """Linear regression with momentum. Each process starts from weights of its own."""

    def __init__(self, seed=RANK):
        weights = np.random.default_rng(seed).normal(size=(FEATURES, 2))
        self.objects = [state := State(weights=weights, velocity=np.zeros_like(weights))]
        self.state = state

    def connect(self, comm):
        pass

    def backward(self, comm, rows, at):
        self.gradient = INPUTS[rows].T @ (INPUTS[rows] @ self.state.weights - TARGETS[rows])
        at("backward")
        self.gradient = self.summed(comm, self.gradient) / BATCH

    def summed(self, comm, gradient):
        return cc.all_reduce(comm, gradient)

    def update(self):
        self.state.velocity = 0.9 * self.state.velocity + self.gradient
        self.state.weights = self.state.weights - 0.01 * self.state.velocity

    def values(self):
        return self.state.weights.ravel().tolist()


class WithCupy(WithNumpy):
    def summed(self, comm, gradient):
        import cupy

        return cupy.asnumpy(cc.all_reduce(comm, cupy.asarray(gradient)))


class WithTorch:
    """It has SyncBatchNorm and GradientSync, which are built once."""

    def __init__(self, seed=RANK, width=8, overlap=None):
        import torch
        from torch import nn

        torch.manual_seed(seed)
        layers = nn.Linear(FEATURES, width, bias=False), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 2)
        self.model = nn.Sequential(*layers).double()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9, weight_decay=0.1)
        self.objects, self.overlap = [self.model, self.optimizer], overlap
        self.inputs, self.targets = torch.tensor(INPUTS), torch.tensor(TARGETS)

    def connect(self, comm):
        cc.SyncBatchNorm.convert(comm, self.model)
        self.sync = cc.GradientSync(comm, self.model, overlap=self.overlap)

    def backward(self, comm, rows, at):
        with self.sync(count=len(rows)):
            loss = (self.model(self.inputs[rows]) - self.targets[rows]).square().sum()
            at("backward")
            loss.backward()

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()  # here, it does not clear what an unfinished step has left

    def values(self):
        return [x for each in self.model.state_dict().values() for x in each.double().flatten().tolist()]


def say(event, **details):
    os.write(1, json.dumps({"event": event, "launched_as": RANK, **details}).encode() + b"\n")


def send(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def train(training, steps, hook=lambda step, point: None, **options):
    """Returns the result. `hook` is called at the points "begin", "backward", "end" and "committed"."""
    tally = State(digest=0, steps=0)  # exact, and it forgets nothing
    job = cc.Elastic(*training.objects, tally, **options)
    training.connect(job.comm)
    sizes, tries = [], 0
    for step in job.steps(steps):
        tries += 1
        with step:
            hook(step, "begin")
            epoch, place = divmod(step.index, ROWS // BATCH)
            rows = cc.batches(step.comm, ROWS, BATCH, seed=epoch)[place]
            training.backward(step.comm, rows, lambda point, step=step: hook(step, point))
            mark = cc.all_reduce(job.comm, int((rows**2).sum()))
            hook(step, "end")
        if step.committed:
            training.update()
            tally.digest, tally.steps = (tally.digest * 31 + mark) % (2**61 - 1), tally.steps + 1
            sizes += [step.comm.size] * (sizes[-1:] != [step.comm.size])
            tries -= 1
            hook(step, "committed")
    return vars(tally) | {
        "values": training.values(),
        "sizes": sizes,
        "repeats": tries,
        "rank": job.comm.rank,
        "backend": job.comm.backend,
        "preempted": job.preempted,
    }


def faults(*plan):
    """A hook. Each fault is a launched rank, a step, a point, and perhaps a signal other than SIGKILL."""

    def hook(step, point):
        for rank, index, where, *number in plan:
            if (rank, index, where) == (RANK, step.index, point) and not IS_NEWCOMER:
                send(*number)

    return hook


def until_size(size, after, hook):
    """A hook that holds the job back from a step on, until newcomers have made it that large again."""

    def patient(step, point):
        hook(step, point)
        if point == "committed" and step.index >= after and step.comm.size < size:
            time.sleep(0.25)

    return patient


@cache
def undisturbed(kind, steps):
    return train(kind(seed=0), steps, backend="noop")


def assert_undisturbed(result, kind):
    expected = undisturbed(kind, result["steps"])
    assert (result["steps"], result["digest"]) == (expected["steps"], expected["digest"])
    np.testing.assert_allclose(result["values"], expected["values"], rtol=0, atol=1e-9)


class Ran(NamedTuple):
    status: int
    events: list[dict]
    stderr: str

    @classmethod
    def of(cls, done):
        lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
        return cls(done.returncode, list(map(json.loads, lines)), done.stderr)

    def all(self, event):
        return sorted(
            (each for each in self.events if each["event"] == event), key=lambda e: e["launched_as"]
        )

    def results(self, kind, launched_as):
        """Those of a job that has ended well on just those ranks, as one process would have."""
        results = self.all("result")
        assert (self.status, [each["launched_as"] for each in results]) == (0, launched_as), self.stderr
        for each in results:
            assert_undisturbed(each, kind)
        return results


PRELUDE = "import os, signal, sys, time\nimport collectives as cc\nfrom support.elastic import *\n"


def write_script(folder, source):
    (path := folder / "job.py").write_text(PRELUDE + textwrap.dedent(source))
    return path


def run_command(size, *options):
    return ["-m", "collectives", "run", "-n", str(size), *map(str, options)]
