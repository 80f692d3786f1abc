"""The parts of torch that are built on a process group: checkpoints, the profiler, optimisers and hooks."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from check_tools import everyone, needs, same, shared_folder, values
from checks_training import TINY_BUCKETS, network, train
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn import functional as differentiable
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP

import collectives as cc


def sharded(comm, seed):
    return fully_shard(network(seed), mesh=init_device_mesh("cpu", (comm.size,)))


def whole(model):
    return [p.full_tensor() for p in model.parameters()]


def check_a_checkpoint_saved_in_the_background(comm):
    saved, loaded = sharded(comm, seed=0), sharded(comm, seed=1)
    with shared_folder(comm) as folder:
        dcp.async_save(saved.state_dict(), checkpoint_id=folder).result()
        dcp.load(loaded.state_dict(), checkpoint_id=folder)
    same(whole(loaded), list(network().parameters()))


def check_training_goes_on_while_a_checkpoint_is_saved(comm):
    saved, loaded = sharded(comm, seed=0), sharded(comm, seed=1)
    with shared_folder(comm) as folder:
        saving = dcp.async_save(saved.state_dict(), checkpoint_id=folder, process_group=dist.new_group())
        train(saved, comm.rank, comm.size)
        saving.result()
        dcp.load(loaded.state_dict(), checkpoint_id=folder)
    same(whole(loaded), list(network().parameters()))
    torch.testing.assert_close(whole(saved), train(network()))


def check_a_state_dict_from_rank_0(comm):
    model, state = sharded(comm, seed=1), network().state_dict() if comm.rank == 0 else {}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, state, options=options)
    same(whole(model), list(network().parameters()))


def events_of(profile):
    return [event for event in profile.events() if event.name.startswith("collectives:")]


def calls_in(profile):
    return [event for event in events_of(profile) if event.name != "collectives:wait"]


def check_the_profiler_sees_ddp(comm):
    model = DDP(network())
    train(model, steps=2)
    with torch.profiler.profile(record_shapes=True) as profile:
        train(model, steps=1)
    [event] = calls_in(profile)
    assert event.name == "collectives:all_reduce"
    assert event.input_shapes == [[sum(p.numel() for p in model.parameters())]]


def check_the_profiler_names_each_call(comm):
    n, x = comm.size, values(comm.rank, comm.size)
    with torch.profiler.profile() as profile:
        dist.broadcast(x, 0)
        dist.all_gather([torch.empty(n) for _ in range(n)], x, async_op=True).wait()
        dist.reduce_scatter(torch.empty(n), [x] * n)
        dist.all_to_all_single(torch.empty(n), x)
        receive = dist.irecv(torch.empty(5000), (comm.rank - 1) % n)
        dist.isend(torch.ones(5000), (comm.rank + 1) % n).wait()
        receive.wait()
        dist.barrier()
    calls = ["broadcast", "all_gather", "reduce_scatter", "all_to_all", "recv", "send", "barrier"]
    assert [event.name for event in calls_in(profile)] == [f"collectives:{call}" for call in calls]


@needs(2)
def check_the_profiler_shows_the_wait_for_a_background_call(comm):
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(3), async_op=True).wait()
    events = [(event.name, event.input_shapes) for event in events_of(profile)]
    assert events == [("collectives:all_reduce", [[3]]), ("collectives:wait", [[3]])]


def check_a_sharded_optimizer(comm):
    model = DDP(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
    alone = network()
    expected = train(alone, optimizer=torch.optim.Adam(alone.parameters(), lr=0.1))
    torch.testing.assert_close(train(model, comm.rank, comm.size, optimizer=optimizer), expected)
    optimizer.consolidate_state_dict()
    if comm.rank == 0:
        assert len(optimizer.state_dict()["state"]) == len(expected)


@needs(2)
def check_a_sharded_optimizer_joins_uneven_inputs(comm):
    model = DDP(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    with Join([model, optimizer]):
        mine = train(model, steps=3 if comm.rank == 1 else 1, optimizer=optimizer)
    flat = torch.cat([p.detach().flatten() for p in mine])
    assert (cc.all_gather(comm, flat[None]) == flat).all()


def check_hooks_that_compress_or_stay_local(comm):
    expected, world = train(network()), dist.group.WORLD
    local_sgd = post_localSGD_hook.PostLocalSGDState(world, dist.new_group(), start_localSGD_iter=2)
    for state, hook, error in [
        (world, default_hooks.fp16_compress_hook, 1e-3),
        (local_sgd, post_localSGD_hook.post_localSGD_hook, 1e-12),
    ]:
        model = DDP(network(), **TINY_BUCKETS)
        model.register_comm_hook(state, hook)
        torch.testing.assert_close(train(model, comm.rank, comm.size), expected, rtol=0, atol=error)


def check_a_hook_written_in_cpp(comm):
    model = DDP(network(), **TINY_BUCKETS)
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    torch.testing.assert_close(train(model, comm.rank, comm.size), train(network()))


def check_model_averaging(comm):
    weight = torch.nn.Parameter(values(comm.rank, 3))
    weight.grad = torch.zeros(3)
    PeriodicModelAverager(period=2).average_parameters([weight])
    torch.testing.assert_close(weight.detach(), everyone(comm, 3).mean(0))


def check_differentiable_collectives(comm):
    x, world = values(comm.rank, 3).requires_grad_(), dist.group.WORLD
    total, parts = differentiable.all_reduce(x, group=world), differentiable.all_gather(x, world)
    (total.sum() + parts[0].sum()).backward()
    same(x.grad, torch.full((3,), comm.size * (2.0 if comm.rank == 0 else 1.0)))


def check_dtensors_change_their_placement(comm):
    mesh, full = init_device_mesh("cpu", (comm.size,)), values(0, 5, 7)
    rows = distribute_tensor(values(comm.rank, 5, 7), mesh, [Shard(0)])
    for placement in (Shard(1), Replicate()):
        same(rows.redistribute(mesh, [placement]).full_tensor(), full)
    terms = DTensor.from_local(values(comm.rank, 5, 7), mesh, [Partial()])
    same(terms.redistribute(mesh, [Shard(0)]).full_tensor(), everyone(comm, 5, 7).sum(0))
