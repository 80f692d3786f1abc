"""The predictions that docs/topology.md quotes are the planner's."""

import re

import pytest
from support import jobs

from collectives.topology import Topology, plan

SCALING = (jobs.ROOT / "docs" / "topology.md").read_text().partition("## Predicted scaling")[2]


@pytest.mark.parametrize("ranks", [16, 64, 256, 1024, 4096])
def test_the_table_of_predicted_scaling(ranks):
    topology = Topology.cluster(ranks // 8, 8, bandwidth=12.5e9, latency=5e-6)
    cells = []
    for nbytes, decimals in ((8, 2), (1 << 20, 2), (256 << 20, 0)):
        chosen = plan(topology, "all_reduce", nbytes)
        cells.append(f"{chosen.seconds * 1e3:.{decimals}f} ms, {re.sub(' across .*', '', chosen.variant)}")
    assert f"| {ranks:,} | {' | '.join(cells)} |" in SCALING
