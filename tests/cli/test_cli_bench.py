"""bench: its figures, its rivals, and that it really counts wrong values."""

import json

import numpy as np
import pytest
import standin
from support import jobs
from support.values import ALGORITHMS, DTYPES, ops_for, reduced

import collectives as cc
from collectives._cli import contenders
from collectives._cli.workloads import WORKLOADS, Case, spoiled
from collectives.comm._base.dtypes import dtype_named
from collectives.topology import OPERATIONS


def cases(operation, rank, size):
    for dtype in DTYPES:
        for op in ops_for(dtype) if WORKLOADS[operation].reduces else [None]:
            yield Case(operation, dtype_named(dtype), rank, size, op, root=size - 1)


@pytest.mark.parametrize("operation", WORKLOADS)
def test_right_results_count_as_right(operation):
    def check(comm):
        for case in cases(operation, comm.rank, comm.size):
            for algorithm in ALGORITHMS if operation in OPERATIONS else [None]:
                contender = contenders.ours(comm, case, "numpy", algorithm)
                assert contenders.count_wrong(comm, contender, case, case.count(700)) == 0

    cc.testing.run(3, check)


@pytest.mark.parametrize("operation", sorted(set(WORKLOADS) - {"barrier"}))
def test_an_operation_that_does_nothing_is_caught(operation):
    for case in cases(operation, 0 if operation == "broadcast" else 2, 3):
        count = case.count(3000)
        expected = case.expected(count)
        trial = contenders.prepare(
            lambda x, out: contenders.Trial(None, lambda _: out), case, count, expected
        )
        wrong = case.wrong(trial.read(None), expected)
        assert wrong > expected.size / 5 if case.workload.in_place else wrong == expected.size > 0
        assert case.wrong(None, expected) == case.wrong(spoiled(expected), expected) == expected.size


@pytest.mark.parametrize("dtype", ["float8_e5m2", "bfloat16", "int8", "uint8", "complex64"])
def test_inputs_are_exact_in_any_order_and_every_rank_matters(dtype):
    size, count = 40, 25_000
    for op in {"sum", "prod"}:
        ranks = [Case("all_reduce", dtype_named(dtype), rank, size, op) for rank in range(size)]
        inputs, expected = [case.input(count) for case in ranks], ranks[0].expected(count)
        stepwise = inputs[-1]
        for each in inputs[-2::-1]:  # backwards, and rounding at every step
            stepwise = reduced([stepwise, each], op)
        assert ranks[0].wrong(stepwise, expected) == 0
        assert ranks[0].wrong(reduced(inputs[1:], op), expected) > 0
        assert ranks[0].wrong(np.roll(expected, 4096), expected) > count / 2


def test_wrong_values_are_counted_and_fail_the_command(cli, monkeypatch):
    def faulty(comm, x, root):
        x[:3] += 1
        return x

    monkeypatch.setattr(cc, "broadcast", faulty)
    shown = cli("bench", "broadcast", "--sizes", "8,1K", "-n", 2, status=1).stdout
    assert [line.split()[-1] for line in shown.splitlines()[4:6]] == ["2", "3"]
    assert "FAILED: 5 wrong values" in shown


def test_the_sweep_ends_at_the_largest_size(cli):
    report = json.loads(
        cli("bench", "-b", "1", "-e", "300", "-f", 8, "-d", "int16", "-n", 1, "--json").stdout
    )
    assert [(row["bytes"], row["count"]) for row in report["results"]] == [
        (2, 1),
        (8, 4),
        (64, 32),
        (300, 150),
    ]


def test_figures_on_real_ranks(job, tmp_path):
    words = ("all_gather", "--sizes", "1000,64K", "--time", "5ms", "--compare", "mpi")
    done = job(3, "bench", *words, "--json", "b.json", "--plot", "b.png")
    assert done.stdout.count("#wrong") == 1
    rows = json.loads((tmp_path / "b.json").read_text())["results"]
    assert [row["bytes"] for row in rows] == [996, 65532]
    for row in rows:
        for figures in (row, row["compare"]["mpi"]):
            assert figures["algbw_GBps"] == pytest.approx(row["bytes"] / figures["time_us"] / 1e3)
            assert figures["busbw_GBps"] == pytest.approx(figures["algbw_GBps"] * 2 / 3)
            assert figures["wrong"] == 0
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


def test_on_tcp_mpi_is_left_out_with_the_reason(job):
    words = ("--backend", "tcp", "--sizes", "8,64K", "-n", 2, "--compare", "mpi", "--json")
    report = json.loads(job(2, "bench", *words, env=jobs.TCP | jobs.TWO_HOSTS).stdout)
    assert (report["backend"], report["ranks"], report["hosts"]) == ("tcp", 2, 2)
    assert [(row["wrong"], row["compare"]) for row in report["results"]] == [(0, {})] * 2
    assert "starts no MPI job" in report["skipped"]["mpi"]


def test_a_missing_mpi_is_left_out_with_the_reason(job):
    done = job(
        None, "bench", "--sizes", 8, "-n", 1, "--compare", "mpi", env={"MPI4PY_LIBMPI": "no-such-library"}
    )
    assert "mpi was left out: no MPI library could be loaded" in done.stdout


@pytest.mark.slow
def test_gloo_is_a_rival_under_torchrun(torchrun):
    report = json.loads(torchrun("bench", "--sizes", "4K", "-n", 2, "--compare", "gloo", "--json").stdout)
    assert (report["backend"], report["results"][0]["compare"]["gloo"]["wrong"]) == ("tcp", 0)


def test_rivals_run_every_operation(tmp_path):
    pytest.importorskip("torch")
    lines = {name: [name, "--library", "torch"] + ["-r", "1"] * w.rooted for name, w in WORKLOADS.items()}
    lines |= {
        "bool": ["--dtype", "bool", "--library", "shared"],
        "moved": ["all_gather", "--dtype", "float8_e5m2", "--library", "torch"],
        "narrow": ["--dtype", "float8_e5m2"],
    }
    script = f"""
        from collectives._cli import main
        for name, words in {lines}.items():
            common = ["--sizes", "4K", "-n", "1", "--compare", "mpi,gloo", "--json", name]
            assert main(["bench", *words, *common]) == 0
    """
    jobs.run(2, jobs.write_script(tmp_path, script), cwd=tmp_path)
    for name in lines:
        report = json.loads((tmp_path / name).read_text())
        wrong = {rival: figures["wrong"] for rival, figures in report["results"][0]["compare"].items()}
        if name == "narrow":
            assert (wrong, sorted(report["skipped"])) == ({}, ["gloo", "mpi"])
        else:
            assert wrong == {"mpi": 0, "gloo": 0}, (name, report["skipped"])


@pytest.mark.skipif(bool(standin.unavailable()), reason=str(standin.unavailable()))
def test_gpus_get_cupy_arrays(job):
    prelude = "import standin; standin.install(2, delay_us=200)"
    report = json.loads(
        job(2, "bench", "reduce_scatter", "-e", "2K", "-n", 1, "--json", prelude=prelude).stdout
    )
    assert (report["backend"], report["library"]) == ("nccl", "cupy")
    assert {row["wrong"] for row in report["results"]} == {0}
