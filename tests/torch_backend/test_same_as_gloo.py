"""Real programs end with the same weights here as on Gloo."""

import re
from functools import cache
from pathlib import Path

import pytest
import torch
from support import jobs

HERE = Path(__file__).parent
RANKS = {"programs_torch": 4, "programs_frameworks": 2}
# Gloo stays on loopback in its own job. In ours it cannot start, so it carries nothing.
INTERFACES = {"gloo": "lo", "collectives": "no-such-device"}
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]

pytestmark = pytest.mark.slow


def environment(backend):
    return {"GLOO_SOCKET_IFNAME": INTERFACES[backend], "HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def run_once(tmp_path_factory):
    @cache
    def run(backend, module):
        folder = tmp_path_factory.mktemp(backend)
        arguments = HERE / "programs_job.py", module, backend, folder
        return folder, jobs.run(RANKS[module], *arguments, env=environment(backend), timeout=900, check=False)

    return run


@pytest.mark.parametrize(
    ("module", "program"),
    [
        (module, program)
        for module in RANKS
        for program in re.findall(r"^def (train_\w+)", (HERE / f"{module}.py").read_text(), re.MULTILINE)
    ],
)
def test_the_weights_match(run_once, module, program):
    compare(run_once("gloo", module), run_once("collectives", module), RANKS[module], program)


@pytest.mark.parametrize(
    ("launcher", "when", "programs"),
    [
        pytest.param(TORCHRUN, "after", ["train_with_accelerate", "train_with_transformers"], id="torchrun"),
        pytest.param([], "before", ["train_with_lightning"], id="Lightning's launcher"),
    ],
)
def test_libraries_that_ask_for_gloo_get_us_without_mpi(run_once, tmp_path, launcher, when, programs):
    env = environment("collectives") | {"MPI4PY_LIBMPI": "no-such-library"}
    arguments = *launcher, HERE / "unchanged_job.py", tmp_path, when, *programs
    job = jobs.run(None, *arguments, env=env, cwd=tmp_path, timeout=900, check=False)
    for program in programs:
        compare(run_once("gloo", "programs_frameworks"), (tmp_path, job), 2, program)


def compare(on_gloo, on_ours, ranks, program):
    results = []
    for folder, job in (on_gloo, on_ours):
        assert job.returncode == 0, job.stderr
        results.append([torch.load(folder / f"{rank}.pt")[program] for rank in range(ranks)])

    expected = results[0][0]["weights"]
    assert expected
    for gloos, ours in zip(*results, strict=True):
        torch.testing.assert_close(ours["weights"], expected)
        assert (ours["backends"], gloos["backends"]) == (["collectives"], ["gloo"])
        assert ours["bytes"] >= sum(weight.nbytes for weight in expected)
