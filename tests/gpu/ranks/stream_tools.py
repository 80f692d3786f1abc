"""What the tests of background work and of capture share."""

import time
from contextlib import contextmanager

import cupy
import numpy as np
import pytest
import standin
from support.paths import NETWORK
from support.values import counting, reduced

import collectives as cc

DEADLINE = 10
N = 3000


@pytest.fixture(params=["nccl", "staged"])
def either(request, comm):
    """A communicator for each road that GPU tensors can take."""
    if request.param == "nccl":
        yield comm
    else:
        with cc.init(NETWORK, timeout=2 * DEADLINE) as staged:
            yield staged


@pytest.fixture
def side():
    """For the ranks to meet, whatever the communicator under test is busy with."""
    with cc.init(NETWORK, timeout=2 * DEADLINE) as host:
        yield host


def new_stream():
    return cupy.cuda.Stream(non_blocking=True)


def held(stream):
    return standin.hold(stream, 1.5 * DEADLINE)


@contextmanager
def slow_gpu():
    """Work enqueued in the block lags so far behind the host that a read which does not wait is stale."""
    usual = standin.set_delay(40_000)
    try:
        yield
    finally:
        standin.set_delay(usual)


def ready(array):
    result = cupy.asarray(array)
    cupy.cuda.get_current_stream().synchronize()
    return result


def mine(comm):
    return ready(counting(comm.rank, N))


def total(comm, op="sum"):
    return reduced([counting(rank, N) for rank in range(comm.size)], op)


def joined(comm):
    return np.concatenate([counting(rank, N) for rank in range(comm.size)])


def eventually(condition):
    __tracebackhide__ = True
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.005)
