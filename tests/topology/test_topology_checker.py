"""The checker rejects broken schedules, and says what is wrong."""

from types import SimpleNamespace

import pytest

from collectives.topology import ALGORITHMS, OPERATIONS, Recv, Send, Step, Topology, check, plan
from collectives.topology._errors import UsageError


def written(*programs, segments=1):
    return SimpleNamespace(size=len(programs), segments=segments, steps=programs.__getitem__)


def send(peer, start=0, stop=2):
    return Step((Send(peer, start, stop),), ())


def recv(peer, start=0, stop=2, reduce=True):
    return Step((), (Recv(peer, start, stop, reduce),))


def together(*steps):
    return Step(sum((step.sends for step in steps), ()), sum((step.recvs for step in steps), ()))


def swap(peer, **how):
    return together(send(peer), recv(peer, **how))


def test_a_swap_is_an_all_reduce():
    check(written([swap(1)], [swap(0)]), Topology.ring(2), "all_reduce")


@pytest.mark.parametrize(
    ("programs", "operation", "cause"),
    [
        (([], []), "all_reduce", "lacks the contribution of rank 1"),
        (([send(1)], [recv(0)]), "all_reduce", "on rank 0 lacks"),
        (([swap(1)] * 2, [swap(0)] * 2), "all_reduce", "twice"),
        (([send(1), recv(1)], [send(0), recv(0)]), "all_reduce", "deadlock"),
        (([swap(1), send(1)], [swap(0)]), "all_reduce", "deadlock"),
        (([send(1, 0, 1)], [recv(0, 1, 2)]), "all_reduce", "does not match"),
        (([send(1, 0, 3)], [recv(0, 0, 3)]), "all_reduce", "out of range"),
        (([swap(1, reduce=False)], [swap(0)]), "all_reduce", "overwritten while they are sent"),
        (([together(recv(1), recv(1, 1, 2))], [together(send(0), send(0, 1, 2))]), "all_reduce", "overlap"),
        (([send(1)], [recv(0, reduce=False)]), "all_gather", "before it has them"),
        (([send(1)], [recv(0)]), "broadcast", "does not have"),
        (([send(1, 0, 1)], [recv(0, 0, 1)]), "reduce_scatter", "chunk 0 on rank 0 lacks"),
    ],
)
def test_faults_are_named(programs, operation, cause):
    with pytest.raises(UsageError, match=cause):
        check(written(*programs), Topology.ring(2), operation)


def test_a_missing_link_is_found():
    schedule = plan(Topology.fully_connected(3), "all_reduce", 64, "ring").schedule
    with pytest.raises(UsageError, match="no link"):
        check(schedule, Topology.tree(3), "all_reduce")


def test_equal_contributions_with_unequal_structure_are_found():
    """Rank 0 adds all three at once; ranks 1 and 2 end with (0 + 1) + 2."""
    whole = {"start": 0, "stop": 3}
    programs = [
        [together(send(1, **whole), recv(1, **whole), recv(2, **whole))],
        [together(send(0, **whole), recv(0, **whole)), together(send(2, **whole), recv(2, **whole))],
        [send(0, **whole), together(send(1, **whole), recv(1, **whole))],
    ]
    with pytest.raises(UsageError, match="different orders"):
        check(written(*programs), Topology.ring(3), "all_reduce")


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_dropping_any_step_breaks_a_real_schedule(algorithm, operation):
    topology = Topology.cluster(3, 2)
    schedule = plan(topology, operation, 1 << 16, algorithm).schedule
    for rank in range(topology.size):
        for index in range(len(schedule.steps(rank))):
            programs = [schedule.steps(other) for other in range(topology.size)]
            del programs[rank][index]
            with pytest.raises(UsageError):
                check(written(*programs, segments=schedule.segments), topology, operation)
