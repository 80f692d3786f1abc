"""Short runs of soak.py."""

from pathlib import Path

import pytest
from soak import Soak
from support import jobs

import collectives as cc

SMALL_PIECES = {"COLLECTIVES_SLOT_BYTES": "4096", "COLLECTIVES_SEGMENT_BYTES": "4096"}


@pytest.mark.parametrize(
    ("ranks", "env"),
    [
        pytest.param(2, {}, id="one host"),
        pytest.param(3, SMALL_PIECES, id="small pieces"),
        pytest.param(2, jobs.TCP, id="tcp", marks=pytest.mark.slow),
        pytest.param(
            4,
            jobs.TWO_HOSTS,
            id="two hosts",
            marks=pytest.mark.skipif(jobs.VENDOR != "mpich", reason="only MPICH can report two hosts"),
        ),
    ],
)
def test_real_ranks(ranks, env):
    script = Path(__file__).with_name("soak.py")
    done = jobs.run(ranks, script, "--operations=1500", "--cycles=50", f"--seed={ranks}", env=env)
    assert done.stdout.splitlines()[-1].startswith("1500 operations, 50 cycles")


@pytest.mark.parametrize("ranks", [1, 3])
def test_threads(ranks):
    def soak(comm):
        run = Soak(comm, seed=ranks)
        run.run(500)
        run.cycle(20)
        return comm.stats()["calls"]

    assert min(cc.testing.run(ranks, soak)) >= 500
