"""Which GPU a rank gets, and what it is told when NCCL cannot have it."""

import os
import sys
import textwrap

import pytest
import standin
from support import jobs, pretended_gpus

import collectives as cc
from collectives.comm._backends.nccl.startup import slurm_hint
from collectives.comm._system import inventory, routes

needs_standin = pytest.mark.skipif(bool(standin.unavailable()), reason=standin.unavailable() or "")

PRELUDE = """
import os, sys, warnings, pytest, collectives as cc

def start(*arguments, **options):
    "The communicator, and the text of its warnings."
    with warnings.catch_warnings(record=True, action="always") as heard:
        comm = cc.init(*arguments, **options)
    assert len(heard) <= (comm.rank == 0), [str(each.message) for each in heard]
    return comm, "".join(str(each.message) for each in heard)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def run(ranks, source, env=None):
        jobs.run(ranks, jobs.write_script(tmp_path, PRELUDE + textwrap.dedent(source)), env=env)

    return run


@pytest.fixture
def gpus_of_torch(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setitem(sys.modules, "pynvml", None)
    return pretended_gpus.install(4, monkeypatch)


def test_one_process_gets_a_gpu_of_torch(gpus_of_torch):
    assert cc.default_device() == cc.Device("cuda:0") and gpus_of_torch.current is None
    assert cc.init("noop").device == "cpu" and gpus_of_torch.current is None
    for device, index in (None, 0), ("cuda:3", 3), ("cuda", 0):
        with cc.init(device=device) as comm:
            assert (comm.device, gpus_of_torch.current) == (f"cuda:{index}", index)
    with pytest.raises(cc.UsageError, match="no such device; 4 are present"):
        cc.init(device="cuda:4")


def test_torch_describes_its_gpus(gpus_of_torch):
    assert inventory.gpus()[3] == (
        cc.Device("cuda:3"),
        "Pretended GPU",
        1 << 30,
        *[None] * 3,
        (),
        None,
        "0000:1D:00.0",
    )
    assert routes.route("cuda:0", "cuda:1", 8).kind == routes.STAGING


@pytest.mark.parametrize("build", ["cpu", "rocm"])
def test_other_builds_of_torch_stay_on_the_cpu(gpus_of_torch, monkeypatch, build):
    import torch

    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "7.0" if build == "rocm" else None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: build == "rocm")
    assert (cc.init().device, cc.default_device()) == ("cpu", cc.Device("cpu"))
    with pytest.raises(cc.BackendUnavailableError, match=r"import a build of torch.*or pip install"):
        cc.init(device="cuda")


@pytest.mark.slow
@pytest.mark.parametrize("env", [{}, jobs.TCP], ids=["MPI", "TCP"])
def test_a_job_with_cuda_torch_and_no_cupy_stages(run, env):
    source = """
        from support import pretended_gpus
        gpus = pretended_gpus.install(2)

        comm, warning = start()
        assert comm.backend != "nccl" and (comm.device, gpus.current) == (f"cuda:{comm.rank}", comm.rank)
        assert comm.host.device == comm.split(0).device == comm.device
        if comm.rank == 0:
            assert "through host memory" in warning and "on ranks 0, 1, CuPy is not installed" in warning
            assert "[cuda12]'" in warning and "cuda13" not in warning
        assert start(comm.backend)[0].device == "cpu"
        assert start(comm.backend, device="cuda")[0].device == comm.device
        assert start(device=None if comm.rank else "cpu")[0].device == "cpu"
        assert start(device=None if comm.rank else "cuda:1")[0].device == "cuda:1"
        assert start(["nccl", "noop"])[0].device == comm.device
        with pytest.raises(cc.BackendUnavailableError, match="CuPy is not installed"):
            cc.init("nccl")
    """
    run(2, source, env)


@pytest.mark.slow
def test_the_torch_back_end_finds_the_local_rank_with_no_launcher(run, tmp_path):
    source = f"""
        rank = int(os.environ.pop("RANK"))
        del os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
        import torch.distributed as dist, collectives.torch_backend
        from support import pretended_gpus
        gpus = pretended_gpus.install(4)

        dist.init_process_group("collectives", "file://{tmp_path}/store", rank=rank, world_size=3)
        assert gpus.current == cc.default_device().index == [0, 0, 1][rank]
        dist.destroy_process_group()
    """
    run(3, source, jobs.TCP | jobs.TWO_HOSTS)


def test_gpus_that_no_library_can_use(run):
    source = """
        from collectives.comm._backends.nccl import startup
        startup.has_gpu = lambda: True
        sys.modules["cupy"] = sys.modules["cupy_backends.cuda.api.runtime"] = None

        comm, warning = start()
        assert comm.device == "cpu" and "torch" not in sys.modules
        assert comm.rank or "import a build of torch" in warning and "[cuda13]" in warning
    """
    run(2, source)


@needs_standin
@pytest.mark.slow
def test_ranks_stage_on_their_gpus_when_they_share_one_or_lack_nccl(run):
    source = """
        import standin; standin.install(2)
        import cupy, cupy.cuda.nccl, numpy as np

        for why in "ranks 0, 2 share one GPU", "CuPy finds no NCCL library":
            cupy.cuda.Device(1).use()
            comm, warning = start()
            assert (comm.backend, comm.device) == ("mpi", f"cuda:{comm.rank % 2}")
            assert cupy.cuda.Device().id == comm.rank % 2 and (comm.rank or why in warning)
            assert cc.all_reduce(comm, cupy.asarray(np.ones(1))).get() == 3
            cupy.cuda.nccl.available = False
    """
    run(3, source)


@needs_standin
@pytest.mark.slow
def test_the_communicator_numbers_the_ranks_of_a_host_if_the_launcher_does_not(run):
    source = """
        import standin; standin.install(4)
        from mpi4py import MPI
        from collectives.comm._system import inventory, launchers

        rank = MPI.COMM_WORLD.rank
        starts = cc.init, cc.NCCLCommunicator, lambda: cc.init("mpi", device="cuda")
        for told, expected in (3 - rank, 3 - rank), (0, rank):
            launchers.detect = lambda: launchers.Launcher("aprun", rank, 2, told)
            for make in starts:
                inventory._counted_local_rank = None
                with make() as comm:
                    assert comm.device == str(cc.default_device()) == f"cuda:{expected}"
                    assert (comm.backend == "nccl") == (make is not starts[-1])
        assert cc.NCCLCommunicator(MPI.COMM_SELF).device == f"cuda:{rank}"
    """
    run(2, source)


def test_a_job_on_cpus_opens_one_group(run):
    source = """
        from unittest import mock
        from collectives.comm._backends import choice

        with mock.patch.object(choice, "open_mpi_group", wraps=choice.open_mpi_group) as opened:
            assert start()[0].device == "cpu"
        assert opened.call_count == 1 and not {"torch", "cupy_backends"} & set(sys.modules)
    """
    run(2, source, {"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize(
    ("variables", "is_bound"),
    [
        ("", False),
        ("GPUS_PER_NODE=4", False),
        ("GPUS_PER_TASK=1", True),
        ("NTASKS_PER_GPU=1", True),
        ("GPU_BIND=closest", True),
        ("TRES_BIND=gres/gpu:per_task:1", True),
        ("TRES_BIND=gres/nic:closest", False),
        ("TRES_PER_TASK=cpu=4,gres/gpu=1", True),
        ("TRES_PER_TASK=cpu=4", False),
        ("GPUS_PER_TASK=1 GPU_BIND=verbose,none", False),
        ("GPUS_PER_TASK=1 TRES_BIND=gres/nic:closest+gres/gpu:none", False),
        ("GPUS_PER_TASK=1 GRES_FLAGS=allow-task-sharing", False),
        ("GPUS_PER_TASK=4 STEP_NUM_TASKS=1", False),
    ],
)
def test_the_hint_for_gpus_that_slurm_has_bound(monkeypatch, variables, is_bound):
    settings = (word.split("=", 1) for word in f"PROCID=0 LOCALID=0 STEP_NUM_TASKS=2 {variables}".split())
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": value for name, value in settings})
    assert "--gpu-bind=none" in slurm_hint() if is_bound else slurm_hint() == ""
