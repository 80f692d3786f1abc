"""shard, batches and balance, where no back end matters."""

import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import jobs

import collectives as cc


def shards(n, size, shares=None):
    return [cc.shard(SimpleNamespace(rank=rank, size=size), n, shares=shares) for rank in range(size)]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.integers(0, 10**6), st.lists(st.floats(0, 1e6), min_size=1, max_size=9).filter(any))
def test_shards_tile_the_range_in_proportion(n, shares):
    parts = shards(n, len(shares), shares)
    assert [0, *(part.stop for part in parts)] == [*(part.start for part in parts), n]
    for part, share in zip(parts, shares, strict=True):
        assert abs(len(part) - n * (share / sum(shares))) < 1 + 1e-6
        assert share or not part
    assert shards(n, len(shares), [0.1] * len(shares)) == shards(n, len(shares))


@pytest.mark.parametrize(
    "shares", [[1], [0, 0], [1, -1], [1, np.nan], [1, np.inf], [1, "2"], "ab", 2], ids=repr
)
def test_bad_shares(shares):
    with pytest.raises(cc.UsageError, match="shard: shares must"):
        shards(4, 2, shares)


@pytest.mark.parametrize("bad", [{"n": -1}, {"global_batch_size": 0}, {"seed": 0.5}, {"drop_last": "no"}])
def test_bad_batches(comm, bad):
    with pytest.raises(cc.UsageError, match=f"batches: {next(iter(bad))} must"):
        cc.batches(comm, **{"n": 4, "global_batch_size": 2} | bad)


def test_batches_are_a_sequence(comm):
    steps = cc.batches(comm, 5, 2)
    assert (len(steps), steps[-1].tolist(), steps[0].dtype) == (3, [4], np.int64)
    assert [rows.tolist() for rows in steps[1:]] == [[2, 3], [4]]
    assert [rows.tolist() for rows in reversed(steps)] == [[4], [2, 3], [0, 1]]
    orders = {tuple(cc.batches(comm, 20, 20, seed=seed)[0]) for seed in (None, 0, 0, 1, 2**70)}
    assert len(orders) == 4


def test_a_slow_rank_gets_less(monkeypatch):
    clock = threading.local()
    monkeypatch.setattr(sys.modules[cc.balance.__module__], "perf_counter", lambda: clock.now)

    def measure(comm):
        def work():
            clock.now += [0.01, 0.04, 0.5][comm.rank]

        clock.now = 0.0
        shares = cc.balance(comm, work=work)
        return shares, len(cc.shard(comm, 127, shares=shares))

    wanted = pytest.approx([100 / 127, 25 / 127, 2 / 127])
    assert cc.testing.run(3, measure) == [(wanted, 100), (wanted, 25), (wanted, 2)]


def test_bad_balance(comm):
    for options in ({"by": "size"}, {"work": 3}, {"by": "memory", "work": print}):
        with pytest.raises(cc.UsageError, match=r"balance: (by|work) "):
            cc.balance(comm, **options)
    with pytest.raises(cc.MismatchError, match="disagree on by"):
        cc.testing.run(2, lambda comm: cc.balance(comm, ["speed", "memory"][comm.rank]))


def test_none_of_it_needs_torch():
    source = """if True:
        import sys
        sys.modules["torch"] = None
        import collectives as cc
        comm = cc.init()
        shares = cc.balance(comm)
        steps = cc.lockstep(comm, cc.batches(comm, 3, 2, shares=cc.balance(comm, "memory")))
        print(shares, cc.shard(comm, 3, shares=shares), [rows.tolist() for rows in steps])
    """
    assert jobs.run(None, "-c", source).stdout == "[1.0] range(0, 3) [[0, 1], [2]]\n"
