"""calibrate's warning about noisy timings. No test here depends on how long anything really takes."""

from itertools import chain, cycle, repeat
from types import SimpleNamespace

import pytest
from support import jobs

import collectives as cc
from collectives._cli import link_timing, noise
from collectives._cli.noise import Reading
from collectives.topology import Place, Topology

PLACES = [Place(f"node{rank}") for rank in range(100)]

SCRIPTED = """
import itertools, os
from collectives._cli import link_timing, noise

trips = itertools.cycle({trips})
link_timing._seconds = lambda action: (action(), next(trips))[1]
link_timing._settled = lambda window, pieces: {windows}
noise.perf_counter = itertools.count().__next__
noise._queued_seconds = itertools.count(step={waiting} * (os.environ["RANK"] == "1")).__next__
"""
STEADY = {"trips": [1e-3], "windows": [0.03] * 5, "waiting": 0}


@pytest.mark.parametrize(
    ("samples", "expected"),
    [([3], 0), ([3] * 5, 0), ([3, 3, 300, 3, 3], 0), ([5, 1, 4, 2, 3], 2 / 3), ([1, 3] * 10, 1)],
)
def test_the_spread_is_that_of_the_middle_half(samples, expected):
    assert noise.spread(samples) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kind", "ranks", "passes", "fails", "told"),
    [
        ("waiting", (1,), 0.25, 0.26, "rank 1 (node1) waited for a core for 26%"),
        ("bandwidth", (2, 0), 0.3, 0.31, "bandwidth between ranks 0 (node0) and 2 (node2) varied by 31%"),
        ("latency", (0, 1), 1, 1.01, "latency between ranks 0 (node0) and 1 (node1) varied by 101%"),
    ],
)
def test_each_kind_of_reading_has_its_limit(kind, ranks, passes, fails, told):
    assert noise.warning([Reading(kind, ranks, passes)], PLACES) is None
    assert told in noise.warning([Reading(kind, ranks, fails)], PLACES)


def test_only_the_worst_links_are_named_and_each_once():
    readings = [Reading("bandwidth", link, rank) for rank in range(1, 100) for link in [(0, rank), (rank, 0)]]
    assert noise.warning(readings, PLACES).splitlines()[1:-1] == [
        "  the bandwidth between ranks 0 (node0) and 99 (node99) varied by 9900%",
        "  the bandwidth between ranks 0 (node0) and 98 (node98) varied by 9800%",
        "  the bandwidth between ranks 0 (node0) and 97 (node97) varied by 9700%, and 96 more exceeded 30%",
    ]


@pytest.mark.parametrize(("after", "share"), [("9 2000000000 9\n", 0.5), ("", 0), ("a b", 0), (None, 0)])
def test_the_wait_for_a_core_is_read_where_the_system_tells_it(monkeypatch, tmp_path, after, share):
    path, readings = tmp_path / "schedstat", []
    monkeypatch.setattr(noise, "_SCHEDULER", path)
    monkeypatch.setattr(noise, "perf_counter", iter([10, 12]).__next__)
    if after is not None:
        path.write_text("1 1000000000 1\n" if share else after)
    with noise.watch_core(3, readings):
        if share:
            path.write_text(after)
    assert readings == [Reading("waiting", (3,), share)]


@pytest.mark.parametrize(("windows", "spread"), [([0.03], 0), ([0.03, 0.04, 0.05, 0.06, 0.07], 0.4)])
def test_a_bandwidths_spread_leaves_out_the_lead_in(monkeypatch, windows, spread):
    seconds = chain(repeat(1.0, 5), cycle(windows))
    monkeypatch.setattr(cc, "broadcast", lambda *_: next(seconds))
    pair = SimpleNamespace(rank=1, exchange=lambda sends, recvs: None)
    assert link_timing.bandwidth(pair, (0,)).spread == pytest.approx(spread)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "hosts", "told"),
    [
        ({}, {}, None),
        ({}, jobs.TWO_HOSTS, None),
        ({"windows": [0.03, 0.04, 0.05, 0.06, 0.07]}, {}, "varied by 40%"),
        ({"windows": [0.03, 0.04, 0.05, 0.06, 0.07]}, jobs.TWO_HOSTS, "varied by 40%"),
        ({"trips": [1e-3, 9e-3]}, {}, "varied by 160%"),
        ({"waiting": 0.5}, {}, "waited for a core for 50%"),
    ],
)
def test_the_command_warns_of_noise_and_still_saves(job, tmp_path, script, hosts, told):
    prelude = SCRIPTED.format(**STEADY | script)
    done = job(2, "calibrate", "-o", "c.json", env=jobs.TCP | hosts, prelude=prelude)
    assert Topology.load(tmp_path / "c.json").size == 2
    assert (done.stdout + done.stderr).count("noisy") == bool(told)
    if told:
        assert done.stdout.count(told) == 1
        assert "calibrate again" in done.stdout
