"""The Chrome trace, and the clocks under it."""

import json
import os
import threading
from itertools import groupby

import numpy as np
import pytest

import collectives as cc
from collectives._profile.clocks import align


def test_structure(tmp_path):
    path = tmp_path / "trace.json"

    def rank(comm):
        threading.current_thread().name = f'"main" \\ {comm.rank}'
        child = comm.split(0)
        with cc.profile(comm) as profile:
            handles = [cc.all_reduce(each, np.ones(40_000), async_op=True) for each in (comm, child)]
            cc.send_recv(comm, np.ones((9, 2))[:, 0], (comm.rank + 1) % 3, (comm.rank - 1) % 3)
            for handle in handles:
                handle.wait()
            cc.all_reduce(comm, np.ones((40_000, 2))[:, 1], algorithm="ring")
        profile.save(path)

    cc.testing.run(3, rank)
    assert os.listdir(tmp_path) == ["trace.json"]
    events = json.loads(path.read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    names = {(e["name"], e["pid"], e["tid"]): e["args"].get("name") for e in events if e["ph"] == "M"}
    assert len(slices) + len(names) == len(events)
    assert [name for key, name in names.items() if key[0] == "process_name"] == [
        f"rank {rank} (localhost, cpu)" for rank in range(3)
    ]
    assert len({event["tid"] for event in slices}) == 9  # a rank's own thread and two in the background

    # Perfetto requires the slices of a track to nest.
    for (pid, tid), track in groupby(
        sorted(slices, key=lambda e: (e["tid"], e["ts"], -e["dur"])), lambda e: (e["pid"], e["tid"])
    ):
        assert names["thread_name", pid, tid]
        ends = []
        for event in track:
            start, length = round(event["ts"] * 1000), round(event["dur"] * 1000)
            assert start >= 0 and length >= 0
            ends = [end for end in ends if end > start]
            assert len(ends) == 0 if event["cat"] == "operation" else start + length <= ends[-1]
            ends.append(start + length)

    *_, operation, waiting, packing, unpacking = (event for event in slices if event["pid"] == 2)
    assert names["thread_name", 2, operation["tid"]] == '"main" \\ 2'
    assert operation["args"].pop("predicted_us") > 0
    assert operation["args"] == {
        "communicator": "comm",
        "bytes": 320_000,
        "path": "threads",
        "algorithm": "ring",
        "strided_bytes": 640_000,
    }
    assert [e["name"] for e in (waiting, packing, unpacking)] == ["waiting", "strided copy", "strided copy"]


@pytest.fixture
def profile():
    comm = cc.NoOpCommunicator()
    with cc.profile(comm, max_events=3) as profile:
        for length in range(1, 11):
            cc.all_reduce(comm, np.ones(length, np.uint8))
    return profile


def test_the_latest_events_are_kept(profile, tmp_path):
    profile.save(str(tmp_path / "trace.json"))
    trace = json.loads((tmp_path / "trace.json").read_text())
    assert [e["args"]["bytes"] for e in trace["traceEvents"] if e["name"] == "all_reduce"] == [8, 9, 10]
    assert trace["otherData"]["dropped_events"] == 7


def test_a_bad_path_loses_nothing(profile, tmp_path):
    for path in (tmp_path / "no" / "trace.json", tmp_path, None):
        with pytest.raises(cc.UsageError, match=r"profile\.save"):
            profile.save(path)
    assert os.listdir(tmp_path) == []
    (tmp_path / "link").symlink_to("trace.json")
    profile.save(tmp_path / "link")
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_a_pipe_is_written_in_place(profile):
    reader, writer = os.pipe()
    profile.save(f"/dev/fd/{writer}")
    os.close(writer)
    with open(reader) as pipe:
        assert json.load(pipe)["traceEvents"]


@pytest.mark.parametrize("hosts", ["abcd", "abab", "aaaa"])
def test_offsets_and_drift_are_measured(hosts):
    rng = np.random.default_rng(0)
    skews = [(5.0, 0.0), (9e5, 40e-6), (5.0, 0.0), (9e5, 40e-6)]

    def read(rank, time):
        return skews[rank][0] + time * (1 + skews[rank][1])

    def readings(start):
        meetings = start + 1e-3 * np.arange(16)
        return [
            [(read(r, t - rng.uniform(5e-6, 1e-4)), read(r, t + rng.uniform(5e-6, 1e-4))) for t in meetings]
            for r in range(4)
        ]

    for rank, clock in enumerate(align(hosts, readings(0), readings(3600))):
        assert clock.error < 1e-4
        for time in (1, 1800, 3599):
            assert abs(clock.aligned(read(rank, time)) - read(0, time)) <= clock.error + 1e-6
