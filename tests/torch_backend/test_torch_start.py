"""Starting with a torch that is too old, and `torch_backend.init` in processes that have joined no job."""

import configparser
import os
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import jobs

import collectives as cc

OLDEST = "2.8"
NOT_JOINED = "rank 0 of 1"


@pytest.fixture
def comm():
    with mock.patch.dict(os.environ), cc.init("noop") as comm:
        yield comm
        if dist.is_initialized():
            dist.destroy_process_group()


@pytest.mark.parametrize(
    "version", ["1.13.1", "2.6.0+cu124", "2.7.1", "2.7.0a0+git1234567", "2.7.0.dev20250101"]
)
def test_an_older_torch_is_refused(comm, monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    for start in (
        partial(cc.torch_backend.init, comm),
        cc.torch_backend.replace_gloo,
        partial(dist.init_process_group, "collectives", store=dist.HashStore(), rank=0, world_size=1),
    ):
        with pytest.raises(cc.BackendUnavailableError) as caught:
            start()
        assert f"needs torch {OLDEST} or later, but this is torch {version}." in str(caught.value)
        assert not dist.is_initialized()


@pytest.mark.parametrize("version", ["2.8.0", "2.8.0a0+git1234567", "2.10.0+cpu", "3.0.0.dev20270101+cu130"])
def test_a_newer_torch_is_taken(comm, monkeypatch, version):
    cc.torch_backend.init(comm)  # torch's own modules load under its true version
    dist.destroy_process_group()
    monkeypatch.setattr(torch, "__version__", version)
    cc.torch_backend.init(comm)
    assert dist.get_backend() == "collectives"


def test_the_package_and_the_manual_name_the_same_oldest_torch():
    setup = configparser.ConfigParser()
    setup.read(jobs.ROOT / "setup.cfg")
    assert setup["options.extras_require"]["torch"] == f"torch>={OLDEST}"
    assert f"torch {OLDEST} or later" in (jobs.ROOT / "docs" / "torch-distributed.md").read_text()


def test_the_variables_of_a_job_that_was_not_joined_stay(comm):
    told = {"WORLD_SIZE": "2", "LOCAL_RANK": "1", "NODE_RANK": "0"}
    os.environ.update(told)
    with pytest.warns(RuntimeWarning, match="WORLD_SIZE is 2, but this process has not joined that job"):
        cc.torch_backend.init(comm)
    assert {name: os.environ[name] for name in told} == told


def test_a_plain_job_loads_no_compiler_and_leaves_no_file(tmp_path):
    source = """
        import sys
        import torch
        import collectives as cc

        cc.torch_backend.init(cc.init())
        torch.distributed.barrier()
        assert "torch._dynamo" not in sys.modules or torch.__version__ < "2.13"
    """
    jobs.run(2, jobs.write_script(tmp_path, source), env={"TMPDIR": str(tmp_path)})
    assert list(tmp_path.glob("collectives*")) == []


SPAWN = """
    import os, sys, warnings
    from pathlib import Path

    import torch.multiprocessing as mp
    import collectives as cc

    def work(rank, way):
        if way == "variables":
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        with warnings.catch_warnings(record=True) as said:
            try:
                cc.torch_backend.init(cc.init())
            except cc.LaunchError as error:
                warnings.warn(str(error))
        Path(f"{way}-{rank}.txt").write_text("".join(str(warning.message) for warning in said))

    if __name__ == "__main__":
        for way in sys.argv[1:]:
            if way == "after-the-parent":
                cc.torch_backend.init(cc.init())
            mp.spawn(work, (way,), nprocs=2)
"""


@pytest.mark.parametrize(
    "way",
    ["plain", *(pytest.param(way, marks=pytest.mark.slow) for way in ("variables", "after-the-parent"))],
)
def test_mp_spawn_is_loud_in_every_process(tmp_path, way):
    jobs.run(None, jobs.write_script(tmp_path, SPAWN), way, cwd=tmp_path, timeout=300)
    for rank in (0, 1):
        said = (tmp_path / f"{way}-{rank}.txt").read_text()
        assert ("without MASTER_ADDR, MASTER_PORT" if way == "variables" else NOT_JOINED) in said


LIGHTNING = """
    import sys
    from pathlib import Path

    import torch
    import collectives as cc
    import collectives.torch_backend

    way = sys.argv[1]
    if way != "after":
        cc.torch_backend.init(cc.init())

    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            Path("trained").touch()
            comm = torch.distributed.group.WORLD._comm
            Path(f"rank-{comm.rank}").write_text(f"{comm.backend} {comm.size}")
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class InitOnceStarted(lightning.pytorch.strategies.DDPStrategy):
        def setup_distributed(self):
            cc.torch_backend.init(cc.init(rank=self.global_rank, size=self.world_size))
            super().setup_distributed()

    if way == "fabric":
        fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        fabric.setup(Model()).training_step(torch.ones(1))
    else:
        strategy = InitOnceStarted() if way == "after" else "ddp"
        devices = int(sys.argv[2])
        trainer = lightning.Trainer(accelerator="cpu", devices=devices, strategy=strategy, max_epochs=1)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 1)))
"""


def run_lightning(folder, ranks, *arguments, **variables):
    script, env = jobs.write_script(folder, LIGHTNING), {"GLOO_SOCKET_IFNAME": "lo"} | variables
    return jobs.run(ranks, script, *arguments, env=env, cwd=folder, timeout=300, check=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "way", "devices", "words"),
    [
        (None, "before", 2, NOT_JOINED),
        (None, "fabric", 2, NOT_JOINED),
        (2, "before", 4, "of 2 and has not joined"),
    ],
)
def test_lightning_never_trains_on_a_part_of_the_data(tmp_path, ranks, way, devices, words):
    job = run_lightning(tmp_path, ranks, way, devices)
    assert job.returncode != 0
    assert "LaunchError" in job.stderr
    assert words in job.stderr
    assert all(remedy in job.stderr for remedy in ("replace_gloo()", f"mpirun -n {devices}"))
    assert not (tmp_path / "trained").exists()


@pytest.mark.slow
def test_lightning_may_train_alone(tmp_path):
    job = run_lightning(tmp_path, None, "before", 1)
    assert job.returncode == 0, job.stderr
    assert NOT_JOINED not in job.stderr
    assert (tmp_path / "trained").exists()


@pytest.mark.slow
def test_lightnings_own_processes_may_start_a_communicator_without_mpi(tmp_path):
    job = run_lightning(tmp_path, None, "after", 2, MPI4PY_LIBMPI="no-such-library")
    assert job.returncode == 0, job.stderr
    assert NOT_JOINED not in job.stderr
    assert [(tmp_path / f"rank-{rank}").read_text() for rank in (0, 1)] == ["tcp 2"] * 2
