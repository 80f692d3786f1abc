"""DDP and FSDP2 against one process on the whole batch."""

import pytest
import torch
import torch.distributed as dist
from check_tools import needs
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import collectives as cc

TINY_BUCKETS = {"bucket_cap_mb": 1e-4}


def network(seed=0, sparse=False):
    torch.manual_seed(seed)
    layers = nn.Embedding(20, 7, sparse=sparse), nn.Linear(7, 33), nn.Tanh(), nn.Linear(33, 5)
    return nn.Sequential(*layers).double()


def train(model, rank=0, size=1, steps=4, optimizer=None):
    generator = torch.Generator().manual_seed(1)
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        tokens, labels = torch.randint(20, (12,), generator=generator), torch.arange(12) % 5
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens[rank::size]), labels[rank::size]).backward()
        optimizer.step()
    return list(model.parameters())


def check_ddp_matches_one_process(comm):
    expected = train(network())
    for options in ({}, TINY_BUCKETS, {"find_unused_parameters": True}, {"static_graph": True}):
        model = DDP(network(seed=comm.rank), **options)
        torch.testing.assert_close(train(model, comm.rank, comm.size), expected)


def check_ddp_with_sparse_gradients(comm):
    model = DDP(network(sparse=True))
    torch.testing.assert_close(train(model, comm.rank, comm.size), train(network()))


def check_ddp_with_a_python_hook(comm):
    model = DDP(network(), gradient_as_bucket_view=True, **TINY_BUCKETS)
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    torch.testing.assert_close(train(model, comm.rank, comm.size), train(network()))


def check_a_hook_that_communicates_from_callbacks(comm):
    model = DDP(network(), **TINY_BUCKETS)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    mine = torch.cat([p.detach().flatten() for p in train(model, comm.rank, comm.size, steps=6)])
    assert state.total_numel_after_compression < state.total_numel_before_compression
    assert (cc.all_gather(comm, mine[None]) == mine).all()


@needs(2)
def check_ddp_joins_uneven_inputs(comm):
    model = DDP(network())
    with model.join():
        mine = train(model, steps=3 if comm.rank == 1 else 1)
    flat = torch.cat([p.detach().flatten() for p in mine])
    assert (cc.all_gather(comm, flat[None]) == flat).all()


@needs(2)
def check_ddp_raises_our_errors(comm):
    with pytest.raises(cc.MismatchError, match="the shape"):
        DDP(nn.Linear(3, 4) if comm.rank else nn.Conv1d(3, 4, 1))
    model = DDP(network())
    loss = model(torch.arange(3)).sum()
    with pytest.raises(cc.MismatchError, match="ranks disagree on the call"):
        dist.barrier() if comm.rank == 1 else loss.backward()
    dist.barrier()


@needs(2)
def check_ddp_overlaps_between_hosts_only(comm):
    """Between hosts, rank 0's backward gets past its first bucket before rank 1 starts its own."""
    model, apart = DDP(network(), **TINY_BUCKETS), comm.local_size < comm.size
    train(model, steps=2)
    loss, pending = model(torch.arange(3)).sum(), []

    def at_first_layer(_):
        pending.append(not comm._group.queue.idle)
        if apart:
            dist.send(torch.ones(1), 1)

    if comm.rank == 0:
        model.module[0].weight.register_hook(at_first_layer)
    elif comm.rank == 1 and apart:
        dist.recv(torch.empty(1), 0)
    loss.backward()
    assert pending == [apart] * (comm.rank == 0)


def check_fsdp2_matches_one_process(comm):
    expected = train(network())
    meshes = [init_device_mesh("cpu", (comm.size,))]
    if comm.size == 4:
        meshes.append(init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
    for mesh in meshes:
        model = network()
        for part in (model[1], model[3], model):
            fully_shard(part, mesh=mesh)
        torch.testing.assert_close([p.full_tensor() for p in train(model, comm.rank, comm.size)], expected)
