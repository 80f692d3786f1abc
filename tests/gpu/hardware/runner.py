"""Runs a job's checks on real ranks, with no MPI. If one crashes or hangs, new ranks run the rest."""

import json
import os
import re
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from support import jobs

HERE = Path(__file__).parent
_RESTART_FOR = 120  # seconds of each job, so that a machine on which everything hangs still gets its report

#: The last check of every job, which is made from outside.
ENDING = "the_job_ends_well"


class Outcome(NamedTuple):
    kind: str  # "passed", "failed" or "skipped"
    text: str = ""


def checks_in(*topics):
    """Each check's name, and its id for pytest. The files are not imported, since they may need torch."""
    return {
        name: f"{path}::test_{name}"
        for path in (HERE / f"on_{topic}.py" for topic in topics)
        for name in re.findall(r"^def test_(\w+)", path.read_text(), re.MULTILINE)
    }


def python(ranks, *arguments, env=None, timeout=240):
    """The status and the output of `python arguments...`, on that many ranks or with no launcher."""
    paths = filter(None, [jobs.ROOT, jobs.ROOT / "tests", HERE.parent, os.environ.get("PYTHONPATH")])
    settings = {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONUNBUFFERED": "1",
        "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN"),
        "CUDA_DEVICE_MAX_CONNECTIONS": "32",  # streams that share a hardware queue hold each other up
    }
    env = jobs.TCP | settings | (env or {})
    try:
        done = jobs.run(ranks, *arguments, env=env, cwd=jobs.ROOT, timeout=timeout, check=False)
    except AssertionError as timed_out:
        return None, str(timed_out)
    return done.returncode, done.stdout + done.stderr * bool(done.returncode)


def run(ranks, checks, options, env):
    """The outcome of each of `checks`, and of `ENDING`."""
    outcomes, left, last_restart = {}, dict(checks), time.monotonic() + _RESTART_FOR
    while True:
        status, output, logs = _start(ranks, left.values(), options, env)
        story = Outcome("failed", f"the job ended with status {status}:\n{output[-8000:]}")
        expected = int(any(kind == "failed" for log in logs for _, _, kind, _ in log))
        outcomes[ENDING] = Outcome("passed") if status == expected else story
        if not any(logs):
            return outcomes | dict.fromkeys([*left, ENDING], story)
        for name in list(left):
            reports = [[entry[1:] for entry in log if entry[0] == f"test_{name}"] for log in logs]
            if not any(reports):
                break
            del left[name]
            if not all(each and each[-1][0] == "teardown" for each in reports):
                outcomes[name] = Outcome("failed", f"{_merge(reports).text}\n{story.text}")
                break
            outcomes[name] = _merge(reports)
        if not left or time.monotonic() > last_restart:
            return outcomes | dict.fromkeys(
                left, Outcome("failed", "not run: an earlier check ended the job")
            )


def _start(ranks, ids, options, env):
    plain = ["-q", "--tb=short", "--capture=sys", "-p", "no:cacheprovider", "-p", "hardware.plugin"]
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["-m", "pytest", *plain, f"--logs={folder}", *options, *ids]
        status, output = python(ranks, *arguments, env=env | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
        logs = [Path(folder, str(rank)) for rank in range(ranks)]
        lines = [log.read_text().splitlines() if log.exists() else [] for log in logs]
    return status, output, [list(map(json.loads, each)) for each in lines]


def _merge(reports):
    for wanted in ("failed", "skipped"):
        found = [
            (rank, text) for rank, each in enumerate(reports) for _, kind, text in each if kind == wanted
        ]
        if found:
            failures = "\n\n".join(f"rank {rank}:\n{text}" for rank, text in found)
            return Outcome(wanted, failures if wanted == "failed" else found[0][1])
    return Outcome("passed")
