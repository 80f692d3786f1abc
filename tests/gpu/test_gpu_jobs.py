"""Starts the jobs that use the stand-in's GPUs. test_hardware.py has those for real ones."""

import re
from pathlib import Path

import pytest
import standin
from support import jobs

SUITE = jobs.ROOT / "tests/suite"
BENCHMARK = jobs.ROOT / "benchmarks/gpu.py"
GPU_ONLY = sorted((Path(__file__).parent / "ranks").glob("on_*.py"))
STAND_IN = {"STANDIN_DEVICES": "8", "STANDIN_LAYOUT": "nvlink-pairs", "STANDIN_DELAY_US": "200"}

needs_standin = pytest.mark.skipif(bool(standin.unavailable()), reason=standin.unavailable() or "")


@pytest.fixture
def own_machine(monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)


def run_tests(ranks, backend, library, *arguments, env=None):
    options = ["--all-ranks", "-o", f"collectives_backend={backend}", "--libraries", library]
    command = ["-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *options, *arguments]
    done = jobs.run(ranks, *command, env=env, cwd=jobs.ROOT, timeout=600)
    assert re.search(r"\d+ passed", done.stdout), done.stdout


def run_script(folder, ranks, source, check=True, **env):
    return jobs.run(ranks, jobs.write_script(folder, source), env=STAND_IN | env, check=check)


@needs_standin
@pytest.mark.slow
@pytest.mark.parametrize("backend", ["nccl", "mpi"], ids=["nccl", "staged"])
def test_the_common_suite_on_the_stand_in(own_machine, backend):
    run_tests(2, backend, "cupy", "-p", "standin.plugin", SUITE, "-k", "cupy", env=STAND_IN)


@needs_standin
@pytest.mark.skipif(jobs.VENDOR != "mpich", reason="only MPICH can pretend to have two hosts")
@pytest.mark.slow
def test_plans_across_two_hosts_on_the_stand_in(own_machine):
    tests = [SUITE / "test_properties.py", SUITE / "test_messages.py"]
    env = STAND_IN | jobs.TWO_HOSTS | {"COLLECTIVES_SEGMENT_BYTES": "65536"}
    run_tests(4, "nccl", "cupy", "-p", "standin.plugin", *tests, "-k", "cupy", env=env)


@needs_standin
@pytest.mark.parametrize("env", [{}, pytest.param(jobs.TCP, marks=pytest.mark.slow)], ids=["MPI", "TCP"])
def test_what_only_gpus_do(own_machine, env):
    run_tests(3, "nccl", "cupy", "-p", "standin.plugin", *GPU_ONLY, env=STAND_IN | env)


@needs_standin
@pytest.mark.slow
def test_garbage_that_the_connector_collects_opens_no_context_on_another_gpu(own_machine, tmp_path):
    source = """
        import standin; standin.install()
        import gc, queue, cupy, collectives as cc
        from collectives.comm._backends.tcp.job import JOBS

        def collect():
            yield from ()
            done.put(gc.collect())

        comm, done = cc.init(), queue.Queue()
        gc.disable()
        for _ in range(2):
            JOBS[0].connector._reactor.submit(collect())
            done.get()
            cycle = [cupy.cuda.Event(), cupy.cuda.Stream()]
            cycle.append(cycle)
            del cycle
        assert standin.contexts() == {comm.rank}
    """
    run_script(tmp_path, 2, source, **jobs.TCP)


@needs_standin
def test_a_launcher_without_mpi_gives_nccl_on_gpus(own_machine, tmp_path):
    source = """
        import standin; standin.install()
        import cupy, numpy as np, collectives as cc

        comm = cc.init()
        assert (comm.backend, comm.device) == ("nccl", f"cuda:{comm.rank}")
        assert cc.all_reduce(comm, cupy.asarray(np.arange(3) + comm.rank)).tolist() == [1, 3, 5]
        assert cc.all_reduce(comm, np.arange(3) + comm.rank, algorithm="native").tolist() == [1, 3, 5]
        print(comm.stats()["paths"]["nccl"], end="")
    """
    assert run_script(tmp_path, 2, source, **jobs.TCP).stdout == "11"


@needs_standin
def test_a_message_outlives_a_sender_that_sees_only_its_own_gpu(own_machine, tmp_path):
    source = """
        import os, time
        from collectives.comm._system.launchers import detect
        os.environ["CUDA_VISIBLE_DEVICES"] = str(2 + detect().rank)
        import standin; standin.install()
        import cupy, numpy as np, collectives as cc

        comm = cc.init()
        assert (comm.backend, comm.device) == ("nccl", "cuda:0")
        if comm.rank == 0:
            cc.send(comm, cupy.asarray(np.arange(50_000)), 1)
        else:
            with standin.hold(cupy.cuda.get_current_stream()):
                x = cc.recv(comm, 0)
                time.sleep(0.3)
            print(x.get().sum(), comm.stats()["paths"]["nccl"])
    """
    done = run_script(tmp_path, 2, source, COLLECTIVES_GPU_SEND_WAIT="60")
    assert done.stdout.split() == [str(sum(range(50_000))), "1"]


@needs_standin
@pytest.mark.slow
@pytest.mark.parametrize("env", [{}, jobs.TCP], ids=["MPI", "TCP"])
def test_a_job_whose_last_call_was_aborted_does_not_end_well(own_machine, tmp_path, env):
    source = """
        import standin; standin.install()
        import cupy, collectives as cc

        comm, x = cc.init(timeout=1), cupy.zeros(4)
        if comm.rank:
            standin.set_delay(3600 * 10**6)
        cc.all_reduce(comm, x)
    """
    done = run_script(tmp_path, 2, source, check=False, **env)
    assert done.returncode != 0
    assert "CollectiveTimeoutError: all_reduce on cuda:" in done.stderr


@needs_standin
@pytest.mark.skipif(jobs.VENDOR != "mpich", reason="only MPICH can pretend to have two hosts")
def test_all_ranks_fall_back_when_nccl_itself_does_not_start(own_machine, tmp_path):
    """The two hosts are really one, so only NCCL sees that the ranks share a GPU."""
    source = """
        import standin; standin.install()
        import cupy, numpy as np, collectives as cc

        comm = cc.init(device="cuda:0")
        assert (comm.backend, cc.all_reduce(comm, cupy.asarray(np.ones(1))).get()) == ("mpi", 2)
    """
    done = run_script(tmp_path, 2, source, **jobs.TWO_HOSTS)
    assert "Passed over nccl: NCCL did not start on ranks 0, 1" in done.stderr


@needs_standin
def test_one_process_uses_its_gpu_without_mpi(own_machine, tmp_path):
    source = """
        import standin; standin.install()
        import sys, cupy, numpy as np, collectives as cc

        comm = cc.init()
        assert (comm.backend, comm.device, cc.init("noop").device) == ("noop", "cuda:0", "cpu")
        x = cupy.asarray(np.arange(6.0))
        other = cc.init(device=cc.Device("cuda:3"))
        got = cc.send_recv(other, x[::2], 0, 0)
        assert (got.device.id, got.get().tolist(), other.split(0).device) == (3, [0, 2, 4], "cuda:3")
        assert "mpi4py.MPI" not in sys.modules
    """
    run_script(tmp_path, None, source)


@needs_standin
def test_the_benchmark_runs_on_the_stand_in(own_machine):
    done = jobs.run(2, BENCHMARK, "--stand-in", "--batches", 1)
    assert re.search(r"1024  collectives, CuPy +\d", done.stdout)


def test_without_gpus_auto_is_mpi_and_cupy_stays_unloaded(tmp_path):
    source = """
        import sys, warnings, pytest, collectives as cc

        warnings.simplefilter("error")
        assert cc.init().backend == "mpi"
        for start in (lambda: cc.init("nccl"), cc.NCCLCommunicator):
            with pytest.raises(cc.BackendUnavailableError, match="on ranks 0, 1, no NVIDIA GPU is visible"):
                start()
        with pytest.warns(RuntimeWarning, match="each process is rank 0 of 1.*no NVIDIA GPU"):
            assert cc.init(["nccl", "noop"]).size == 1
        assert not [name for name in sys.modules if name.startswith("cupy")]
    """
    run_script(tmp_path, 2, source, CUDA_VISIBLE_DEVICES="")


def test_auto_under_a_launcher_never_hides_a_broken_mpi(tmp_path):
    source = "import collectives as cc; cc.init()"
    done = run_script(tmp_path, 2, source, check=False, MPI4PY_LIBMPI=str(tmp_path / "libmpi.so"))
    assert done.returncode != 0
    assert "BackendUnavailableError: init: no back end could start" in done.stderr
    assert "mpi: no MPI library could be loaded" in done.stderr
