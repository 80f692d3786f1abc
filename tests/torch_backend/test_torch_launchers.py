"""DDP under torch's launchers, with no MPI, ends with the weights that it has on Gloo."""

import sys
from pathlib import Path

import pytest
import torch
from hosts import virtual_hosts
from support import jobs

JOB = Path(__file__).with_name("ddp_job.py")
OURS = ["collectives", "communicator", "replaced"]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
ENV = {
    "MPI4PY_LIBMPI": "no-such-library",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONWARNINGS": "error::RuntimeWarning",
}


def check(folder, ranks, ways, expected=None):
    results = [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]
    if expected is None:
        assert results[0]["gloo"]["name"] == "gloo"
        expected = results[0]["gloo"]["weights"]
    for result in (each[way] for each in results for way in ways):
        torch.testing.assert_close(result["weights"], expected)
        assert (result["name"], result["on"]) == ("collectives", ("tcp", 2))
        assert result["bytes"] >= 4 * sum(weight.nbytes for weight in expected)
    return expected


@pytest.fixture(scope="module")
def under_torchrun(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    jobs.run(None, *TORCHRUN, "--standalone", JOB, folder, "launched", "gloo", *OURS, env=ENV, timeout=300)
    return folder


def test_torchrun(under_torchrun):
    check(under_torchrun, 2, OURS)


@pytest.mark.slow
def test_torchrun_restarts_the_job_after_a_rank_is_killed(under_torchrun, tmp_path):
    options = "--standalone", "--max-restarts=1"
    jobs.run(None, *TORCHRUN, *options, JOB, tmp_path, "fail-once", *OURS, env=ENV, timeout=300)
    assert (tmp_path / "failed").exists()
    check(tmp_path, 2, OURS, check(under_torchrun, 2, []))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_mp_spawn(tmp_path, method):
    jobs.run(None, JOB, tmp_path, method, "gloo", *OURS, env=ENV, timeout=300)
    check(tmp_path, 2, OURS)


@pytest.mark.slow
def test_a_torchrun_on_each_of_two_hosts(tmp_path):
    if reason := virtual_hosts.obstacle():
        pytest.skip(reason)
    agent = [sys.executable, *TORCHRUN, "--nnodes=2", f"--master-addr={virtual_hosts.address(0)}"]
    script = f'exec {" ".join(agent)} --node-rank=$PMI_RANK "$@"'
    command = "sh", "-c", script, "sh", JOB, tmp_path, "launched", "gloo", *OURS
    jobs.run(
        None, virtual_hosts.__file__, "--", *command, env=ENV | {"GLOO_SOCKET_IFNAME": "nic"}, timeout=300
    )
    check(tmp_path, 4, OURS)
