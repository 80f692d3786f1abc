"""The choice of back end and GPU, and what NVML says of it."""

import os
import warnings

import pytest

import collectives as cc


def test_init_takes_the_gpu_and_warns_once_if_it_must_stage(start):
    """It comes first, so that this is the process's first `init`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        comm = start()
    with comm:
        backend = os.environ["EXPECTED_BACKEND"]
        ours = [warning for warning in caught if "collectives" in str(warning.message)]
        assert comm.backend == backend, [str(warning.message) for warning in ours]
        assert comm.device == f"cuda:{comm.rank if backend == 'nccl' else 0}"
        assert [warning.category for warning in ours] == [RuntimeWarning] * (
            backend != "nccl" and not comm.rank
        )


def test_nvml_describes_the_gpu_that_cuda_uses(comm, kit):
    pytest.importorskip("pynvml")
    name, memory = kit.name_and_memory()
    (gpu,) = [info for info in cc.devices() if str(info.device) == comm.device]
    assert gpu.uuid.startswith("GPU-")  # only NVML gives it
    assert gpu.name == name
    assert gpu.total_memory == pytest.approx(memory, rel=0.1)  # the driver keeps some
    assert 0 < gpu.free_memory <= gpu.total_memory
    assert len(set(cc.all_gather_object(comm, gpu.uuid))) == (comm.size if comm.backend == "nccl" else 1)
    assert comm.stats(gather=True)["ranks"][comm.rank]["memory"]["device_total"] == gpu.total_memory
