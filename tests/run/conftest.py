import socket
import subprocess
import sys
import textwrap

import pytest
from spawn.leftovers import eventually, running_in
from support import jobs

#: It begins every script. `report` and `join` stand in for what `init` and `Elastic` tell the launcher.
PRELUDE = """
import os, signal, sys, time
from pathlib import Path

import collectives as cc
from collectives.comm._bootstrap.launcher_link import Event, LauncherLink

link, rank = LauncherLink.of_this_process(), int(os.environ["RANK"])
report = link.report

def join():
    report(Event.JOINED, id=f"id-{link.process}")

def mark(name):
    Path(name).touch()

def wait_for(*names):
    while not all(map(os.path.exists, names)):
        time.sleep(0.01)

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\\n")
"""


class Launchers:
    """Starts `collectives run` in the test's folder, each time in a session of its own."""

    def __init__(self, folder):
        self.folder, self.started = folder, []

    def write(self, source):
        jobs.write_script(self.folder, PRELUDE + textwrap.dedent(source))

    def start(self, line, env=None, **options):
        unset = {"COLLECTIVES_SECRET": "", "MPI4PY_LIBMPI": "no-such-library"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        launcher = subprocess.Popen(
            [sys.executable, "-m", "collectives", "run", *(line.split() if isinstance(line, str) else line)],
            env=jobs.environment(unset | (env or {})),
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            **pipes | options,
        )
        self.started.append(launcher)
        return launcher

    def finish(self, launcher, status=0):
        done = jobs.finish(launcher, 60)
        assert done.returncode == status, f"{done.stdout}\n{done.stderr}"
        return done

    def run(self, line, status=0, env=None, **options):
        return self.finish(self.start(line, env, **options), status)

    def mark(self, name):
        (self.folder / name).touch()

    def wait_for(self, *names):
        assert eventually(lambda: all((self.folder / name).exists() for name in names))

    def wait_to_hear(self, launcher, words):
        assert any(words in line for line in launcher.stderr)


@pytest.fixture
def launchers(tmp_path):
    yield (launchers := Launchers(tmp_path))
    for launcher in launchers.started:
        with launcher:
            launcher.kill()
    assert eventually(lambda: not running_in(tmp_path), 20)


@pytest.fixture
def address():
    """A free port, which the system gives to nobody else during the test."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def training():
    """The source of an elastic job that counts its steps. Each rank runs `then` after its fifth step, and the
    job ends once `until` holds on any."""

    def source(until, then="pass", options=""):
        return f"""
            class Count:
                steps = 0
                def state_dict(self): return {{"steps": self.steps}}
                def load_state_dict(self, state): self.steps = state["steps"]

            job, own_steps = cc.Elastic(count := Count(), {options}), 0
            for step in job.steps(1 << 30):
                with step:
                    is_over = cc.all_reduce(step.comm, int({until}), "max")
                    time.sleep(0.01)
                if step.committed:
                    count.steps, own_steps = count.steps + 1, own_steps + 1
                    if is_over:
                        break
                    if own_steps == 5:
                        {then}
            say(rank, "of", job.comm.size, "agrees" if count.steps == step.index + 1 else "differs")
        """

    return source
