"""Kills ranks of an elastic job at seeded moments, and compares its weights with one undisturbed process's.

    PYTHONPATH=tests python tests/elastic/chaos.py --kills 200 --library torch

A victim is the present rank 0, any process, or two at once. Some kills come while the job is still recovering
or admitting. The second half spares one rank, whose memory, descriptors and threads must stay flat. SIGTERM
ends the job.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random

import psutil
from support import elastic, jobs

KINDS = {"numpy": elastic.WithNumpy, "torch": elastic.WithTorch}
SIZE = 4
SETTLED = 5  # steps after a change, when a rank reports
PATIENCE = 120


def be_a_rank(library, log):
    me, comm, steps = psutil.Process(), None, 0

    def hook(step, point):
        nonlocal comm, steps
        if point == "committed":
            time.sleep(0.002)  # leaves the newcomers a core
            comm, steps = step.comm, steps + 1 if step.comm is comm else 0
            if steps == SETTLED:
                used = {
                    "bytes": me.memory_info().rss,
                    "descriptors": me.num_fds(),
                    "threads": me.num_threads(),
                }
                with open(log, "a") as file:
                    file.write(
                        json.dumps({"pid": me.pid, "rank": comm.rank, "size": comm.size, **used}) + "\n"
                    )

    elastic.say("result", **elastic.train(KINDS[library](), 10**9, hook))


class Killer:
    def __init__(self, launcher, log, seed):
        self.launcher, self.log, self.random = launcher, log, Random(seed)
        self.killed, self.kinds = set(), Counter()

    def reports(self):
        return [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]

    def members(self):
        """The latest report of each live process that has made one."""
        return {each["pid"]: each for each in self.reports() if each["pid"] not in self.killed}

    def ranks(self):
        keepers = psutil.Process(self.launcher.pid).children()
        found = []
        for keeper in keepers:
            with suppress(psutil.NoSuchProcess):
                found += [rank.pid for rank in keeper.children() if rank.pid not in self.killed]
        return sorted(found)

    def wait_until_whole(self):
        deadline = time.monotonic() + PATIENCE
        while [each["size"] for each in self.members().values()] != [SIZE] * SIZE:
            assert self.launcher.poll() is None, "the job has ended"
            assert time.monotonic() < deadline, f"the job has not grown again: {self.members()}"
            time.sleep(0.01)

    def strike(self, most, spared):
        """From a whole job, up to three blows in quick succession."""
        members = self.members()
        spared = spared or self.random.choice(sorted(members))
        for blow in range(self.random.choice([1, 1, 2, 3])):
            time.sleep(self.random.uniform(0, self.random.choice([0.01, 0.08, 0.5])))
            others = [pid for pid in self.ranks() if pid != spared]
            first = [pid for pid in others if not blow and members[pid]["rank"] == 0]
            kind = self.random.choice(["rank 0"] * len(first) + ["one", "two at once"])
            victims = first if kind == "rank 0" else self.random.sample(others, len(others))
            victims = victims[: min(2 if kind == "two at once" else 1, most - len(self.killed))]
            for pid in victims:
                os.kill(pid, signal.SIGKILL)
            self.killed.update(victims)
            self.kinds[kind] += len(victims)
            self.kinds["soon after another"] += len(victims) * bool(blow)


def main(kills, library, seed, folder):
    log, output, errors = (Path(folder, name) for name in ("log", "output", "errors"))
    log.touch()
    command = *elastic.run_command(SIZE, "--restarts", kills), __file__, "--library", library, "--log", log
    with output.open("w") as stdout, errors.open("w") as stderr:
        launcher = psutil.Popen(
            [sys.executable, *command], env=jobs.environment(), stdout=stdout, stderr=stderr
        )
    killer, spared = Killer(launcher, log, seed), None
    try:
        while True:
            killer.wait_until_whole()
            if len(killer.killed) == kills:
                break
            if not spared and len(killer.killed) >= kills // 2:
                spared = min(killer.members().values(), key=lambda each: each["rank"])["pid"]
            killer.strike(kills, spared)
        launcher.terminate()
        assert launcher.wait(PATIENCE) == 0
        assert "Traceback" not in errors.read_text()
    except BaseException:
        print(errors.read_text()[-6000:], file=sys.stderr)
        raise
    finally:
        with suppress(psutil.NoSuchProcess):
            launcher.kill()

    results = [json.loads(line) for line in output.read_text().splitlines()]
    assert len(results) == SIZE and len({each["steps"] for each in results}) == 1
    for result in results:
        elastic.assert_undisturbed(result, KINDS[library])
    expected = elastic.undisturbed(KINDS[library], results[0]["steps"])["values"]
    error = max(abs(a - b) for a, b in zip(results[0]["values"], expected, strict=True))
    print(f"{kills} kills {dict(killer.kinds)}, {results[0]['steps']} steps, largest difference {error:.1e}")

    reports = [each for each in killer.reports() if each["pid"] == spared and each["size"] == SIZE]
    early, late = reports[: len(reports) // 2], reports[len(reports) // 2 :]
    for name, slack in (("descriptors", 3), ("threads", 1), ("bytes", 4 << 20)):
        before, after = (min(each[name] for each in some) for some in (early[-3:], late[-3:]))
        print(f"{name} of one rank: {reports[0][name]} at first, then {before}, and {after} at the end")
        assert after <= before + slack, f"its {name} grow"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--library", choices=KINDS, default="numpy")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.log:
        be_a_rank(arguments.library, arguments.log)
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(arguments.kills, arguments.library, arguments.seed, folder)
