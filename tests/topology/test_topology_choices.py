"""What the planner chooses, and what it predicts."""

import os
import subprocess
import sys
from itertools import pairwise, permutations

import numpy as np
import pytest

from collectives.topology import ALGORITHMS, OPERATIONS, Place, Topology, candidates, plan
from collectives.topology._errors import UsageError

MIB = 1 << 20
GIGABIT = 125e6


def gpus(labels):
    places = [Place("box", None, f"cuda:{gpu}") for gpu in range(len(labels))]
    return Topology.from_places(places, gpu_links={"box": labels})


def slowest(topology, links):
    return min(topology.bandwidth(a, b) for a, b in links)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("size", [1, 2, 3, 8, 40])
def test_one_cpu_host_always_combines_in_rank_order(size, operation):
    topology = Topology.from_places([Place("box", rank % 2) for rank in range(size)])
    for nbytes in (0, 8, 1 << 16, 1 << 30):
        chosen = plan(topology, operation, nbytes)
        assert (chosen.algorithm, chosen.single_fold) == ("all_to_all", True)
        assert candidates(topology, operation, nbytes)[0].variant == chosen.variant
        assert size == 1 or "shared-memory core" in chosen.explain()


def test_small_messages_take_few_steps_and_large_ones_a_ring():
    topology = Topology.fully_connected(16, GIGABIT)
    assert len(plan(topology, "all_reduce", 8).schedule.steps(0)) <= 4
    assert plan(topology, "all_reduce", 64 * MIB).algorithm == "ring"


def test_the_choice_is_the_cheapest_algorithm():
    topology = Topology.cluster(3, 2, GIGABIT)
    for nbytes in (8, 1 << 14, 16 * MIB):
        times = [p.seconds for p in candidates(topology, "all_reduce", nbytes)]
        forced = [plan(topology, "all_reduce", nbytes, name).seconds for name in ALGORITHMS]
        assert times == sorted(times)
        assert plan(topology, "all_reduce", nbytes).seconds == times[0] == min(forced)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("algorithm", [None, *ALGORITHMS])
def test_large_plans_avoid_a_slow_link(algorithm, operation):
    bandwidth = np.full((4, 4), GIGABIT)
    bandwidth[0, 1] = bandwidth[1, 0] = GIGABIT / 10
    topology = Topology.from_matrix(bandwidth, 30e-6)
    assert slowest(topology, plan(topology, operation, 8 * MIB, algorithm).links) == GIGABIT


@pytest.mark.parametrize("seed", range(12))
def test_a_small_ring_has_the_best_slowest_link(seed):
    size = 3 + seed % 5
    topology = Topology.from_matrix(np.random.default_rng(seed).uniform(1e8, 1e9, (size, size)), 1e-5)
    best = max(slowest(topology, pairwise((0, *order, 0))) for order in permutations(range(1, size)))
    links = plan(topology, "all_reduce", MIB, "ring").links
    assert (len(links), slowest(topology, links)) == (size, best)


@pytest.mark.parametrize("size", [14, 40, 150])
@pytest.mark.parametrize("decoys", [0, 0.1])
def test_a_large_ring_finds_a_hidden_fast_cycle(size, decoys):
    random = np.random.default_rng(size)
    order = random.permutation(size)
    fast = random.random((size, size)) < decoys
    fast[order, np.roll(order, 1)] = True
    topology = Topology.from_matrix(np.where(fast | fast.T, 1e10, 1e8), 1e-5)
    assert slowest(topology, plan(topology, "all_reduce", MIB, "ring").links) == 1e10


@pytest.mark.parametrize("size", [8, 32])
def test_a_ring_crosses_between_two_islands_only_twice(size):
    island = np.arange(size) % 2
    topology = Topology.from_matrix(np.where(island[:, None] == island, 1e10, 1e8), 1e-5)
    assert sum(island[a] != island[b] for a, b in plan(topology, "all_reduce", MIB, "ring").links) == 2


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("algorithm", [None, *ALGORITHMS])
def test_large_plans_on_a_cube_of_gpus_stay_on_nvlink(algorithm, operation):
    topology = gpus([["NV2" if a ^ b in (1, 2, 4) else "SYS" for b in range(8)] for a in range(8)])
    assert {topology.kind(*link) for link in plan(topology, operation, 256 * MIB, algorithm).links} == {
        "nvlink"
    }


def test_links_to_a_switch_share_their_capacity_and_wired_links_do_not():
    switched, wired = gpus([["NV12"] * 8] * 8), gpus([["NV2"] * 4] * 4)
    nbytes = 1 << 30
    assert plan(switched, "all_gather", nbytes).seconds == pytest.approx(nbytes * 7 / 8 / 240e9, rel=0.01)
    assert plan(wired, "all_gather", nbytes).seconds == pytest.approx(nbytes / 4 / 40e9, rel=0.01)


@pytest.mark.parametrize(
    ("hosts", "ranks", "operation", "vectors"),
    [(4, 1, "all_reduce", 1.5), (2, 4, "all_reduce", 1), (4, 2, "all_gather", 0.75), (5, 1, "broadcast", 1)],
)
def test_large_predictions_approach_the_bytes_on_a_nic(hosts, ranks, operation, vectors):
    seconds = plan(Topology.cluster(hosts, ranks, GIGABIT), operation, 64 * MIB).seconds
    assert 1 <= seconds / (vectors * 64 * MIB / GIGABIT) < 1.1


def test_latency_counts_once_per_step():
    near, far = (Topology.ring(5, latency=latency) for latency in (0.0, 1e-3))
    delay = plan(far, "all_reduce", 8, "ring").seconds - plan(near, "all_reduce", 8, "ring").seconds
    assert delay == pytest.approx(8e-3)


def test_a_gigabit_pipeline_uses_pieces_of_a_few_hundred_kib():
    schedule = plan(Topology.fully_connected(4, GIGABIT), "broadcast", 16 * MIB, "ring").schedule
    assert 128 << 10 <= 16 * MIB / len(schedule.steps(0)) <= 512 << 10


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_messages_on_a_slow_network_stay_short(algorithm):
    schedule = plan(Topology.fully_connected(4, GIGABIT), "all_reduce", 16 * MIB, algorithm).schedule
    chunks = max(send.stop - send.start for step in schedule.steps(0) for send in step.sends)
    assert chunks * 16 * MIB / (4 * schedule.segments) <= 512 << 10


def test_a_thousand_ranks_take_few_steps_that_match_their_peers():
    schedule = plan(Topology.cluster(128, 8), "all_reduce", MIB).schedule
    steps = schedule.numbered_steps(517)
    assert 0 < len(steps) < 64
    for number, step in steps.items():
        for peer, start, stop in step.sends:
            assert (517, start, stop) in [recv[:3] for recv in schedule.numbered_steps(peer)[number].recvs]


def test_explain_names_the_winner_its_rivals_and_the_reason():
    topology = Topology.fully_connected(8, GIGABIT)
    large, small = (plan(topology, "all_reduce", nbytes).explain() for nbytes in (64 * MIB, 8))
    assert "all_reduce of 64 MiB, 8 ranks on 8 hosts: ring, predicted" in large
    assert all(name in large for name in ALGORITHMS)
    assert "less time moving data" in large
    assert "less time starting steps" in small
    assert "was forced" in plan(topology, "all_reduce", 8, "ring").explain()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"topology": "cluster.json"}, "Topology.load"),
        ({"operation": "allreduce"}, "all_reduce, broadcast"),
        ({"algorithm": "native"}, "ring, tree, all_to_all"),
        ({"nbytes": -1}, "nbytes"),
        ({"nbytes": 1.5}, "nbytes"),
        ({"root": 4}, "root"),
        ({"segment_bytes": 0}, "segment_bytes"),
    ],
)
def test_bad_arguments(change, cause):
    with pytest.raises(UsageError, match=cause):
        plan(**{"topology": Topology.ring(4), "operation": "broadcast", "nbytes": 8} | change)


def test_processes_agree_on_a_plan_and_import_no_runtime():
    script = """
import sys
from collectives.topology import Place, Topology, plan
topology = Topology.from_places([Place(host) for host in "qwertyqwe"])
print(topology.fingerprint, plan(topology, "all_reduce", 1 << 20).schedule.steps(3))
assert not {"mpi4py", "torch", "cupy"} & set(sys.modules)
"""
    outputs = {
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(outputs) == 1
