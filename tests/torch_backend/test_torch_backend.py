"""The torch.distributed back end. The checks are in the `checks_*` modules, and run in one job a layout."""

import json
import re
from collections import Counter
from pathlib import Path

import backend_job
import pytest
import torch
from support import jobs
from upstream_left_out import LEFT_OUT

import collectives as cc

HERE = Path(__file__).parent
LAYOUTS = {
    "no launcher": (None, {}, "on a communicator"),
    "one host": (3, {}, "on a communicator"),
    "two hosts": (4, jobs.TWO_HOSTS, "on a communicator"),
    "two hosts without MPI": (4, jobs.TWO_HOSTS | jobs.TCP, "by name"),
}
ABOUT_INIT = (
    "check_rank_and_environment",
    "check_a_store_that_is_not_shared_says_so",
    "check_starting_again",
)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}  # before torch 2.13, a subgroup that asks for Gloo gets it


def checks_of(layout, slow):
    ranks, _, how = LAYOUTS[layout]
    return {
        name: check
        for name, check in backend_job.CHECKS.items()
        if (ranks or 1) >= getattr(check, "ranks", 1) and hasattr(check, "slow") == slow
        if how != "by name" or name not in ABOUT_INIT
    }


def torch_has(check):
    return torch.__version__ >= (getattr(check, "since", None) or "0")


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    by_job = {}

    def of(layout, slow):
        if (layout, slow) not in by_job:
            by_job[layout, slow] = {}  # a job that breaks is not run again for each check
            (ranks, env, how), path = LAYOUTS[layout], tmp_path_factory.mktemp("job") / "failures.json"
            names = [name for name, check in checks_of(layout, slow).items() if torch_has(check)]
            jobs.run(ranks, backend_job.__file__, path, how, *names, env=env | LOOPBACK, timeout=600)
            by_job[layout, slow] = json.loads(path.read_text())
        return by_job[layout, slow]

    return of


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        *(
            pytest.param(layout, name, marks=[pytest.mark.slow] if "two hosts" in layout else [])
            for layout in LAYOUTS
            for name in checks_of(layout, slow=False)
        ),
        *(
            pytest.param("two hosts", name, marks=pytest.mark.slow)
            for name in checks_of("two hosts", slow=True)
        ),
    ],
)
def test_on_real_ranks(failures, layout, name):
    check = backend_job.CHECKS[name]
    if not torch_has(check):
        pytest.skip(f"it needs torch {check.since}")
    if failure := failures(layout, hasattr(check, "slow")).get(name, "the job did not finish"):
        pytest.fail(failure, pytrace=False)


def test_only_two_functions_are_public():
    assert {name for name in vars(cc.torch_backend) if name[0].isalpha()} == {"init", "replace_gloo"}


def test_it_needs_a_communicator_of_processes():
    with pytest.raises(cc.UsageError, match="must be a built-in communicator"):
        cc.torch_backend.init("gloo")
    with pytest.raises(cc.UsageError, match="these 2 ranks are threads"):
        cc.testing.run(2, cc.torch_backend.init)


def test_an_uncaught_error_is_printed_and_ends_the_job(tmp_path):
    source = """
        import torch.distributed as dist
        import collectives as cc

        cc.torch_backend.init(cc.init())
        if dist.get_rank() == 1:
            raise KeyError("no such layer")
        dist.barrier()
    """
    done = jobs.run(2, jobs.write_script(tmp_path, source), check=False)
    assert done.returncode != 0
    assert "[rank 1] KeyError: 'no such layer'" in done.stderr


@pytest.mark.slow
def test_torchs_own_suite_does_as_the_manual_says(tmp_path):
    """The tests of other versions of torch must pass too, but only one version's are counted."""
    left_out = [f"test_{name}" for names in LEFT_OUT.values() for name in names]
    jobs.run(4, HERE / "upstream_job.py", tmp_path, *left_out, env=LOOPBACK, timeout=600)
    outcomes = json.loads((tmp_path / "outcomes.json").read_text())
    counts = Counter(outcomes.values())
    assert {
        name: how for name, how in outcomes.items() if how not in ("passed", "left out", "needs a GPU")
    } == {}
    assert counts["passed"] > 100

    manual = (jobs.ROOT / "docs" / "torch-distributed.md").read_text().partition("## torch's own tests")[2]
    passed, total, version = re.search(r"\*\*(\d+) of the (\d+) tests\*\* .* torch (\S+)'s", manual).groups()
    if torch.__version__.startswith(f"{version}."):
        assert (int(passed), int(total)) == (counts["passed"], len(outcomes))
        table = {why: int(count) for count, why in re.findall(r"^\| (\d+) \| (.*) \|$", manual, re.MULTILINE)}
        excluded = {why: sum(f"test_{name}" in outcomes for name in names) for why, names in LEFT_OUT.items()}
        assert table == {"It skips itself without GPUs": counts["needs a GPU"], **excluded}
