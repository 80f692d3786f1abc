"""The torch.distributed back end. The checks are in the `checks_*` modules, and run in one job a layout."""

import json
import re
from pathlib import Path

import backend_job
import pytest
from support import jobs

import collectives as cc

HERE = Path(__file__).parent
LAYOUTS = {"no launcher": (None, {}), "one host": (3, {}), "two hosts": (4, jobs.TWO_HOSTS)}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    by_layout = {}

    def of(layout):
        if layout not in by_layout:
            by_layout[layout] = {}  # a job that breaks is not run again for each check
            (ranks, env), path = LAYOUTS[layout], tmp_path_factory.mktemp("job") / "failures.json"
            jobs.run(ranks, backend_job.__file__, path, env=env, timeout=300)
            by_layout[layout] = json.loads(path.read_text())
        return by_layout[layout]

    return of


@pytest.mark.parametrize(
    ("layout", "check"),
    [
        (layout, name)
        for layout, (ranks, _) in LAYOUTS.items()
        for name, check in backend_job.CHECKS.items()
        if backend_job.applies(check, ranks or 1)
    ],
)
def test_on_real_ranks(failures, layout, check):
    if failure := failures(layout).get(check, "the job did not finish"):
        pytest.fail(failure, pytrace=False)


def test_only_init_is_public():
    assert [name for name in vars(cc.torch_backend) if name[0].isalpha()] == ["init"]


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


def test_torchs_own_suite_does_as_the_manual_says(tmp_path):
    manual = (jobs.ROOT / "docs" / "torch-distributed.md").read_text().partition("## torch's own tests")[2]
    claim = re.search(r"\*\*(\d+) of the (\d+) tests\*\*", manual)
    table, _, gpu_list = manual.partition("<details>")
    rows = re.findall(r"^\| (\d+) \|.*\| (`.*`) \|$", table, re.MULTILINE)
    left_out = [f"test_{name}" for _, names in rows for name in re.findall(r"`(\w+)`", names)]
    need_gpus = {f"test_{name}" for name in re.findall(r"`(\w+)`", gpu_list)}
    assert all(int(count) == names.count("`") // 2 for count, names in rows)
    assert f"| {len(need_gpus)} |" in table

    jobs.run(4, HERE / "upstream_job.py", tmp_path, *left_out, timeout=600)
    outcomes = json.loads((tmp_path / "outcomes.json").read_text())
    expected = dict.fromkeys(outcomes, "passed")
    expected |= dict.fromkeys(left_out, "left out") | dict.fromkeys(need_gpus, "needs a GPU")
    assert outcomes == expected
    assert (int(claim[1]), int(claim[2])) == (list(outcomes.values()).count("passed"), len(outcomes))
