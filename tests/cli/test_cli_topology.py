"""topo, plan and calibrate."""

from itertools import combinations
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import standin
from support import jobs

import collectives as cc
from collectives._cli import calibrate, link_timing, units
from collectives._cli.link_timing import Timing
from collectives.topology import ALGORITHMS, Place, Topology, plan

needs_gpus = pytest.mark.skipif(bool(standin.unavailable()), reason=str(standin.unavailable()))
FOUR_GPUS = "import standin; standin.install(4, layout='nvlink-pairs')"


def rows(text):
    return [line.split() for line in text.splitlines()]


def test_topo_shows_each_direction_and_names_slow_links(cli):
    bandwidth = [[0, 1e8, 2e9], [3e9, 0, 4e9], [0, 5e9, 0]]
    Topology.from_matrix(bandwidth, [[0, 1e-6, 2e-6], [3e-6, 0, 4e-6], [0, 6e-6, 0]]).save("t.json")
    shown = cli("topo", "t.json").stdout
    for row in ("0 . 0.1 2", "1 3 . 4", "2 none 5 .", "0 . 1 2", "2 none 6 ."):
        assert row.split() in rows(shown)
    assert shown.count("Slow link") == 1
    assert "host0 to host1 at 100 MB/s" in shown


def test_a_made_up_cluster_can_be_saved(cli):
    layout = ("--hosts", 4, "--ranks-per-host", 2, "--shape", "ring")
    cli("topo", *layout, "--bandwidth", "8Gbit", "--latency", "7us", "-o", "t.json")
    saved = Topology.load("t.json")
    assert (saved.size, saved.bandwidth(0, 2), saved.bandwidth(0, 4), saved.latency(0, 2)) == (
        8,
        1e9,
        0,
        7e-6,
    )


def test_a_large_topology_is_shown_by_host(cli):
    shown = cli("topo", "--hosts", 512, "--ranks-per-host", 8).stdout
    assert "the first 16 of 512" in shown
    assert "and 511 hosts like it" in shown
    assert len(shown.splitlines()) < 100


def test_names_stay_text(cli, tmp_path):
    name, host = "[bold]$x^$:smile:.json", "[/red]$\\nope$<b>\x1b[2J"
    Topology.from_places([Place(host)] * 17).save(name)
    shown = cli("topo", name, "--plot", "links.svg").stdout
    drawn = (tmp_path / "links.svg").read_text()
    ElementTree.fromstring(drawn)
    assert name in shown
    assert name in drawn
    assert host.replace("\x1b", "\\x1b") in shown
    assert "[/x].json" in cli("plan", "[/x].json", status=2).stderr


def test_plan_shows_the_planners_figures_and_reasons(cli, tmp_path):
    topology = Topology.cluster(4, 2, 125e6)
    topology.save("t.json")
    shown = cli("plan", "t.json", "--sizes", "8,64M", "--variants", "--plot", "p.png").stdout
    for nbytes in (8, 64 << 20):
        times = [units.time(plan(topology, "all_reduce", nbytes, name).seconds) for name in ALGORITHMS]
        wanted = " ".join(
            [units.size(nbytes), *times, plan(topology, "all_reduce", nbytes).algorithm]
        ).split()
        assert wanted in [row[: len(wanted)] for row in rows(shown)]
    assert shown.count("mainly because") == 2
    assert "double binary" in shown
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_plan_explains_one_size_in_full(cli):
    shown = cli("plan", "--hosts", 5, "--operation", "broadcast", "--root", 3, "--sizes", "1M").stdout
    assert plan(Topology.cluster(5, 1), "broadcast", 1 << 20, root=3).explain() in shown


def test_topo_alone_lists_this_hosts_devices(cli):
    shown = cli("topo").stdout
    assert "1 rank on 1 host" in shown
    assert cc.devices()[0].name in shown


@needs_gpus
def test_topo_shows_gpu_links_and_routes(job):
    shown = job(2, "topo", prelude=FOUR_GPUS).stdout
    assert shown.count("Stand-in GPU") == 4
    assert "nvlink: 2 links at 40 GB/s" in shown
    assert all(kind in shown for kind in ("copy", "peer-to-peer", "pinned staging"))


@pytest.mark.parametrize("size", range(1, 12))
def test_rounds_cover_every_pair_once_with_no_host_twice(size):
    rounds = list(calibrate.tournament(size))
    assert sorted(tuple(sorted(pair)) for pairs in rounds for pair in pairs) == [
        *combinations(range(size), 2)
    ]
    assert all(len({host for pair in pairs for host in pair}) == 2 * len(pairs) for pairs in rounds)
    assert len(rounds) <= size


def test_measured_figures_land_on_their_links(monkeypatch):
    """The timers are replaced by figures that spell out which link was timed."""
    places = [Place(*place) for place in [("a", 0), ("b", 0), ("a", 0), ("a", 1), ("c", 0)]]

    def ends(pair):
        return [info.id + 1 for info in pair._group.ranks.infos]

    monkeypatch.setattr(link_timing, "latency", lambda pair: Timing(sum(ends(pair)) * 1e-6, 0))
    monkeypatch.setattr(link_timing, "bandwidth", lambda pair, _: Timing(sum(ends(pair)) * 1e9, 0))
    monkeypatch.setattr(link_timing, "bandwidths", lambda pair: [Timing(end * 1e6, 0) for end in ends(pair)])
    given = Topology.from_places(places)
    found, *others = cc.testing.run(5, lambda _: calibrate.measure(cc.init(topology=given))[0])
    assert others == [found] * 4
    assert [found.bandwidth(*link) for link in [(0, 1), (1, 0), (4, 3), (3, 4)]] == [1e6, 2e6, 5e6, 1e6]
    assert [found.bandwidth(*link) for link in [(2, 0), (0, 3), (3, 2)]] == [4e9, 5e9, 5e9]
    assert [found.latency(*link) for link in [(1, 4), (0, 2)]] == [7e-6, 4e-6]


@pytest.mark.parametrize("first_stall", range(3, 12))
def test_two_stalls_do_not_lower_a_links_bandwidth(monkeypatch, first_stall):
    """The link carries 50 MB/s, and each window of a stream loses a millisecond to a busy machine."""
    now = windows = 0

    def exchange(sends, recvs):
        nonlocal now
        now += recvs[0][1].nbytes / 50e6

    def end_window(pair, seconds, timer):
        nonlocal now, windows
        now, windows = now + 1e-3 + 0.05 * (windows + 1 - first_stall in (0, 1)), windows + 1
        return seconds

    monkeypatch.setattr(link_timing, "perf_counter", lambda: now)
    monkeypatch.setattr(cc, "broadcast", end_window)
    assert 48e6 < link_timing.bandwidth(SimpleNamespace(rank=1, exchange=exchange), (0,)).figure < 50e6


def test_calibrate_saves_a_file_that_the_job_can_use(job, tmp_path):
    done = job(3, "calibrate", "-o", "c.json", env=jobs.TWO_HOSTS)
    assert done.stdout.count("Saved c.json") == 1
    measured = Topology.load(tmp_path / "c.json")
    defaults = Topology.from_places(measured.places)
    assert all(0 < measured.bandwidth(0, b) != defaults.bandwidth(0, b) for b in (1, 2))
    assert [path.name for path in tmp_path.iterdir()] == ["c.json"]


@needs_gpus
def test_calibrate_keeps_the_links_between_gpus(job, tmp_path):
    job(2, "calibrate", "-o", "c.json", prelude=FOUR_GPUS)
    assert Topology.load(tmp_path / "c.json").kind(0, 1) == "nvlink"


def test_an_unwritable_path_stops_every_rank_before_it_measures(job):
    prelude = "import collectives._cli.calibrate as calibrate; del calibrate.measure"
    done = job(2, "calibrate", "-o", "missing/c.json", status=2, prelude=prelude)
    assert done.stderr.count("cannot write missing/c.json") == 1
