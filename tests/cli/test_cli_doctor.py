"""doctor: each problem is provoked, and must come with its remedy."""

import pytest
import standin

needs_gpus = pytest.mark.skipif(bool(standin.unavailable()), reason=str(standin.unavailable()))
ON_RANK_1 = "from collectives.comm._system.launchers import detect\nif detect().rank == 1: "


def finding(done, status, topic):
    """The text of the one such finding, with the line below it, where a remedy stands."""
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    found = [at for at, line in enumerate(lines) if line.startswith(f"{status} {topic} ")]
    assert len(found) == 1, done.stdout
    assert lines[found[0] + 1].startswith("Remedy: ") == (status != "ok")
    return "\n".join(lines[found[0] : found[0] + 2])


def test_a_healthy_process(job):
    done = job(None, "doctor")
    assert "vectors" in finding(done, "ok", "C core")
    assert "MULTIPLE" in finding(done, "ok", "thread level")
    assert "2 threads" in finding(done, "ok", "round trip")
    assert "No problems found" in done.stdout


def test_a_slow_job_gets_warnings(job):
    prelude = f"import os, numpy; os.sched_setaffinity(0, {{0}})\n{ON_RANK_1}numpy.__version__ = '2.0.99'"
    env = {
        "MPI4PY_RC_THREAD_LEVEL": "serialized",
        "COLLECTIVES_SHARED_MEMORY": "0",
        "COLLECTIVES_FAST_PATH": "0",
    }
    done = job(2, "doctor", prelude=prelude, env=env)
    assert "2 ranks" in finding(done, "ok", "launcher")
    assert "2.0.99 on rank 1" in finding(done, "warning", "versions")
    assert "0.5 for each rank" in finding(done, "warning", "cores")
    assert "SERIALIZED" in finding(done, "warning", "thread level")
    assert "Unset COLLECTIVES_SHARED_MEMORY" in finding(done, "warning", "shared memory")
    assert "Unset COLLECTIVES_FAST_PATH" in finding(done, "warning", "fast path")
    assert "on 2 ranks" in finding(done, "ok", "round trip")


def test_without_the_core_it_says_what_is_lost(job):
    done = job(
        2,
        "doctor",
        prelude="import os, sys\n"
        + (
            "if '1' in (os.getenv('PMI_RANK'), os.getenv('OMPI_COMM_WORLD_RANK')):"
            " sys.modules['collectives.comm._core'] = None"
        ),
    )
    assert all(
        text in finding(done, "warning", "C core") for text in ("rank 1", "Lost: shared", "C compiler")
    )
    assert "rank 0" in finding(done, "ok", "C core")
    finding(done, "ok", "round trip")


def test_wrong_values_are_fatal(job):
    prelude = (
        "import collectives as cc; real = cc.all_gather\n"
        f"{ON_RANK_1}cc.all_gather = lambda *a, **k: real(*a, **k)[::-1]"
    )
    assert "all_gather of 64 B" in finding(job(2, "doctor", prelude=prelude, status=1), "fatal", "round trip")


def test_a_missing_mpi_is_fatal_and_the_rest_is_still_checked(job, tmp_path):
    done = job(None, "doctor", env={"MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")}, status=1)
    assert "tensor-collectives[mpich]" in finding(done, "fatal", "start-up")
    finding(done, "ok", "C core")


def test_a_missing_mpi_is_said_to_break_lightning(job, tmp_path):
    (tmp_path / "lightning.py").touch()  # the job runs in this folder, so it counts as installed
    done = job(None, "doctor", env={"MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")}, status=1)
    assert all(text in finding(done, "warning", "Lightning") for text in ("RuntimeError", "[mpich]"))


def test_a_launcher_that_gives_no_size_and_leaves_one_rank_is_a_warning(job):
    done = job(None, "doctor", env={"ALPS_APP_PE": "0"})
    assert "aprun" in finding(done, "ok", "launcher")
    assert "without saying of how many" in finding(done, "warning", "back end")


def test_a_rank_that_has_no_rank_0_to_speak_for_it_says_what_is_wrong(job):
    assert (
        "PALS started this process as rank 1"
        in job(None, "doctor", env={"PALS_RANKID": "1"}, status=1).stderr
    )


def test_torchrun_is_fatal(job):
    env = {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "TORCHELASTIC_RUN_ID": "none"}
    assert "mpirun -n 2" in finding(job(None, "doctor", env=env, status=1), "fatal", "start-up")


def test_another_mpis_launcher_on_the_path(tmp_path, monkeypatch):
    from collectives._cli.findings import _mpirun

    monkeypatch.setenv("PATH", str(tmp_path))
    assert _mpirun("MPICH")[:3] == ("warning", "mpirun", "none on PATH")
    launcher = tmp_path / "mpirun"
    launcher.write_text("#!/bin/sh\necho 'mpirun (Open MPI) 5.0.8'\n")
    launcher.chmod(0o755)
    assert (_mpirun("MPICH").status, _mpirun("Open MPI").status) == ("warning", "ok")


@needs_gpus
def test_gpus_that_are_used(job):
    done = job(2, "doctor", prelude="import standin; standin.install(2)")
    assert "2 x Stand-in GPU" in finding(done, "ok", "GPUs")
    assert "2.99.99" in finding(done, "ok", "NCCL")
    assert "nccl" in finding(done, "ok", "back end")
    finding(done, "ok", "round trip")


@needs_gpus
def test_gpus_that_are_passed_over(job):
    done = job(2, "doctor", prelude="import standin; standin.install(1)")
    assert "one rank for each GPU" in finding(done, "warning", "back end")
