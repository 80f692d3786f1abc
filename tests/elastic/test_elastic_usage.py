"""cc.Elastic within one process: its arguments, its loop, and what a repeated step restores."""

import copy
import multiprocessing
import signal
import time

import pytest
import torch
from support.elastic import State
from torch import nn

import collectives as cc
import collectives.testing
from collectives._elastic.rollback import Rollback


def indices(steps):
    committed = []
    for step in steps:
        with step:
            pass
        committed += [step.index] * step.committed
    return committed


def test_each_loop_is_a_range():
    job = cc.Elastic()
    assert [indices(job.steps(3)), indices(job.steps(0)), indices(job.steps(4, start=2))] == [
        [0, 1, 2],
        [],
        [2, 3],
    ]
    for step in job.steps(9):
        with step:
            break
    assert indices(job.steps(2)) == [0, 1]


def test_all_ranks_start_with_the_state_of_rank_0():
    def main(comm):
        job = cc.Elastic(state := State(value=comm.rank + 5))
        return state.value, job.comm.size, indices(job.steps(2))

    assert cc.testing.run(3, main) == [(5, 3, [0, 1])] * 3


def test_a_rank_that_skips_a_collective_is_told_of_the_vote():
    def main(comm):
        with pytest.raises(cc.MismatchError) as caught, next(cc.Elastic().steps(1)) as step:
            if comm.rank:
                cc.barrier(step.comm)
        return "".join(getattr(caught.value, "__notes__", []))

    assert "the vote" in cc.testing.run(2, main)[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cc.Elastic(min_size=0), "Elastic: min_size must be an integer of at least 1"),
        (lambda: cc.Elastic(cc.init()), "Elastic: object 0 .NoOpCommunicator. needs state_dict"),
        (lambda: cc.Elastic(backend="udp"), "init: backend must be"),
        (lambda: cc.Elastic().steps(2.5), "steps: stop must be an integer"),
        (lambda: list(cc.Elastic().steps(2)), "step 0 has had no vote"),
        (lambda: next(cc.Elastic().steps(2)).committed, "step 0 has had no vote"),
        (lambda: next(cc.Elastic().steps(2)).__enter__().__enter__(), "can be entered only once"),
        (lambda: copy.deepcopy(cc.Elastic()), "cannot be pickled"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(cc.UsageError, match=message):
        call()


def test_the_users_handler_runs_too_and_comes_back():
    calls = []
    usual = signal.signal(signal.SIGTERM, handler := lambda *_: calls.append(1))
    try:
        job = cc.Elastic()
        assert indices(job.steps(1)) == [0] and signal.getsignal(signal.SIGTERM) is handler
        for step in job.steps(9):
            with step:
                signal.raise_signal(signal.SIGTERM)
        assert (step.index, job.preempted, calls, indices(job.steps(9))) == (0, True, [1], [])
    finally:
        signal.signal(signal.SIGTERM, usual)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_still_dies_of_sigterm():
    for step in cc.Elastic().steps(1):
        with step:
            context = multiprocessing.get_context("fork")
            started = context.Event()
            worker = context.Process(target=lambda started=started: (started.set(), time.sleep(30)))
            worker.start()
            started.wait()
            worker.terminate()
            worker.join()
    assert worker.exitcode == -signal.SIGTERM


def test_a_repeated_step_finds_the_buffers_as_they_were_and_no_gradients():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    model.register_buffer("replaced", torch.arange(3.0))
    model.register_buffer("expanded", torch.ones(1).expand(4))
    model.register_buffer("strided", torch.arange(6.0).view(2, 3).T)
    model.register_buffer("rebound", torch.arange(2))
    model.register_buffer("resized", torch.empty(0))
    model.register_buffer("cache", None)
    loose = nn.Parameter(torch.ones(2))
    rollback = Rollback([model, torch.optim.SGD([loose], lr=1)])

    def work():
        rollback.save()
        (model(torch.randn(5, 3)).sum() + loose.sum()).backward()
        model.replaced = model.replaced + 1
        model.expanded[0] += 1
        model.strided *= 2
        model.rebound.data = model.rebound + 1
        model.resized.resize_(len(model.resized) + 1).fill_(len(model.resized))

    for _ in range(3):
        work()
        before = copy.deepcopy(model.state_dict())
        work()
        model.cache = torch.ones(1)
        rollback.restore()
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert all(each.grad is None for each in (*model.parameters(), loose))
