"""Deadlines and lost peers, on every path. The faults themselves are in faults.py."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from faults import FAULTS
from scenes import PLACES, scene

import collectives as cc


@pytest.mark.parametrize("name", FAULTS)
@scene("import faults; faults.main()", 4, PLACES)
def test_on_real_ranks(ran, name):
    ran.ended_well(f"{name} ok")


@pytest.fixture(scope="module")
def on_threads():
    with ThreadPoolExecutor(4) as pool:
        yield {name: pool.submit(cc.testing.run, 4, fault) for name, fault in FAULTS.items()}


@pytest.mark.parametrize("name", FAULTS)
def test_on_threads(on_threads, name):
    assert on_threads[name].result() == [None] * 4


def test_all_errors_share_a_base():
    for name in cc.__all__:
        assert not name.endswith("Error") or issubclass(getattr(cc, name), cc.DistributedError)
    assert issubclass(cc.UsageError, ValueError)


def test_a_timeout_keeps_its_ranks_when_pickled():
    with cc.NoOpCommunicator() as comm:
        (error,) = cc.all_gather_object(comm, cc.CollectiveTimeoutError("late", [3, 1]))
    assert (str(error), error.missing_ranks) == ("late", [1, 3])
