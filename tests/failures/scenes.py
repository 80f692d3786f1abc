"""Jobs that go wrong on purpose. They mostly sleep, so a module's jobs run side by side (see conftest.py)."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil
import pytest
from support import jobs

#: Begins every script. FOR_EVER is far beyond DEADLINE, so a job that ends was not left to sleep it out.
PRELUDE = """\
import os, signal, sys, time
import numpy as np
import collectives as cc
FOR_EVER = 10_000
RANK = int(next(filter(None, map(os.getenv, ["PMI_RANK", "OMPI_COMM_WORLD_RANK", "RANK"])), 0))
def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""
DEADLINE = 240

needs_mpich = pytest.mark.skipif(
    jobs.VENDOR != "mpich", reason="only MPICH can report two hosts on one machine"
)
PLACES = {
    "one host": {},
    "two hosts": jobs.TWO_HOSTS,
    "python path": {"COLLECTIVES_FAST_PATH": "0"},
    "no shared memory": {"COLLECTIVES_SHARED_MEMORY": "0"},
    "tcp": jobs.TCP,
    "tcp, two hosts": jobs.TCP | jobs.TWO_HOSTS,
}
BOTH = ("one host", "two hosts")
ON_TCP = ("tcp", "tcp, two hosts")
EVERYWHERE = BOTH + ON_TCP
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True, eq=False)
class Scene:
    source: str
    ranks: int | None = 2
    env: dict = field(default_factory=dict)
    command: tuple = ("job.py",)  # after `python`
    before: tuple = ()  # before the launcher
    files: dict = field(default_factory=dict)
    meddle: Callable | None = None  # gets the launcher's process once every rank has made a file ready-RANK

    def play(self, folder):
        for name, text in {"job.py": PRELUDE + textwrap.dedent(self.source), **self.files}.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(textwrap.dedent(text))
        launcher = jobs.launcher(self.ranks, self.env)
        inherited = {
            name: value for name, value in jobs.environment().items() if name not in _THREAD_SETTINGS
        }
        inherited["PYTHONPATH"] += os.pathsep + str(Path(__file__).parent)
        job = subprocess.Popen(
            [*self.before, *launcher, sys.executable, *self.command],
            env=inherited | self.env,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        if jobs.VENDOR == "openmpi" and self.ranks:
            threading.Thread(target=_end_idle_launcher, args=(job,), daemon=True).start()
        if self.meddle and _eventually(lambda: len(list(folder.glob("ready-*"))) == self.ranks, DEADLINE):
            self.meddle(job)
        done = jobs.finish(job, DEADLINE)
        return Ran(done.returncode, done.stdout, done.stderr, time.time(), folder)


@dataclass
class Ran:
    status: int
    stdout: str
    stderr: str
    ended: float
    folder: Path

    def __repr__(self):
        return f"status {self.status}\n{self.stdout}\n{self.stderr}"

    def ended_well(self, *lines):
        """Assert status 0, and that the job said these lines."""
        assert self.status == 0, repr(self)
        self.said(*lines)

    def ended_badly(self, *phrases):
        """Assert a non-zero status, these phrases on stderr, and that no process of the job is left."""
        assert self.status != 0, repr(self)
        for phrase in phrases:
            assert phrase in self.stderr, repr(self)
        assert _eventually(lambda: not self._survivors(), 10), self._survivors()

    def said(self, *lines):
        for line in lines:
            assert line in self.stdout.splitlines(), f"no line {line!r} in {self!r}"

    def _survivors(self):
        return [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(self.folder)]


def scene(source, ranks=2, places=("one host",), variants=None, **options):
    """Give the test `ran`: how this script went in each place. With `variants`, once for each of
    them too: a name and the code that takes the place of VARIANT."""
    base = Scene(textwrap.dedent(source), ranks, **options)
    slow = ON_TCP[: len(places) - 1]  # a scene that is only for TCP keeps its last place
    cases = [
        pytest.param(
            replace(base, source=base.source.replace("VARIANT", code), env=base.env | PLACES[place]),
            id="-".join(filter(None, [name, place])),
            marks=[needs_mpich] * (place == "two hosts") + [pytest.mark.slow] * (place in slow),
        )
        for name, code in (variants or {"": ""}).items()
        for place in places
    ]
    return pytest.mark.parametrize("ran", cases, indirect=True)


def press_ctrl_c(job):
    time.sleep(0.5)
    with suppress(ProcessLookupError):
        # Intel's mpirun is a shell script, and a terminal would signal the launcher under it as well.
        launcher = psutil.Process(job.pid).children()[0] if jobs.VENDOR == "intel" else job
        launcher.send_signal(signal.SIGINT)


def _end_idle_launcher(job):
    """Open MPI 5.0's launcher sometimes stays behind when all its ranks have ended."""
    idle = 0
    while job.returncode is None and idle < 30:
        time.sleep(1)
        with suppress(psutil.NoSuchProcess):
            ranks = psutil.Process(job.pid).children()
            idle = 0 if any(rank.status() != psutil.STATUS_ZOMBIE for rank in ranks) else idle + 1
    job.kill()


def _eventually(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return met
