"""When plans change to long messages."""

import pytest

from collectives.comm._engines import link_speed
from collectives.topology import Topology, plan

LONG = 16 << 20


@pytest.mark.parametrize(
    ("nbytes", "seconds", "peer_says", "is_fast", "rounds"),
    [
        (LONG, 0.01, b"fast", True, 1),
        (LONG, 0.01, b"", False, 8),
        (LONG, 0.1, b"fast", False, 8),
        (1 << 20, 1e-4, b"fast", False, 0),
    ],
)
def test_the_network_is_fast_once_every_rank_finds_it_so(
    monkeypatch, nbytes, seconds, peer_says, is_fast, rounds
):
    clock, said = [0.0], []
    monkeypatch.setattr(link_speed, "perf_counter", lambda: clock[0])
    speed = link_speed.LinkSpeed(lambda blob: said.append(blob) or [blob, peer_says])
    for _ in range(20):
        with speed.timing(nbytes):
            clock[0] += seconds
    assert (speed.is_fast, len(said)) == (is_fast, rounds)


def test_long_messages_keep_the_variant_and_spare_a_deep_pipeline():
    pair = plan(Topology.cluster(2, 1), "all_reduce", LONG)
    longer = link_speed.with_long_messages(pair)
    assert longer.variant == pair.variant and len(longer.schedule.steps(0)) < len(pair.schedule.steps(0))
    chain = plan(Topology.cluster(16, 1), "broadcast", LONG, "ring")
    assert link_speed.with_long_messages(chain) is chain
