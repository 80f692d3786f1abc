"""How a host's cores are shared out, on machines that this one is not."""

import os

from hypothesis import given, settings
from hypothesis import strategies as st

import collectives as cc
from collectives._binding import Claim, bind_near_device, share_out

# Two NUMA nodes of four cores. CPU n + 8 is the second hardware thread of core n.
SEATS = {cpu: (cpu % 8 // 4, cpu % 8) for cpu in range(16)}
NODES = [frozenset(cpu for cpu in SEATS if SEATS[cpu][0] == node) for node in range(2)]


def claim(allowed=SEATS, near=()):
    return Claim({cpu: SEATS[cpu] for cpu in allowed}, frozenset(near))


def test_ranks_get_whole_cores_within_one_node():
    assert share_out([claim()] * 2) == NODES
    assert share_out([claim()] * 3) == [{0, 1, 2, 8, 9, 10}, {3, 4, 5, 11, 12, 13}, {6, 7, 14, 15}]


def test_ranks_go_to_their_gpus_node():
    claims = [claim(near=NODES[node]) for node in (1, 0, 1)]
    assert share_out(claims) == [{4, 5, 12, 13}, NODES[0], {6, 7, 14, 15}]


def test_hardware_threads_are_split_only_when_cores_run_out():
    assert share_out([claim([0, 1, 8, 9])] * 4) == [{0}, {8}, {1}, {9}]


def test_the_launcher_has_the_last_word():
    assert share_out([claim([0, 1], NODES[1]), claim([3, 4], NODES[1])]) == [{0, 1}, {4}]


def test_a_far_core_is_better_than_a_shared_one():
    assert share_out([claim([0, 4], NODES[0])] * 2) == [{0}, {4}]


def test_too_many_ranks_share_evenly():
    assert share_out([claim([2, 5])] * 5) == [{2}, {5}, {2}, {5}, {2}]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.builds(claim, st.sets(st.integers(0, 15), min_size=1), st.sampled_from([(), *NODES]))))
def test_every_rank_gets_allowed_cores_and_shares_only_if_none_is_free(claims):
    shares = share_out(claims)
    for rank, (share, mine) in enumerate(zip(shares, claims, strict=True)):
        assert share and share <= mine.allowed.keys()
        others = set().union(*shares[:rank], *shares[rank + 1 :])
        if len(share) == 1 and share <= others and mine.near.isdisjoint(share):
            assert mine.allowed.keys() <= others


def test_ranks_that_are_threads_leave_the_process_alone():
    before = os.sched_getaffinity(0)
    cc.testing.run(2, bind_near_device)
    assert os.sched_getaffinity(0) == before
