"""Jobs on several hosts, with real links between them. They are judged by byte counters."""

import pytest
from support import jobs

from collectives.topology import Topology

NBYTES = 2 << 20
SLOW_PAIR = ("--hosts", 4, "--rate", 400, "--slow", "0-1", "--slow-rate", 40)

ONE_ALL_REDUCE = f"""
    import sys
    import collectives as cc
    from support.values import assert_same, counting

    with cc.init(topology=sys.argv[1] if sys.argv[1:] else None) as comm:
        inputs = [counting(rank, {NBYTES // 8}) for rank in range(comm.size)]
        assert_same(cc.all_reduce(comm, inputs[comm.rank].copy()), sum(inputs))
"""


over_both = pytest.mark.parametrize("network", [(), ("--tcp",)], ids=["MPI", "TCP"])


def test_every_operation_is_right_across_hosts(on_hosts, tmp_path):
    script = """
        import numpy as np
        import collectives as cc
        from support.values import ALGORITHMS, assert_same, counting

        with cc.init() as comm:
            rank, size = comm.rank, comm.size
            assert [place.host for place in comm.topology.places] == ["node0", "node0", "node1", "node1"]
            assert (comm.local_rank, comm.local_size) == (rank % 2, 2)
            for length in (3, 50_001):
                inputs = [counting(peer, length) for peer in range(size)]
                x, total = inputs[rank], sum(inputs)
                for how in ({"algorithm": algorithm} for algorithm in ALGORITHMS):
                    assert_same(cc.all_reduce(comm, x.copy(), **how), total)
                    assert_same(cc.broadcast(comm, x.copy(), 3, **how), inputs[3])
                    assert_same(cc.reduce_scatter(comm, x, **how), np.array_split(total, size)[rank])
                    assert_same(cc.all_gather(comm, x, **how), np.concatenate(inputs))
                shares = [np.array_split(each, size)[rank] for each in inputs]
                assert_same(cc.all_to_all(comm, x), np.concatenate(shares))
                assert_same(cc.send_recv(comm, x, (rank + 1) % size, (rank - 1) % size), inputs[rank - 1])
    """
    sent = on_hosts(("--hosts", 2, "--ranks-per-host", 2), jobs.write_script(tmp_path, script)).sent
    assert min(sent[0, 1], sent[1, 0]) > 50_001 * 8 * 5


@over_both
def test_two_hosts_send_a_vector_once_each_way(on_hosts, tmp_path, network):
    layout = (*network, "--hosts", 2, "--ranks-per-host", 2)
    sent = on_hosts(layout, jobs.write_script(tmp_path, ONE_ALL_REDUCE)).sent
    for crossed in (sent[0, 1], sent[1, 0]):
        assert NBYTES <= crossed < 1.25 * NBYTES  # a flat ring would send 1.5 times the vector


@pytest.mark.slow
@over_both
def test_a_calibrated_plan_keeps_the_bulk_off_a_slow_link(on_hosts, tmp_path, network):
    layout, script = (*network, *SLOW_PAIR), jobs.write_script(tmp_path, ONE_ALL_REDUCE)
    blind = on_hosts(layout, script).sent
    assert blind[0, 1] + blind[1, 0] > NBYTES / 2

    on_hosts(layout, "-m", "collectives", "calibrate", "-o", "cluster.json")
    topology = Topology.load(tmp_path / "cluster.json")
    links = sorted((topology.bandwidth(a, b), a, b) for a in range(4) for b in range(4) if a != b)
    assert {link[1:] for link in links[:2]} == {(0, 1), (1, 0)}

    informed = on_hosts(layout, script, "cluster.json").sent
    assert informed[0, 1] + informed[1, 0] < NBYTES / 20
    assert informed.sum() >= 6 * NBYTES  # the least that any all-reduce on four hosts sends
