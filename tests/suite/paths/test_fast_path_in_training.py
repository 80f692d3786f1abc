"""Training and the torch.distributed back end reach the fast path, and leave it on for the user."""

import os
from unittest import mock

import numpy as np
import pytest
from support.libraries import LIBRARIES
from support.paths import expected, on_processes, takes
from support.training import assert_gradient, every_way, make_sync, push, vectors
from support.values import assert_same, counting

import collectives as cc

torch = pytest.importorskip("torch")
dist = torch.distributed
TORCH = LIBRARIES["torch"]


def start(comm):
    """The core learns of torch from a process's first general call with a tensor."""
    cc.broadcast(comm, torch.zeros(1))
    return expected(comm, TORCH), [counting(rank, 2 * comm.size) for rank in range(comm.size)]


def test_parameters_and_tensors_in_every_mode(comm):
    want, inputs = start(comm)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            for x in (TORCH.tensor(inputs[comm.rank]), torch.nn.Parameter(TORCH.tensor(inputs[comm.rank]))):
                with takes(want.fast, f"for a {type(x).__name__} in {mode.__name__}"):
                    cc.all_reduce(comm, x)
                assert_same(TORCH.numpy(x), sum(inputs))


@pytest.mark.parametrize("way", ["afterwards", "sync"])
def test_averaging_gradients(comm, way):
    want, _ = start(comm)
    if comm.size == 1:
        pytest.skip("one rank has nothing to average")
    model = vectors("a", "b")
    sync = make_sync(comm, model, way)

    def step(**amount):
        model.zero_grad()
        with sync(**amount):
            push(model["a"], comm.rank + 1)
            push(model["b"], 5 * (comm.rank + 1))

    step()
    for amount, weights in [({}, None), ({"weight": comm.rank + 1}, range(1, comm.size + 1))]:
        with takes(want.fast, f"with {amount}"):
            step(**amount)
        mean = np.average(range(1, comm.size + 1), weights=weights)
        assert_gradient(model["a"], mean)
        assert_gradient(model["b"], 5 * mean)


@every_way
def test_the_users_calls_stay_fast_during_a_step(comm, way):
    (want, inputs), model = start(comm), vectors("a")
    inside, after = (TORCH.tensor(inputs[comm.rank]) for _ in range(2))
    sync = make_sync(comm, model, way)
    with sync():
        push(model["a"], 1)
        with takes(want.fast):
            cc.all_reduce(comm, inside)
    with takes(want.fast):
        cc.all_reduce(comm, after)
    for x in (inside, after):
        assert_same(TORCH.numpy(x), sum(inputs))


@pytest.fixture
def world(comm):
    if not on_processes(comm):
        pytest.skip("torch.distributed has a fast path only between processes")
    with mock.patch.dict(os.environ):
        cc.torch_backend.init(comm)
        yield dist.group.WORLD
        dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_torch_distributed(comm, world):
    want, inputs = start(comm)
    mine, total, joined = inputs[comm.rank], sum(inputs), np.concatenate(inputs)
    for group in (world, dist.new_group(list(range(comm.size)))):
        x, copy, rows, whole = map(TORCH.tensor, (mine, mine, np.zeros(2), np.zeros_like(joined)))
        parts = [torch.zeros_like(x) for _ in inputs]
        for call, *arguments in [
            (dist.reduce_scatter_tensor, rows, x),
            (dist.all_gather_into_tensor, whole, x),
            (dist.all_gather, parts, x),
            (dist.broadcast, copy, comm.size - 1),
            (dist.barrier,),
        ]:
            with takes(want.fast, f"in dist.{call.__name__}"):
                call(*arguments, group=group)
        with takes(want.fast):
            dist.all_reduce(x, group=group)
        assert_same(TORCH.numpy(rows), np.split(total, comm.size)[comm.rank])
        for got, answer in [(whole, joined), (torch.cat(parts), joined), (copy, inputs[-1]), (x, total)]:
            assert_same(TORCH.numpy(got), answer)

    with takes(want.fast):
        cc.all_reduce(comm, x)
    assert_same(TORCH.numpy(x), total * comm.size)

    if (
        want.fast and want.shared_memory
    ):  # on one host, a call that backward starts, as DDP does, needs no other thread
        x, leaf, done = TORCH.tensor(mine), torch.zeros((), requires_grad=True), []
        leaf.register_hook(lambda _: done.append(dist.all_reduce(x, async_op=True).is_completed()))
        with takes(fast=True):
            leaf.backward()
        assert done == [True]
        assert_same(TORCH.numpy(x), total)
