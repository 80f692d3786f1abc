"""What a profile records, and how its block begins and ends. Ranks are threads."""

import gc
import threading
import time
import tracemalloc

import numpy as np
import pytest
from support.values import counting

import collectives as cc


def rows(profile, **wanted):
    return [row for row in profile.totals() if wanted.items() <= row.items()]


def test_every_rank_holds_every_ranks_operations():
    def rank(comm):
        cc.all_reduce(comm, np.ones(7))
        with cc.profile(comm) as profile:
            for _ in range(3):
                total = cc.all_reduce(comm, counting(comm.rank, 5000), algorithm="ring")
            cc.broadcast(comm, counting(comm.rank, 3), async_op=True)
            if comm.rank == 0:
                cc.send(comm, counting(0, 11), 2)
            if comm.rank == 2:
                cc.recv(comm, 0)
        cc.barrier(comm)
        np.testing.assert_array_equal(total, sum(counting(r, 5000) for r in range(3)))
        return profile

    first, *others = cc.testing.run(3, rank)
    assert all(other.totals() == first.totals() and str(other) == str(first) for other in others)
    found = {(r["rank"], r["operation"], r["calls"], r["bytes"], r["algorithm"]) for r in first.totals()}
    assert found == {
        *((rank, "all_reduce", 3, 120_000, "ring") for rank in range(3)),
        *((rank, "broadcast", 1, 24, "all_to_all") for rank in range(3)),
        (0, "send", 1, 88, None),
        (2, "recv", 1, 88, None),
    }
    assert {row["path"] for row in first.totals()} == {"threads"}


def test_time_is_waiting_until_the_last_rank_comes():
    def rank(comm):
        with cc.profile(comm) as profile:
            time.sleep(0.2 * comm.rank)
            cc.all_reduce(comm, np.ones(10))
        return profile

    early, late = cc.testing.run(2, rank)[0].totals()
    assert early["waiting"] > late["waiting"] + 0.1
    assert early["waiting"] > early["moving"] > 0


def test_strided_copies_are_kept_apart_from_moving():
    comm = cc.NoOpCommunicator()
    with cc.profile(comm) as profile:
        cc.all_reduce(comm, counting(0, (50_000, 2))[:, 0])
        cc.broadcast(comm, counting(0, 50_000))
    strided, dense = profile.totals()
    assert (strided["strided_bytes"], dense["strided_bytes"], dense["copying"]) == (800_000, 0, 0)
    assert strided["copying"] > 0 and strided["moving"] > 0


def test_derived_communicators_are_recorded_and_others_are_not():
    def rank(comm):
        stranger, early = cc.init(), comm.split(0)
        grandchild = comm.split(0).split(0)
        gc.collect()
        with cc.profile(comm) as profile:
            late = comm.split(None if comm.rank == 0 else 1)
            family = [stranger, comm.host, early, early.host, grandchild, late]
            for length, each in enumerate(family, 1):
                if each:
                    cc.all_reduce(each, np.ones(length))
        assert not any(each._group.queue.counters.recorder for each in [comm, *family] if each)
        return profile

    profile = cc.testing.run(2, rank)[0]
    early = {"host": 16, "split 1": 24, "split 1.host": 32, "split 2.split 1": 40}
    for rank, expected in enumerate([early, early | {"split 3": 48}]):
        found = rows(profile, rank=rank, operation="all_reduce")
        assert {row["communicator"]: row["bytes"] for row in found} == expected


def test_gradient_sync_is_recorded():
    torch = pytest.importorskip("torch")

    def rank(comm):
        model = torch.nn.Linear(100, 50)
        cc.broadcast_state(comm, model)
        sync = cc.GradientSync(comm, model)
        with cc.profile(comm) as profile, sync():
            model(torch.ones(100)).sum().backward()
        return profile

    found = rows(cc.testing.run(2, rank)[0], rank=1, communicator="split 1")
    assert sum(row["bytes"] for row in found) >= 5050 * 4


def test_profiles_nest():
    comm = cc.NoOpCommunicator()
    with cc.profile(comm) as outer:
        with cc.profile(comm) as inner, cc.profile(comm.host) as local:
            cc.barrier(comm)
            cc.barrier(comm.host)
        cc.barrier(comm)
    counts = [
        {r["communicator"]: r["calls"] for r in rows(p, operation="barrier")} for p in (outer, inner, local)
    ]
    assert counts == [{"comm": 2, "host": 1}, {"comm": 1, "host": 1}, {"comm": 1}]


def test_memory_is_bounded_and_totals_stay_exact():
    comm, x = cc.NoOpCommunicator(), np.ones(2000)

    def work():
        for length in range(1, 2001):
            cc.all_reduce(comm, x[:length])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        with cc.profile(comm, max_events=50) as profile:
            first, second = work(), work()
    finally:
        tracemalloc.stop()
    assert second - first < 100_000  # 2,000 more events would take several times that
    assert sum(row["calls"] for row in profile.totals()) == 4000
    assert sum(row["bytes"] for row in profile.totals()) == 2 * 8 * sum(range(2001))
    assert len(profile.totals()) < 10


def test_short_lived_communicators_share_a_row():
    comm = cc.NoOpCommunicator()
    with cc.profile(comm) as profile:
        for _ in range(100):
            with comm.split(0) as child:
                cc.barrier(child)
    found = rows(profile, operation="barrier")
    assert (len(found), sum(row["calls"] for row in found), found[-1]["communicator"]) == (64, 100, "others")


def test_an_exception_leaves_without_waiting():
    left = threading.Event()

    def rank(comm):
        with pytest.raises(KeyError), cc.profile(comm) as profile:
            cc.barrier(comm)
            assert comm.rank == 0 or left.wait(10)
            raise KeyError
        left.set()
        assert cc.all_reduce(comm, comm.rank + 1) == 3
        return profile

    for number, profile in enumerate(cc.testing.run(2, rank)):
        assert [(row["rank"], row["operation"]) for row in profile.totals()] == [(number, "barrier")]
        assert f"rank {number} only" in str(profile)


def test_a_peer_that_left_is_an_error_and_this_ranks_record_survives():
    def rank(comm):
        with pytest.raises(cc.PeerLostError if comm.rank else KeyError), cc.profile(comm) as profile:
            cc.barrier(comm)
            if comm.rank == 0:
                raise KeyError
        return profile

    assert "barrier" in str(cc.testing.run(2, rank)[1])


def test_a_communicator_closed_in_the_block_leaves_this_ranks_record():
    def rank(comm):
        with cc.profile(comm) as profile, comm:
            cc.barrier(comm)
        return [row["rank"] for row in profile.totals()]

    assert cc.testing.run(2, rank) == [[0], [1]]


def test_failed_calls_are_counted():
    def rank(comm):
        with cc.profile(comm) as profile, pytest.raises(cc.MismatchError):
            cc.all_reduce(comm, np.ones(4 + comm.rank))
        return profile

    profile = cc.testing.run(2, rank)[0]
    assert [(row["calls"], row["failures"], row["moving"]) for row in profile.totals()] == [(1, 1, 0)] * 2
    assert "failed" in str(profile)


def test_all_ranks_must_enter():
    def rank(comm):
        with pytest.raises(cc.MismatchError, match="profile"):
            cc.barrier(comm) if comm.rank else cc.profile(comm).__enter__()
        with pytest.raises(cc.UsageError if comm.rank else cc.MismatchError, match="max_events"):
            cc.profile(comm, max_events=-comm.rank).__enter__()
        return comm._group.queue.counters.recorder

    assert cc.testing.run(2, rank) == [None, None]


def test_misuse():
    with pytest.raises(cc.UsageError, match="profile: the first argument must be a communicator"):
        cc.profile("comm")
    with cc.profile(cc.NoOpCommunicator()) as profile:
        assert "recording" in str(profile)
        with pytest.raises(cc.UsageError, match="until the `with` block has ended"):
            profile.advice()
    assert (profile.advice(), profile.totals()) == ([], [])
    assert "no operations" in str(profile)
    with pytest.raises(cc.UsageError, match="one block"):
        profile.__enter__()


def test_a_users_own_communicator():
    class Own:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    def rank(comm):
        own = Own(comm)
        with cc.profile(own) as profile:
            cc.all_reduce(own, np.ones(6))
        return profile

    profile = cc.testing.run(2, rank)[1]
    assert [(row["rank"], row["bytes"]) for row in profile.totals()] == [(0, 48), (1, 48)]
    assert "all_reduce" in str(profile)


def test_the_table():
    def rank(comm):
        comm._group.ranks.me = comm._group.ranks.me._replace(host="[red]node[/red]")
        with cc.profile(comm) as profile:
            for length in (300, 400, 500):
                cc.all_reduce(comm, np.ones(length), algorithm="tree")
        return str(profile)

    lines = cc.testing.run(2, rank)[0].splitlines()
    assert " ".join(lines[2].split()) == "operation size path algorithm calls bytes waiting moving"
    assert lines[4].split()[:8] == ["all_reduce", "2.34-3.91", "KiB", "threads", "tree", "3", "9.38", "KiB"]
    assert lines[9].split()[:4] == ["1", "[red]node[/red]", "cpu", "3"]


def test_the_table_of_many_ranks_shows_the_extremes():
    def rank(comm):
        with cc.profile(comm) as profile:
            time.sleep(0.3 * (comm.rank == 9))
            cc.barrier(comm)
        return profile

    shown = [line.split()[0] for line in str(cc.testing.run(18, rank)[0]).splitlines() if "localhost" in line]
    assert (len(shown), shown[0]) == (16, "9")
