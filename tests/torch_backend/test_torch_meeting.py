"""`init_process_group("collectives")` and `replace_gloo`, with no MPI. One job runs all of checks_meeting."""

import json

import backend_job
import pytest
import torch
import torch.distributed as dist
from support import jobs, pretended_gpus

import collectives as cc
from collectives.torch_backend import _gpu, _making


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    path, env = tmp_path_factory.mktemp("job") / "failures.json", jobs.TCP | {"GLOO_SOCKET_IFNAME": "lo"}
    jobs.run(3, backend_job.__file__, path, "not at all", *backend_job.MEETINGS, env=env, timeout=300)
    return json.loads(path.read_text())


@pytest.mark.parametrize("name", backend_job.MEETINGS)
def test_on_real_ranks(failures, name):
    if failures[name]:
        pytest.fail(failures[name], pytrace=False)


def test_each_group_passes_its_place_on(tmp_path):
    """To the rank's own `cc.init` while it lasts, and to the rank's children only afterwards."""
    source = """
        import os, subprocess, sys
        from unittest import mock
        import torch.distributed as dist
        import collectives as cc, collectives.torch_backend

        def child():
            code = "import collectives as cc; print(cc.all_reduce(cc.init(timeout=60), 1))"
            return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)

        folder, launched = f"file://{os.getcwd()}", int(os.environ["RANK"])
        for name, rank in [("first", launched), ("second", [0, 2, 1][launched])]:
            with mock.patch.dict(os.environ, clear=True):
                dist.init_process_group("collectives", f"{folder}/{name}", rank=rank, world_size=3)
                with cc.init("tcp", timeout=60) as comm:
                    assert cc.all_gather_object(comm, rank) == [0, 1, 2]
                if not os.fork():
                    os._exit(cc.init("tcp", timeout=1).size + 10)
                assert os.waitstatus_to_exitcode(os.wait()[1]) == 11
                dist.destroy_process_group()

        dist.init_process_group("collectives", f"{folder}/third", rank=launched, world_size=3)
        assert "child of a rank" in child().stderr
        dist.destroy_process_group()
        assert (done := child()).stdout == "3\\n", done.stderr
    """
    done = jobs.run(3, jobs.write_script(tmp_path, source), env=jobs.TCP, cwd=tmp_path)
    assert done.stderr.count("RuntimeWarning") == 6, done.stderr  # each fork hears that it is alone


def test_a_missing_mpi_library_is_an_error_of_both_kinds(tmp_path):
    """Lightning catches only the first kind, and code that knows mpi4py may catch only the second."""
    source = """
        import collectives.torch_backend
        try:
            from mpi4py import MPI
        except ImportError as error:
            print(isinstance(error, RuntimeError), error)
    """
    job = jobs.run(None, jobs.write_script(tmp_path, source), env={"MPI4PY_LIBMPI": "no-such-library"})
    assert job.stdout.startswith("True cannot load MPI library")


@pytest.mark.parametrize(
    ("launcher", "chosen", "device_id", "asked_for", "left_on"),
    [
        (True, None, None, "cuda", 1),
        (False, None, None, "cuda:2", 2),
        (True, 3, None, "cuda:3", 3),
        (True, None, "cuda:3", "cuda:3", 3),
        (True, 2, "cuda:3", "cuda:3", 2),
    ],
)
def test_the_choice_of_gpu(monkeypatch, launcher, chosen, device_id, asked_for, left_on):
    """On four pretended GPUs, for rank 6, whose local rank is 1."""
    comm = cc.init("noop")

    def meet(store, options, names, device):
        state.asked_for, state.current = device, 1 if device == "cuda" else torch.device(device).index
        return comm

    monkeypatch.setattr(_gpu.launchers, "detect", lambda: launcher)
    monkeypatch.setattr(_making, "_meet", meet)
    dist.init_process_group("fake", store=dist.HashStore(), rank=6, world_size=8)
    try:
        with monkeypatch.context() as patch:
            state = pretended_gpus.install(4, patch)
            state.current = chosen
            dist.new_group([6], backend="collectives", device_id=device_id and torch.device(device_id))
    finally:
        dist.destroy_process_group()
    assert (state.asked_for, state.current) == (asked_for, left_on)
