"""doctor: each problem is provoked, and must come with its remedy."""

import pytest
import standin
from support import jobs

needs_gpus = pytest.mark.skipif(bool(standin.unavailable()), reason=str(standin.unavailable()))
NO_MPI = {"MPI4PY_LIBMPI": "no-such-library"}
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
    finding(done, "ok", "tcp")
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


def test_a_missing_mpi_is_no_problem_but_for_lightning(job, tmp_path):
    (tmp_path / "lightning.py").touch()  # the job runs in this folder, so it counts as installed
    done = job(None, "doctor", env=NO_MPI)
    assert "tensor-collectives[mpich]" in finding(done, "ok", "MPI library")
    assert "2 new processes" in finding(done, "ok", "tcp")
    assert all(text in finding(done, "warning", "Lightning") for text in ("RuntimeError", "[mpich]"))
    assert "0 fatal problems and 1 warning" in done.stdout


def test_with_neither_mpi_nor_the_core_no_job_can_start(job):
    prelude = "import sys; sys.modules['collectives.comm._core'] = None"
    done = job(None, "doctor", env=NO_MPI, prelude=prelude, status=1)
    assert "no job of several can start" in finding(done, "fatal", "start-up")
    assert "torchrun or spawn cannot start" in finding(done, "warning", "C core")


@pytest.mark.slow
def test_without_mpi_it_is_fatal_if_new_processes_fail(job):
    done = job(None, "doctor", env=NO_MPI, prelude="import sys; sys.executable = '/bin/false'", status=1)
    assert "exited with status 1" in finding(done, "fatal", "tcp")


def test_under_mpirun_a_missing_mpi_is_fatal_and_the_rest_is_still_checked(job):
    done = job(None, "doctor", env=NO_MPI | {"PMI_RANK": "0", "PMI_SIZE": "2"}, status=1)
    assert "tensor-collectives[mpich]" in finding(done, "fatal", "start-up")
    finding(done, "ok", "C core")


def test_a_job_without_mpi(job):
    done = job(2, "doctor", env=jobs.TCP | {"COLLECTIVES_SHARED_MEMORY": "0"})
    assert "tcp, 2 ranks on 1 host" in finding(done, "ok", "back end")
    assert "TCP carries" in finding(done, "warning", "shared memory")
    assert "on 2 ranks" in finding(done, "ok", "round trip")
    assert "thread level" not in done.stdout


@pytest.mark.slow
def test_under_torchrun(torchrun):
    done = torchrun("doctor")
    assert "torchrun, with 2 ranks" in finding(done, "ok", "launcher")
    assert "tcp, 2 ranks" in finding(done, "ok", "back end")
    finding(done, "ok", "round trip")


def test_a_launcher_that_gives_no_size_and_leaves_one_rank_is_a_warning(job):
    done = job(None, "doctor", env={"ALPS_APP_PE": "0"})
    assert "aprun" in finding(done, "ok", "launcher")
    assert "without saying of how many" in finding(done, "warning", "back end")


def test_a_rank_that_has_no_rank_0_to_speak_for_it_says_what_is_wrong(job):
    assert (
        "PALS started this process as rank 1"
        in job(None, "doctor", env={"PALS_RANKID": "1"}, status=1).stderr
    )


def test_ranks_with_no_meeting_point_each_say_so(job):
    first, second = (job(None, "doctor", env={"RANK": r, "WORLD_SIZE": "2"}, status=1) for r in "01")
    assert "without MASTER_ADDR, MASTER_PORT" in finding(first, "fatal", "start-up")
    assert "on rank 1: init:" in second.stderr


def test_another_mpis_launcher_on_the_path(tmp_path, monkeypatch):
    from collectives._cli.findings import _mpirun

    monkeypatch.setenv("PATH", str(tmp_path))
    assert _mpirun("MPICH")[:3] == ("warning", "mpirun", "none on PATH")
    launcher = tmp_path / "mpirun"
    launcher.write_text("#!/bin/sh\necho 'mpirun (Open MPI) 5.0.8'\n")
    launcher.chmod(0o755)
    assert (_mpirun("MPICH").status, _mpirun("Open MPI").status) == ("warning", "ok")


@needs_gpus
@pytest.mark.parametrize("env", [{}, pytest.param(jobs.TCP, marks=pytest.mark.slow)], ids=["mpirun", "tcp"])
def test_gpus_that_are_used(job, env):
    done = job(2, "doctor", env=env, prelude="import standin; standin.install(2)")
    assert "2 x Stand-in GPU" in finding(done, "ok", "GPUs")
    assert "2.99.99" in finding(done, "ok", "NCCL")
    assert "nccl" in finding(done, "ok", "back end")
    finding(done, "ok", "round trip")


@needs_gpus
def test_gpus_that_are_passed_over(job):
    done = job(2, "doctor", prelude="import standin; standin.install(1)")
    assert "one rank for each GPU" in finding(done, "warning", "back end")


def test_gpus_that_no_library_can_use(job):
    prelude = """
import sys, collectives.comm._backends.nccl.startup as startup
startup.has_gpu = lambda: True
sys.modules.update(dict.fromkeys(["torch", "pynvml", "cupy", "cupy_backends.cuda.api.runtime"]))
found = startup.launchers.detect()
startup.launchers.detect = lambda: found._replace(name="srun")
"""
    done = job(2, "doctor", prelude=prelude, env={"SLURM_GPUS_PER_TASK": "1"})
    assert "the driver has some" in finding(done, "warning", "GPUs")
    assert "Give srun --gpu-bind=none" in finding(done, "warning", "Slurm")
