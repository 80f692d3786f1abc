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

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run_once(tmp_path_factory):
    @cache
    def run(module, backend):
        folder = tmp_path_factory.mktemp(backend)
        env = {"GLOO_SOCKET_IFNAME": INTERFACES[backend], "HF_HUB_OFFLINE": "1"}
        arguments = HERE / "programs_job.py", module, backend, folder
        return folder, jobs.run(RANKS[module], *arguments, env=env, timeout=900, check=False)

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
    results = {}
    for backend in INTERFACES:
        folder, job = run_once(module, backend)
        assert job.returncode == 0, f"on {backend}:\n{job.stderr}"
        results[backend] = [torch.load(folder / f"{rank}.pt")[program] for rank in range(RANKS[module])]

    expected = results["gloo"][0]["weights"]
    assert expected
    for ours, gloos in zip(results["collectives"], results["gloo"], strict=True):
        torch.testing.assert_close(ours["weights"], expected)
        assert (ours["backends"], gloos["backends"]) == (["collectives"], ["gloo"])
        assert ours["bytes"] >= sum(weight.nbytes for weight in expected)
