"""Which path a call took, and which it should have taken.

A call is *fast* if the C core finishes it, and *general* if the Python function behind the C one
runs. What to expect follows from how the job was started, and never from what the package says it
can do, so that a fast path which has switched itself off fails the tests.
"""

import inspect
import os
import sys
import time
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import collectives as cc
from collectives._operations import objects
from collectives.comm._base import extension

#: The host back end of a job that `jobs` has started.
NETWORK = "tcp" if "TEST_WITHOUT_MPI" in os.environ else "mpi"

_ENTRY_POINTS = [
    *(cc.all_reduce, cc.reduce, cc.reduce_scatter, cc.broadcast, cc.all_gather, cc.gather, cc.scatter),
    *(cc.all_to_all, cc.barrier, cc.send, cc.recv, cc.send_recv),
    *(objects._broadcast_object, objects._all_gather_object),  # only their general paths call these
]
_PYTHON_FUNCTIONS = {id(inspect.unwrap(entry).__code__) for entry in _ENTRY_POINTS}


class Expected(NamedTuple):
    shared_memory: bool  # all ranks have it in common
    fast: bool | None  # the fast path takes this library's tensors; None if in some calls only


def on_real_ranks(config):
    return config.getoption("--all-ranks") or config.getoption("--with-mpi")


def on_processes(comm):
    return comm.backend in ("mpi", "nccl", "tcp")


def over_mpi(comm):
    return comm.backend in ("mpi", "nccl") and "mpi4py.MPI" in sys.modules


def expected(comm, lib=None):
    """Collective: one rank that lacks a path keeps all the others off it."""
    has_core = on_processes(comm) and sys.platform == "linux" and "support.no_core" not in sys.modules
    mine = [
        has_core and os.environ.get(f"COLLECTIVES_{name}") != "0" for name in ("SHARED_MEMORY", "FAST_PATH")
    ]
    can_share, switched_on = map(all, zip(*cc.all_gather_object(comm, mine), strict=True))
    shared_memory = can_share and comm.local_size == comm.size > 1
    if switched_on and comm.backend == "nccl" and lib and lib.name in ("cupy", "torch-cuda"):
        return Expected(shared_memory, None)  # tests/gpu/ranks/on_fast_path.py says in which
    entered = switched_on and (lib is None or _readable_in_c(lib))
    return Expected(shared_memory, entered)


def _readable_in_c(lib):
    if lib.name != "torch":
        return lib.name == "numpy"
    import torch

    return torch.__version__ >= "2.13" or hasattr(torch.Tensor, "__dlpack_c_exchange_api__")


@contextmanager
def first_call(matches):
    """Gives a list that gets the name of the first Python function of this thread whose frame `matches`."""
    found, previous = [], sys.getprofile()

    def watch(frame, event, _):
        if event == "call" and matches(frame):
            found.append(frame.f_code.co_name)
            sys.setprofile(previous)

    sys.setprofile(watch)
    try:
        yield found
    finally:
        sys.setprofile(previous)


def general_call():
    """Other frames of the package prove nothing: a fast call runs some whenever a peer is late."""
    return first_call(lambda frame: id(frame.f_code) in _PYTHON_FUNCTIONS)


@contextmanager
def takes(fast, case=""):
    """Asserts that all the block's calls are fast, or else that one is general."""
    __tracebackhide__ = True
    with general_call() as general:
        yield
    if fast:
        assert not general, f"{general[0]} took the general path {case}"
    elif fast is not None:
        assert general, f"no call took the general path {case}"


@contextmanager
def undisturbed():
    """Rules out the two ways in which a busy machine sends a call to Python. The C core waits as long as the
    machine may take to run a peer. No other thread takes the GIL while this one merely lacks a core."""
    usual = sys.getswitchinterval()
    extension.core.set_least_wait(1)
    sys.setswitchinterval(1)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)
        extension.core.set_least_wait(0)


def assert_expected_path(comm, calls, lib=None, watch=general_call):
    """Collective: `calls()` takes the expected path. That is for calls which go to Python when a peer is
    late, or when a background thread happens to come first. So one try that is fast on all ranks will do."""
    __tracebackhide__ = True
    can_be_fast, should_be_fast = expected(comm).fast, expected(comm, lib).fast
    general_tries = []
    for _ in range(50 if can_be_fast else 1):
        cc.barrier(comm)
        start = time.monotonic()
        with undisturbed() if can_be_fast else nullcontext(), watch() as found:
            calls()
        seconds, findings = time.monotonic() - start, cc.all_gather_object(comm, found)
        if not any(findings):
            assert should_be_fast, "no rank took the general path"
            return
        general_tries.append(f"after {seconds:.4f} s, by rank: {findings}")
    assert not should_be_fast, "\n".join(["no try was fast on all ranks", *general_tries])
