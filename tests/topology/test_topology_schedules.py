"""Every plan is right, on any topology: proved on symbols, and run on numbers."""

from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collectives.topology import ALGORITHMS, OPERATIONS, Place, Topology, candidates, check, plan

quick = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@st.composite
def topologies(draw):
    """Hosts of unequal sizes with shuffled ranks, joined by links that may be missing, slow or one-way."""
    count = draw(st.integers(1, 7))
    hosts = draw(st.permutations([*range(count), *draw(st.lists(st.integers(0, count - 1), max_size=6))]))
    speeds = st.sampled_from(draw(st.sampled_from([[1e9], [1e8, 1e9], [0, 1e9], [0, 0, 0, 1e8, 1e9]])))
    bandwidth = np.array([[draw(speeds) for _ in range(count)] for _ in range(count)], float)
    for host in range(1, count):  # a way in and a way out keep it connected
        for link in ((draw(st.integers(0, host - 1)), host), (host, draw(st.integers(0, host - 1)))):
            bandwidth[link] = bandwidth[link] or 1e9
    places = [Place(f"h{host}", draw(st.sampled_from([None, 0, 1]))) for host in hosts]
    return Topology.from_places(places, bandwidth=bandwidth)


def gpu_hosts():
    """Two hosts of four GPUs, each with NVLinks in a square."""
    labels = [["X", "NV2", "SYS", "NV2"], ["NV2", "X", "NV2", "SYS"]]
    labels += [["SYS", "NV2", "X", "NV2"], ["NV2", "SYS", "NV2", "X"]]
    places = [Place(host, None, f"cuda:{gpu}") for host in "ab" for gpu in range(4)]
    return Topology.from_places(places, gpu_links={"a": labels, "b": labels})


SHAPES = {
    "alone": Topology.cluster(1, 1),
    "one host": Topology.cluster(1, 5),
    "2 x 2": Topology.cluster(2, 2),
    "3 x 7": Topology.cluster(3, 7),
    "13 hosts": Topology.fully_connected(13),
    "ring": Topology.ring(15),
    "one-way ring": Topology.from_matrix(np.roll(np.eye(5), 2, axis=1) * 1e9, 1e-5),
    "line": Topology.tree(6, arity=1),
    "star": Topology.tree(6, arity=5),
    "tree": Topology.tree(10),
    "gpus": gpu_hosts(),
}


@quick
@given(topologies(), st.sampled_from(OPERATIONS), st.sampled_from([None, 90, 400]), st.data())
def test_every_candidate_is_proved(topology, operation, segment_bytes, data):
    root = data.draw(st.integers(0, topology.size - 1))
    plans = candidates(topology, operation, 1000, root=root, segment_bytes=segment_bytes)
    assert {p.algorithm for p in plans} == set(ALGORITHMS)
    for p in plans:
        check(p.schedule, topology, operation, root=root)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("shape", SHAPES)
def test_named_shapes_are_proved_at_a_size_that_pipelines(shape, operation):
    topology = SHAPES[shape]
    root = topology.size // 2
    for p in candidates(topology, operation, 1 << 20, root=root):
        check(p.schedule, topology, operation, root=root)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_any_algorithm_can_be_forced_on_a_large_sparse_graph(algorithm):
    topology = Topology.tree(40, arity=3)
    forced = plan(topology, "all_reduce", 4096, algorithm)
    assert forced.algorithm == algorithm
    check(forced.schedule, topology, "all_reduce")


def chunk_edges(lengths, segments):
    pieces = [length // segments + (i < length % segments) for length in lengths for i in range(segments)]
    return np.cumsum([0, *pieces])


def execute(schedule, vectors, edges):
    """Run all ranks in lockstep, which works only if each send has the step number of its receive."""
    programs = [schedule.numbered_steps(rank) for rank in range(schedule.size)]
    for number in sorted(set().union(*programs)):
        steps = {rank: program[number] for rank, program in enumerate(programs) if number in program}
        wires = defaultdict(list)
        for rank, step in steps.items():
            for peer, start, stop in step.sends:
                wires[rank, peer].append(vectors[rank][edges[start] : edges[stop]].copy())
        for rank, step in steps.items():
            terms = defaultdict(dict)
            for peer, start, stop, reduce in step.recvs:
                if reduce:
                    terms[edges[start], edges[stop]][peer] = wires[peer, rank].pop(0)
                else:
                    vectors[rank][edges[start] : edges[stop]] = wires[peer, rank].pop(0)
            for (low, high), received in terms.items():
                received[rank] = vectors[rank][low:high]
                vectors[rank][low:high] = sum(received[peer] for peer in sorted(received))
        assert not any(wires.values())


@quick
@given(topologies(), st.sampled_from(OPERATIONS), st.integers(0, 1000))
def test_every_candidate_computes_the_result(topology, operation, seed):
    random, size = np.random.default_rng(seed), topology.size
    lengths, root = random.integers(0, 30, size), int(random.integers(size))
    inputs = random.normal(size=(size, lengths.sum())).astype(np.float32)
    owner = np.repeat(np.arange(size), lengths)
    in_rank_order = sum(inputs)
    expected = {"broadcast": inputs[root], "all_gather": inputs[owner, np.arange(len(owner))]}
    for p in candidates(topology, operation, inputs[0].nbytes, root=root, segment_bytes=100):
        vectors = inputs.copy()
        execute(p.schedule, vectors, chunk_edges(lengths, p.schedule.segments))
        if operation == "reduce_scatter":
            result = vectors[owner, np.arange(len(owner))]
        else:
            result = vectors[0]
            assert (vectors == result).all()
        tolerance = 0 if p.single_fold else 1e-5
        np.testing.assert_allclose(result, expected.get(operation, in_rank_order), rtol=0, atol=tolerance)


@quick
@given(topologies(), st.sampled_from(OPERATIONS))
def test_links_are_those_that_the_steps_use(topology, operation):
    for p in candidates(topology, operation, 1000):
        used = {(r, s.peer) for r in range(topology.size) for step in p.schedule.steps(r) for s in step.sends}
        assert p.links == used


@quick
@given(topologies(), st.data())
def test_a_broadcast_never_writes_to_its_root(topology, data):
    root = data.draw(st.integers(0, topology.size - 1))
    for p in candidates(topology, "broadcast", 1000, root=root):
        assert not any(step.recvs for step in p.schedule.steps(root))


@pytest.mark.parametrize("nbytes", [4 << 20, (12 << 20) - 16, 16 << 20, (48 << 20) + 16, 100_000_016])
@pytest.mark.parametrize("shape", ["one host", "2 x 2", "star", "gpus"])
def test_a_step_receives_at_most_4_mib_for_reduction(shape, nbytes):
    topology = SHAPES[shape]
    lengths = np.diff(chunk_edges([nbytes // 16], topology.size))
    for p in candidates(topology, "all_reduce", nbytes):
        edges = 16 * chunk_edges(lengths, p.schedule.segments)
        for rank in range(topology.size):
            for step in p.schedule.steps(rank):
                assert sum(edges[r.stop] - edges[r.start] for r in step.recvs if r.reduce) <= 4 << 20, p


def test_segment_bytes_bounds_every_message():
    for p in candidates(SHAPES["2 x 2"], "all_reduce", 4096, segment_bytes=64):
        chunk = 4096 / (4 * p.schedule.segments)
        sizes = [(s.stop - s.start) * chunk for step in p.schedule.steps(0) for s in step.sends]
        assert 32 < max(sizes) <= 64


def test_a_large_ring_leaves_folds_free_to_overlap_the_next_step():
    steps = plan(Topology.fully_connected(4, 125e6), "reduce_scatter", 8 << 20, "ring").schedule.steps(1)
    assert len(steps) > 3
    for step, following in pairwise(steps):
        (fold,) = step.recvs
        assert all(m.stop <= fold.start or fold.stop <= m.start for m in (*following.sends, *following.recvs))


@pytest.mark.parametrize("hosts", ["aabb", "abab", "aaabb", "abbb"])
def test_two_hosts_send_each_other_about_one_vector(hosts):
    topology = Topology.from_places([Place(host) for host in hosts], bandwidth=125e6)
    schedule = plan(topology, "all_reduce", 8 << 20).schedule
    chunks = Counter()
    for rank, host in enumerate(hosts):
        for step in schedule.steps(rank):
            chunks[host] += sum(s.stop - s.start for s in step.sends if hosts[s.peer] != host)
    assert chunks["a"] == chunks["b"] == len(hosts) * schedule.segments
