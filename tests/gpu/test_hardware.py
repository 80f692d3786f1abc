"""`pytest tests/gpu -m gpu` checks real GPUs. It needs no MPI and no network, and skips what cannot run.

Starting CUDA is slow, so one job runs many checks, and each test here reports one of them. So that they do
not rot, CI runs the same checks with CuPy on the stand-in, and with torch on the CPU.
"""

import os
import re
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import standin
from hardware import machine, runner
from support import jobs

BENCHMARKS = jobs.ROOT / "benchmarks"
STAND_IN = {"STANDIN_DEVICES": "2", "STANDIN_DELAY_US": "200", "CUDA_VISIBLE_DEVICES": "0,1"}
NO_CUPY = ("cupy", "cupy_backends")


class Job(NamedTuple):
    kit: str
    layout: str  # "alone" and "assert" have one rank, "sharing" two on one GPU, "apart" a GPU for each
    topics: str
    without: tuple[str, ...] = ()

    @property
    def is_real(self):
        return self.kit in ("torch", "cupy")

    @property
    def checks(self):
        return runner.checks_in(*self.topics.split())


ANY_ROAD = "start values streams"
CUPY_JOBS = {
    "alone": f"{ANY_ROAD} nccl",
    "sharing": ANY_ROAD,
    "apart": f"{ANY_ROAD} nccl contexts",
    "assert": "assert",
}
JOBS = [
    *(Job(kit, *each, without=("torch",)) for kit in ("cupy", "cupy-stand-in") for each in CUPY_JOBS.items()),
    Job("torch", "alone", f"{ANY_ROAD} nccl torch torch_nccl"),
    Job("torch", "sharing", f"{ANY_ROAD} torch", without=NO_CUPY),
    Job("torch", "apart", f"{ANY_ROAD} nccl torch torch_nccl contexts"),
    Job("torch", "assert", "assert"),
    Job("torch-cpu", "sharing", "values torch", without=NO_CUPY),
]


def real_gpus(*libraries, least=1):
    """How many to use. It skips the test unless all these libraries have that many."""
    for found in map(machine.ask, libraries):
        if found.gpus < least:
            pytest.skip(f"it needs {least} GPUs" if found.gpus else found.words)
    return 4 if found.gpus >= 4 else min(found.gpus, 2)  # sums and means over these are exact


def needs_pretence(library):
    if library == "torch" and not find_spec("torch"):
        pytest.skip("it needs torch")
    if library == "cupy" and (reason := standin.unavailable()):
        pytest.skip(reason)


def ranks_and_settings(job):
    """It skips the test if this machine cannot run the job."""
    sharing, ranks = job.layout == "sharing", 1 if job.layout in ("alone", "assert") else 2
    env = {"EXPECTED_BACKEND": "tcp" if sharing else "nccl", "COLLECTIVES_GPU_SEND_WAIT": "10"}
    if job.layout == "apart" and job.is_real:
        ranks = real_gpus(job.kit, "nccl", least=2)
    elif job.is_real:
        real_gpus(job.kit, *["nccl"] * (not sharing))
    else:
        needs_pretence(job.kit.partition("-")[0])
        env |= STAND_IN if job.kit == "cupy-stand-in" else {"CUDA_VISIBLE_DEVICES": ""}
    if sharing:
        env["CUDA_VISIBLE_DEVICES"] = (os.environ | env).get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    return ranks, env


@pytest.fixture(autouse=True)
def name_the_hardware(request, figures):
    if request.node.get_closest_marker("gpu") and (
        machine.has_driver() or request.config.option.markexpr == "gpu"
    ):
        figures["hardware"] = machine.describe()


@pytest.fixture(scope="module")
def outcomes():
    return {}


def cases():
    for job in JOBS:
        marks = pytest.mark.gpu if job.is_real else pytest.mark.slow
        for check in [*job.checks, *[runner.ENDING] * (job.layout != "assert")]:
            yield pytest.param(job, check, marks=marks, id=f"{job.kit}-{job.layout}-{check}")


@pytest.mark.parametrize(("job", "check"), list(cases()))
def test_check(request, outcomes, job, check):
    if job not in outcomes:
        ranks, env = ranks_and_settings(job)
        chosen = [getattr(item, "callspec", None) for item in request.session.items]
        wanted = {each.params["check"] for each in chosen if each and each.params.get("job") is job}
        checks = {name: test for name, test in job.checks.items() if name in wanted} or job.checks
        options = [f"--kit={job.kit}", *(f"--without={name}" for name in job.without)]
        outcomes[job] = runner.run(ranks, checks, options, env)
    kind, text = outcomes[job][check]
    if kind == "skipped":
        pytest.skip(text)
    if kind == "failed":
        pytest.fail(text, pytrace=False)


@pytest.mark.slow
def test_a_check_that_fails_or_crashes_hides_no_other(tmp_path):
    needs_pretence("cupy")
    source = """
        import os, collectives as cc

        def test_fails(comm):
            assert comm.rank == 0, "wrong sum"

        def test_crashes(comm):
            os._exit(9) if comm.rank else cc.barrier(comm)

        def test_passes(comm):
            cc.barrier(comm)
    """
    path = jobs.write_script(tmp_path, source)
    checks = {name: f"{path}::test_{name}" for name in ("fails", "crashes", "passes")}
    outcomes = runner.run(2, checks, ["--kit=cupy-stand-in"], STAND_IN)
    assert [outcomes[name].kind for name in checks] == ["failed", "failed", "passed"]
    assert re.fullmatch("(?s)rank 1:.*wrong sum.*", outcomes["fails"].text)
    assert "status 9" in outcomes["crashes"].text


def output_of(ranks, *arguments, **options):
    status, output = runner.python(ranks, *arguments, **options)
    assert status == 0, output
    return output


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_staging_against_a_bare_pinned_copy(figures, library):
    real_gpus(library)
    output = figures[f"staging, {library}"] = output_of(2, BENCHMARKS / "staging.py", library)
    assert re.search(r"\d+( +[\d.]+){7}", output)


@pytest.mark.gpu
def test_the_race_against_raw_nccl_and_torchs(figures):
    options = ["--batches", 5, "--bytes", 1 << 10, 1 << 20, 1 << 26, "--calls", "sum", "out", "async"]
    output = figures["NCCL"] = output_of(real_gpus("nccl"), BENCHMARKS / "gpu.py", *options)
    assert re.search(r"collectives, CuPy +\d", output)
    assert ("torch.distributed" in output) == bool(machine.ask("torch").gpus)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_the_staging_benchmark_runs_without_a_gpu(library):
    needs_pretence(library)
    output = output_of(2, BENCHMARKS / "staging.py", library, "--stand-in", "--bytes", 65536, env=STAND_IN)
    assert re.search(r"65536( +[\d.]+){7}", output)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_race_runs_on_the_stand_in_without_mpi(ranks):
    needs_pretence("cupy")
    calls = ["sum", "mean", "out", "async", "broadcast", "all_gather", "reduce_scatter"]
    output = output_of(
        ranks, BENCHMARKS / "gpu.py", "--stand-in", "--batches", 1, "--calls", *calls, env=STAND_IN
    )
    assert len(re.findall(r"1024  collectives, CuPy +\d", output)) == len(calls)


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "library"), [("nccl", "cupy"), ("nccl", "torch-cuda"), ("tcp", "cupy")])
def test_the_common_suite(backend, library):
    ranks = real_gpus(library.removesuffix("-cuda"), "nccl", least=2)
    first = ["-p", "torch"] * (library == "torch-cuda")  # so that its NCCL is the one that gets loaded
    options = ["--all-ranks", "-o", f"collectives_backend={backend}", "--libraries", library, "-k", library]
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", *first, *options, "tests/suite"]
    assert re.search(r"\d+ passed", output_of(ranks, *arguments, timeout=1200))
