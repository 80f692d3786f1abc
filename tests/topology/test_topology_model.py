"""Constructors, queries and subsets."""

import numpy as np
import pytest

from collectives.topology import ESTIMATES, Place, Topology
from collectives.topology._errors import UsageError


def neighbours(topology, rank):
    return [other for other in range(topology.size) if topology.bandwidth(rank, other)]


def test_places_get_the_estimate_of_their_link_kind():
    cpus = [Place("a", 0), Place("b"), Place("a", 0), Place("a", 1), Place("a")]
    topology = Topology.from_places([*cpus, *(Place("c", gpu // 2, f"cuda:{gpu}") for gpu in range(3))])
    kinds = {(0, 1): "network", (0, 2): "shared_memory", (0, 3): "cross_numa", (3, 4): "shared_memory"}
    for (a, b), kind in (kinds | {(5, 6): "pcie", (5, 7): "cross_pcie"}).items():
        assert topology.kind(a, b) == kind
        assert (topology.bandwidth(a, b), topology.latency(a, b)) == ESTIMATES[kind]
    assert topology.hosts == ("a", "b", "c")
    assert (topology.kind(2, 2), topology.bandwidth(2, 2)) == (None, 0)


def test_measured_figures_follow_hosts_in_the_order_of_their_first_ranks():
    topology = Topology.from_places(
        [Place(host) for host in "zaza"],
        bandwidth=[[0, 1e8], [2e8, 0]],
        latency=[[0, 1e-4], [2e-4, 0]],
        within={"a": (3e9, 3e-6)},
    )
    assert (topology.bandwidth(2, 1), topology.bandwidth(1, 2), topology.latency(3, 0)) == (1e8, 2e8, 2e-4)
    assert (topology.bandwidth(1, 3), topology.bandwidth(0, 2)) == (3e9, ESTIMATES["shared_memory"].bandwidth)


def test_shapes():
    assert neighbours(Topology.ring(5), 0) == [1, 4]
    assert neighbours(Topology.tree(7), 1) == [0, 3, 4]
    assert neighbours(Topology.tree(4, arity=1), 2) == [1, 3]
    assert neighbours(Topology.fully_connected(4), 2) == [0, 1, 3]
    assert [place.host for place in Topology.cluster(2, 2).places] == ["host0", "host0", "host1", "host1"]
    assert Topology.ring(1).size == Topology.tree(1).size == 1


def test_a_matrix_is_copied_and_its_meaningless_entries_ignored():
    bandwidth = np.array([[np.inf, 5, 0], [0, np.inf, 6], [7, 0, np.inf]])
    topology = Topology.from_matrix(bandwidth, np.where(bandwidth > 0, 1e-3, np.inf))
    bandwidth[0, 1] = 9
    assert (topology.bandwidth(0, 1), topology.latency(0, 1), topology.kind(1, 0)) == (5, 1e-3, None)


def test_a_subset_is_renumbered():
    bandwidth = np.arange(1, 10).reshape(3, 3) * 1e8
    places = [Place("a", 0), Place("b"), Place("a", 1), Place("c"), Place("a", 0)]
    topology, ranks = Topology.from_places(places, bandwidth=bandwidth), [3, 4, 2, 0]
    subset = topology.subset(ranks)
    assert subset.places == tuple(places[rank] for rank in ranks)
    for a, b in np.ndindex(4, 4):
        assert subset.bandwidth(a, b) == topology.bandwidth(ranks[a], ranks[b])


def test_the_fingerprint_follows_the_content():
    assert Topology.ring(3).fingerprint == Topology.fully_connected(3).fingerprint
    assert Topology.cluster(3, 2).subset(range(4)) == Topology.cluster(2, 2)
    different = [Topology.ring(4), Topology.ring(4, 1e8), Topology.ring(4, latency=1), Topology.tree(4)]
    different += [Topology.cluster(2, 2), Topology.from_places([Place(f"host{h}") for h in (0, 1, 0, 1)])]
    assert len({topology.fingerprint for topology in different}) == len(different)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Topology.from_matrix([[0, 1], [1]], 0), "rows differ"),
        (lambda: Topology.from_matrix([[0, 1, 1], [1, 0, 1]], 0), r"2 x 2 matrix, not of shape \(2, 3\)"),
        (lambda: Topology.from_matrix([[0, -1], [1, 0]], 0), r"bandwidth\[0\]\[1\] is -1"),
        (lambda: Topology.from_matrix([[0, 1], [np.nan, 0]], 0), r"bandwidth\[1\]\[0\] is nan"),
        (lambda: Topology.from_matrix([[0, 1], [1, 0]], [[0, np.inf], [0, 0]]), r"latency\[0\]\[1\] is inf"),
        (lambda: Topology.from_matrix([[0, "1"], [1, 0]], 0), "only numbers"),
        (lambda: Topology.from_matrix(5, 0), "square matrix"),
        (lambda: Topology.from_matrix([], []), "number of hosts"),
        (lambda: Topology.from_matrix([[0, 1], [0, 0]], 0), "no path leads from rank 1 to rank 0"),
        (lambda: Topology.fully_connected(3, 0), "disconnected"),
        (lambda: Topology.ring(0), "size"),
        (lambda: Topology.cluster(1, 5000), "ranks on one host"),
        (lambda: Topology.from_places(["a"]), "place of rank 0"),
        (lambda: Topology.from_places([Place("a", -1)]), "NUMA node"),
        (lambda: Topology.from_places([Place("a")], within={"b": (1, 1)}), "host 'b'"),
        (lambda: Topology.from_places([Place("a")] * 2, within={"a": (0, 1)}), "must all be linked"),
        (lambda: Topology.from_places([Place("a")] * 2, gpu_links={"a": [["X"]]}), "2 x 2"),
        (lambda: Topology.ring(3).bandwidth(0, -1), "from 0 to 2"),
        (lambda: Topology.ring(6).subset([0, 3]), "disconnected"),
        (lambda: Topology.ring(6).subset([1, 1]), "distinct"),
    ],
)
def test_bad_input_is_named(build, cause):
    with pytest.raises(UsageError, match=cause):
        build()
