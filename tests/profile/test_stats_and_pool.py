"""`comm.stats()`, `comm.host` and the pool."""

import json
import time

import numpy as np
import pytest

import collectives as cc
from collectives.comm._base.pool import Pool

MIB = 1 << 20


def test_counters():
    def rank(comm):
        with cc.profile(comm):
            cc.all_reduce(comm, np.ones(3))
        cc.all_reduce(comm, np.ones(50_000))
        cc.send_recv(comm, np.ones(2), 1 - comm.rank, 1 - comm.rank)
        cc.barrier(comm.host)
        with pytest.raises(cc.DistributedError):
            cc.broadcast(comm, np.ones(3), root=5 * comm.rank)
        return comm.stats(), comm.host.stats()

    for (stats, host), error in zip(cc.testing.run(2, rank), ["MismatchError", "UsageError"], strict=True):
        assert stats.pop("pool").keys() >= {"in_use", "peak", "hit_rate"}
        assert stats == {
            "calls": 3,
            "bytes": 400_056,
            "failures": 1,
            "paths": {"shared_memory": 0, "mpi": 0, "nccl": 0, "threads": 3, "staged": 0, "fallback": 0},
            "operations": {
                "all_reduce": {"calls": 2, "bytes": 400_024},
                "send_recv": {"calls": 1, "bytes": 32},
            },
            "errors": {error: 1},
        }
        assert host["operations"] == {"barrier": {"calls": 1, "bytes": 0}}


def test_gathering():
    def rank(comm):
        for _ in range(comm.rank):
            cc.send(comm, np.ones(1), comm.rank)
        cc.barrier(comm, async_op=True)
        return comm.stats(gather=True), comm.stats()

    results = cc.testing.run(3, rank)
    for number, (gathered, after) in enumerate(results):
        assert gathered["calls"] == after["calls"] == number + 1
        assert gathered["ranks"] == json.loads(json.dumps(results[0][0]["ranks"]))
        assert [(each["rank"], each["calls"]) for each in gathered["ranks"]] == [(0, 1), (1, 2), (2, 3)]


def test_memory_and_load_are_measured():
    comm = cc.NoOpCommunicator()
    [before] = comm.stats(gather=True)["ranks"]
    x = np.ones(64 * MIB, np.uint8)
    [busy] = comm.stats(gather=True)["ranks"]
    time.sleep(0.2)
    [idle] = comm.stats(gather=True)["ranks"]
    memory = busy["memory"]
    assert before["memory"]["resident"] + x.nbytes / 2 < memory["resident"] <= memory["peak_resident"]
    assert 0 < memory["host_free"] < memory["host_total"]
    assert busy["utilization"]["cpu"] > idle["utilization"]["cpu"]
    assert memory["device_total"] is busy["utilization"]["device"] is None


def test_a_bad_gather_reaches_the_other_ranks():
    def rank(comm):
        with pytest.raises(cc.UsageError if comm.rank else cc.MismatchError, match="stats: gather must be"):
            comm.stats(gather="yes" if comm.rank else True)
        return len(comm.stats(gather=True)["ranks"])

    assert cc.testing.run(2, rank) == [2, 2]


def test_the_host_communicator_closes_with_its_parent():
    with cc.NoOpCommunicator() as comm:
        assert (comm.host.rank, comm.host.size) == (comm.local_rank, comm.local_size)
        assert comm.host.host is comm.host
    with pytest.raises(cc.UsageError, match="closed"):
        cc.barrier(comm.host)


def test_operations_reuse_the_pool_and_it_can_be_emptied():
    comm, x = cc.NoOpCommunicator(), np.ones((MIB // 8, 2))[:, 0]
    cc.empty_pool()
    before = comm.stats()["pool"]
    for _ in range(4):
        cc.all_reduce(comm, x)
    after = comm.stats()["pool"]
    assert (after["misses"] - before["misses"], after["hits"] - before["hits"]) == (1, 3)
    assert cc.empty_pool() == after["idle"] >= MIB
    assert comm.stats()["pool"]["idle"] == 0


def test_use_peak_and_hit_rate():
    pool = Pool(8 * MIB)
    assert pool.stats()["hit_rate"] is None
    view = pool.scratch(MIB)[5:]
    other = pool.scratch(MIB)
    assert not np.shares_memory(view, other)
    shared = np.zeros(1)
    pool.account(shared, 3 * MIB, "shared")
    del other
    pinned = pool.take(MIB, "pinned", lambda nbytes: np.empty(nbytes, np.uint8))  # not from idle scratch
    assert pool.stats()["in_use_by_kind"] == {"scratch": MIB, "shared": 3 * MIB, "pinned": MIB}
    del view, shared, pinned
    pool.scratch(MIB - 100)
    stats = pool.stats()
    assert (stats["in_use"], stats["idle"], stats["peak"], stats["hit_rate"]) == (0, 3 * MIB, 5 * MIB, 1 / 4)


def test_the_cap_drops_the_longest_idle_blocks():
    pool = Pool(5 * MIB)
    for size in (1, 2, 3, 6):
        pool.scratch(size * MIB)
    assert pool.stats()["idle"] == 5 * MIB
    kept = pool.scratch(2 * MIB)
    assert (pool.stats()["hits"], pool.empty(), pool.stats()["in_use"]) == (1, 3 * MIB, kept.nbytes)
