"""The examples that pass messages give one process's results, and their twins in mpi4py give the same."""

import runpy
import sys

import numpy as np
import pytest
from support import jobs

EXAMPLES = jobs.ROOT / "examples"
HEAT, PARTICLES, PIPELINE, WORKERS = (
    EXAMPLES / f"{name}.py" for name in ("heat", "particles", "pipeline", "workers")
)
PROGRAMS = jobs.ROOT / "benchmarks" / "programs.py"


def run_and_load(folder, ranks, *arguments, env=None):
    path = folder / f"{ranks}.npy"
    return jobs.run(ranks, *arguments, f"--output={path}", env=env).stdout, np.load(path)


@pytest.mark.parametrize(
    ("ranks", "size", "env"),
    [
        pytest.param(4, 11, jobs.TWO_HOSTS, id="uneven blocks on two hosts"),
        pytest.param(3, 3, jobs.TCP, id="a row each, without MPI", marks=pytest.mark.slow),
    ],
)
def test_heat(tmp_path, ranks, size, env):
    arguments = HEAT, f"--size={size}", "--tolerance=1e-9"
    text, plate = run_and_load(tmp_path, None, *arguments)
    text_of_many, plate_of_many = run_and_load(tmp_path, ranks, *arguments, env=env)
    assert text_of_many == text
    np.testing.assert_array_equal(plate_of_many, plate)

    whole = np.pad(plate, 1)
    whole[0], whole[:, 0] = np.sin(np.linspace(0, np.pi, size + 2)), np.linspace(0, 0.5, size + 2)
    means = (whole[:-2, 1:-1] + whole[2:, 1:-1] + whole[1:-1, :-2] + whole[1:-1, 2:]) / 4
    assert means == pytest.approx(plate, abs=1e-8)

    *picture, _ = text.splitlines()
    top, bottom = (" .:-=+*#%@".index(row[len(row) // 2]) for row in (picture[0], picture[-1]))
    assert top > bottom


@pytest.mark.slow
@pytest.mark.parametrize(("count", "env"), [(500, jobs.TWO_HOSTS), (1, jobs.TCP)])
def test_particles(tmp_path, count, env):
    arguments = PARTICLES, f"--count={count}", "--steps=300"
    text, gas = run_and_load(tmp_path, None, *arguments)
    text_of_3, gas_of_3 = run_and_load(tmp_path, 3, *arguments, env=env)
    assert text_of_3 == text
    np.testing.assert_array_equal(gas_of_3, gas)

    # A path that bounces between two walls is a straight line, folded.
    example = runpy.run_path(PARTICLES)
    start = example["release"](count, reach=0.25)
    straight = start["position"] + 300 * example["TIME_STEP"] * start["velocity"]
    assert gas["id"].tolist() == list(range(count))
    assert gas["position"] == pytest.approx(1 - abs(straight % 2 - 1), abs=1e-9)
    np.testing.assert_array_equal(abs(gas["velocity"]), abs(start["velocity"]))


@pytest.mark.slow
def test_particles_end_on_the_rank_of_their_slice(tmp_path):
    source = f"""
        import sys
        sys.path.append({str(EXAMPLES)!r})
        import collectives as cc
        import particles

        with cc.init() as comm:
            gas = particles.release(300 if comm.rank == 0 else 0, reach=1.0)
            x = particles.simulate(comm, gas, 5)["position"][:, 0]
            assert comm.rank / 3 <= x.min() and x.max() <= (comm.rank + 1) / 3
            assert cc.all_reduce(comm, len(x)) == 300
    """
    jobs.run(3, jobs.write_script(tmp_path, source))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chunk", "env"),
    [pytest.param(7, jobs.TWO_HOSTS, id="many tasks"), pytest.param(10_000, jobs.TCP, id="an idle worker")],
)
def test_workers(chunk, env):
    arguments = WORKERS, "--below=10000", f"--chunk={chunk}"
    alone, shared = jobs.run(None, *arguments).stdout, jobs.run(3, *arguments, env=env).stdout
    assert shared == alone == "Primes below 10,000: 1,229, of which the last is 9,973\n"


@pytest.mark.slow
def test_pipeline():
    alone, staged = (jobs.run(ranks, PIPELINE).stdout for ranks in (None, 2))
    assert staged == alone
    losses = [float(line.split()[-1]) for line in staged.splitlines()]
    assert losses[-1] < losses[0] / 3


@pytest.mark.parametrize(
    ("example", "argument"),
    [
        ("heat", "--tolerance=0"),
        ("heat", "--tolerance=nan"),
        ("particles", "--count=0"),
        ("particles", "--steps=-1"),
        ("workers", "--below=2"),
        ("workers", "--chunk=0"),
    ],
)
def test_a_bad_argument_is_refused_before_the_job_starts(monkeypatch, capsys, example, argument):
    monkeypatch.setattr(sys, "argv", [example, argument])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(EXAMPLES / f"{example}.py", run_name="__main__")
    assert argument.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "arguments", "message"),
    [
        (3, [HEAT, "--size=2"], "--size must be at least 3"),
        (2, [HEAT, "--size=4", "--output=missing/plate.npy"], "--output cannot be written"),
        (2, [PARTICLES, "--count=4", "--output=missing/gas.npy"], "--output cannot be written"),
        (None, [PROGRAMS], "2 ranks or more"),
    ],
)
def test_a_job_that_cannot_be_done_says_why(tmp_path, ranks, arguments, message):
    done = jobs.run(ranks, *arguments, cwd=tmp_path, check=False)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "only", "names"),
    [(3, [], ["cg", "heat", "fft", "particles", "workers"]), (4, ["--only=heat"], ["heat"])],
)
def test_the_twins_agree_and_are_no_shorter(ranks, only, names):
    done = jobs.run(ranks, PROGRAMS, "--small", "--seconds=0", *only, timeout=300)
    _, *rows = map(str.split, done.stdout.splitlines())
    assert [row[0] for row in rows] == names
    assert all(0 < int(ours) <= int(twin) for *_, ours, twin in rows)
