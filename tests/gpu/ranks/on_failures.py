"""Deadlines, NCCL's errors and the choice of back end. test_gpu_jobs.py runs these on the ranks of a job."""

import logging
import threading
import time
import warnings
from contextlib import nullcontext
from functools import partial

import cupy
import numpy as np
import pytest
import standin
from support.paths import NETWORK
from support.values import assert_same, counting

import collectives as cc

pytestmark = pytest.mark.filterwarnings("ignore:.*aborted NCCL")

# The constructor is for MPI's ranks.
start_directly = cc.NCCLCommunicator if NETWORK == "mpi" else partial(cc.init, "nccl")


def stalled_on_rank_0(comm, stream):
    return standin.hold(stream) if comm.rank == 0 else nullcontext()


def assert_works(comm):
    assert_same(cc.all_reduce(comm, cupy.asarray(counting(comm.rank, 3)), "min").get(), counting(0, 3))


def test_a_deadline_frees_a_host_that_waits_for_the_gpu(comm):
    doomed, x = cc.init("nccl", timeout=1), cupy.asarray(counting(comm.rank, 5))
    with warnings.catch_warnings(record=True) as heard, cupy.cuda.Stream(non_blocking=True) as stream:
        warnings.simplefilter("always")
        with stalled_on_rank_0(comm, stream):
            cc.all_reduce(doomed, x)
            if comm.rank:
                stream.synchronize()
            while not heard:
                time.sleep(0.01)
            cc.barrier(comm)
    assert "aborted NCCL" in str(heard[0].message)
    for _ in range(2):
        with pytest.raises(cc.CollectiveTimeoutError, match=r"all_reduce on cuda:\d.* within 1 s.*undefined"):
            cc.barrier(doomed)
    doomed.close()
    assert_works(comm)


@pytest.mark.parametrize(
    ("status", "error", "words"),
    [
        (6, cc.PeerLostError, "remote process"),
        (2, cc.DistributedError, "system"),
        (8, cc.DistributedError, "8"),
    ],
)
def test_an_asynchronous_error_reaches_every_rank(comm, status, error, words):
    comm.close()  # the error is injected into all of a process's NCCL communicators
    with cc.init(NETWORK) as side, cupy.cuda.Stream(non_blocking=True) as stream:
        doomed, x = cc.init("nccl"), cupy.asarray(counting(side.rank, 5))
        try:
            with stalled_on_rank_0(side, stream):
                cc.all_reduce(doomed, x)
                cc.barrier(side)
                standin.inject_async_error(status if side.rank == 1 else 0)
                with pytest.raises(
                    error if side.rank == 1 else cc.PeerLostError, match=f"NCCL failed.*{words}"
                ):
                    doomed.close()
                cc.barrier(side)
        finally:
            standin.inject_async_error(0)


def test_a_rank_that_never_calls_is_named_before_nccl_is_involved(comm):
    doomed, x = cc.init("nccl", timeout=0.5), cupy.asarray(counting(comm.rank, 5))
    if comm.rank:
        with pytest.raises(cc.CollectiveTimeoutError) as caught:
            cc.all_reduce(doomed, x)
        assert caught.value.missing_ranks == [0]
        assert_same(x.get(), counting(comm.rank, 5))
    cc.barrier(comm)
    doomed.close()


def test_closed_and_dropped_communicators_end_their_nccl(comm):
    def watchers():
        return {thread for thread in threading.enumerate() if thread.name == "collectives-nccl"}

    before = watchers()
    closed, dropped = comm.split(0), comm.split(0)
    ours = watchers() - before
    assert len(ours) == 2
    assert_works(closed)
    assert_works(dropped)
    closed.close()
    del dropped
    deadline = time.monotonic() + 10
    while cc.all_reduce(comm, any(thread.is_alive() for thread in ours), "max"):
        assert time.monotonic() < deadline
        cc.init(NETWORK).close()


def test_auto_gives_each_rank_its_own_gpu(comm):
    cupy.cuda.Device(7).use()
    with cc.init() as auto, start_directly() as direct:
        assert (auto.backend, auto.device, direct.device) == ("nccl", *[f"cuda:{comm.rank}"] * 2)
        assert cupy.cuda.Device().id == comm.rank
        assert auto.stats()["calls"] == 0
        assert_works(direct)


def test_links_come_from_nvml(comm):
    """CUDA's GPUs 6 and 7 are the cards with an NVLink, and GPU 0 is on the other socket."""
    with cc.init(device=f"cuda:{[7, 6, 0, 1][comm.rank]}") as placed:
        assert [place.device for place in placed.topology.places][:2] == ["cuda:7", "cuda:6"]
        assert (placed.topology.kind(0, 1), placed.topology.kind(0, 2)) == ("nvlink", "cross_pcie")
        with placed.split(comm.rank // 2, -comm.rank) as part:
            assert comm.rank > 1 or part.topology.kind(0, 1) == "nvlink"
            assert_works(part)


def test_ranks_on_one_gpu_are_refused_or_fall_back(comm, caplog):
    device = f"cuda:{min(comm.rank, 1)}"
    for start in (lambda: cc.init("nccl", device=device), lambda: start_directly(device=device)):
        with pytest.raises(cc.BackendUnavailableError, match="ranks 1, 2 share one GPU"):
            start()
    warned = pytest.warns(RuntimeWarning, match="there are GPUs.*share one GPU")
    with caplog.at_level(logging.INFO), nullcontext() if comm.rank else warned:
        fallback = cc.init(device=device)
    with fallback:
        assert (fallback.backend, fallback.device) == (NETWORK, device)
        assert "Passed over nccl: ranks 1, 2 share" in caplog.text
        assert_works(fallback)


@pytest.mark.filterwarnings("ignore:.*there are GPUs")
def test_one_ranks_obstacle_decides_for_all(comm, monkeypatch):
    if comm.rank == 1:
        monkeypatch.setenv("NCCL_COMM_BLOCKING", "0")
    with pytest.raises(cc.BackendUnavailableError, match="nccl: on rank 1, NCCL_COMM_BLOCKING=0"):
        cc.init("nccl")
    with cc.init(["nccl", NETWORK]) as fallback:
        assert (fallback.backend, fallback.device) == (NETWORK, f"cuda:{comm.rank}")


@pytest.mark.filterwarnings("error")
def test_asking_for_the_cpu_or_for_mpi_first_is_not_warned_of(comm):
    with cc.init(device="cpu") as first, cc.init((NETWORK, "nccl")) as second:
        assert (first.backend, second.backend) == (NETWORK, NETWORK)
        assert_same(cc.all_reduce(first, np.ones(2)), np.full(2, float(comm.size)))
    with pytest.raises(cc.BackendUnavailableError, match="the device is cpu"):
        cc.init("nccl", device="cpu")


def test_bad_arguments_on_one_rank_reach_all(comm):
    with pytest.raises(cc.MismatchError if comm.rank else cc.UsageError, match="no such device; 8 are"):
        cc.init(device=None if comm.rank else "cuda:8")
    with pytest.raises(cc.BackendUnavailableError, match=r"rank 0.*metal runtime is not installed"):
        cc.init(device=None if comm.rank else "metal")
    with pytest.raises(cc.MismatchError, match="the back end"):
        cc.init("nccl" if comm.rank else NETWORK)
