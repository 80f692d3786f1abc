"""The rules that threads can provoke. test_profile_jobs.py has those that need processes."""

import time

import numpy as np
import pytest

import collectives as cc
from collectives.topology import Topology


def advice_on(ranks, work, word):
    def rank(comm):
        with cc.profile(comm) as profile:
            work(comm)
        return profile

    profile = cc.testing.run(ranks, rank)[0]
    found = [sentence for sentence in profile.advice() if word in sentence]
    assert all(sentence[:20] in str(profile) for sentence in found)
    return found


@pytest.mark.parametrize("late, words", [({2}, "rank 2 is a"), ({0, 3}, "ranks 0, 3 are")])
def test_straggler(late, words):
    def work(comm):
        for _ in range(3):
            time.sleep(0.1 * (comm.rank in late))
            cc.all_reduce(comm, np.ones(3))

    [sentence] = advice_on(4, work, "straggler")
    assert sentence.startswith(words)


def test_straggler_in_one_of_two_groups():
    """Ranks 0 and 1 wait in no operation either, but hold nobody up."""

    def work(comm):
        group = comm.split(comm.rank // 2)
        time.sleep(0.3 * (comm.rank == 3))
        cc.barrier(group)

    [sentence] = advice_on(4, work, "straggler")
    assert sentence.startswith("rank 3 is")


def test_no_straggler_when_all_are_slow_or_nobody_needs_the_slow_one():
    def work(comm):
        time.sleep(0.4)
        cc.barrier(comm)
        time.sleep(0.2 * (comm.rank == 0))

    assert advice_on(2, work, "straggler") == []


def test_small_calls():
    tensors = [np.full(4, float(i)) for i in range(200)]
    [sentence] = advice_on(1, lambda comm: [cc.all_reduce(comm, x) for x in tensors], "fuse")
    assert "small all_reduce calls" in sentence
    assert advice_on(1, lambda comm: cc.all_reduce(comm, tensors), "fuse") == []


def test_one_small_call_in_each_step_is_fine():
    def work(comm):
        for step in range(70):
            time.sleep(0.001)
            cc.all_reduce(comm, float(step))

    assert advice_on(1, work, "fuse") == []


def test_strided_copies():
    def work(comm):
        x = np.ones((512, 512))
        cc.all_reduce(comm, x.T if comm.rank == 1 else x)
        cc.broadcast(comm, x)

    [sentence] = advice_on(2, work, "Strided")
    assert "for all_reduce on rank 1: up to 4 MiB" in sentence
    assert advice_on(2, lambda comm: cc.all_reduce(comm, np.ones((3, 2))[:, 0]), "Strided") == []


@pytest.mark.parametrize("bandwidth, expected", [(1e15, 1), (1e3, 0)])
def test_bandwidth_against_a_supplied_topology(bandwidth, expected):
    def rank(_):
        comm = cc.init(topology=Topology.fully_connected(2, bandwidth, 0.0))
        x = np.ones(1 << 21)
        with cc.profile(comm) as profile:
            for _ in range(2):
                cc.broadcast(comm, x, algorithm="tree")
        return [sentence for sentence in profile.advice() if "Bandwidth" in sentence]

    found = cc.testing.run(2, rank)[0]
    assert len(found) == expected
    assert all("broadcast (tree) moved 16 MiB" in text and "that you supplied" in text for text in found)
