"""Each thread pool gets the rank's share of the cores, unless the user has chosen its count."""

import os
from importlib.util import find_spec

import psutil
import pytest
from scenes import scene

CORES = sorted(os.sched_getaffinity(0))[:2]
pytestmark = pytest.mark.skipif(
    not find_spec("torch") or len(CORES) < 2 or psutil.cpu_count(logical=False) == 1,
    reason="needs torch and two cores",
)


def on_two_cores(ranks, before, **env):
    source = f"""
        from threadpoolctl import threadpool_info, threadpool_limits
        {before}
        comm = cc.init()
        import torch
        blas = {{pool["num_threads"] for pool in threadpool_info() if pool["internal_api"] == "openblas"}}
        say("torch", torch.get_num_threads(), "blas", *blas)
    """
    taskset = ("taskset", "-c", ",".join(map(str, CORES)))
    return scene(source, ranks, before=taskset, env=env | {"PRTE_MCA_hwloc_default_binding_policy": "none"})


@on_two_cores(2, "import torch")
def test_torch_imported_before_init(ran):
    ran.ended_well()
    assert ran.stdout == "torch 1 blas 1\n" * 2


@on_two_cores(1, "import torch")
def test_torchs_default_under_mpirun_is_raised_to_the_share(ran):
    ran.ended_well("torch 2 blas 2")


@on_two_cores(1, "pass")
def test_torch_imported_after_init(ran):
    ran.ended_well("torch 2 blas 2")


@on_two_cores(2, "import torch; torch.set_num_threads(2)")
def test_a_count_given_to_torch_stays_and_blas_is_still_capped(ran):
    ran.ended_well("torch 2 blas 1")


@on_two_cores(1, "import torch; torch.set_num_threads(1)")
def test_a_count_that_equals_torchs_default_stays(ran):
    ran.ended_well("torch 1 blas 2")


@on_two_cores(1, "import torch; threadpool_limits(1)")
def test_limits_set_with_threadpoolctl_stay(ran):
    ran.ended_well("torch 1 blas 1")


@on_two_cores(2, "import torch", MKL_NUM_THREADS="1")
def test_one_librarys_variable_does_not_speak_for_another(ran):
    ran.ended_well("torch 1 blas 1")
