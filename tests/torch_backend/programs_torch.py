"""Small programs in torch's own kinds of parallelism, for 4 ranks. Each returns its whole model's weights."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

STEPS = 3


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)).double()


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.05)


def batches(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(STEPS, 2, 8, 8, dtype=torch.float64, generator=generator)


def fit(model, optimizer, seed):
    for x, y in batches(seed):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()


def whole(model):
    return [p.full_tensor() for p in model.parameters()]


def train_compiled_ddp(folder):
    model = DDP(network(seed=dist.get_rank()))
    fit(torch.compile(model), adam(model), seed=dist.get_rank())
    return model.parameters()


def sharded(mesh, seed):
    model = network(seed)
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return model, adam(model)


def train_fsdp2_and_resume_on_another_mesh(folder):
    model, optimizer = sharded(init_device_mesh("cpu", (4,)), seed=0)
    fit(model, optimizer, seed=dist.get_rank())
    weights, moments = get_state_dict(model, optimizer)
    dcp.async_save({"weights": weights, "moments": moments}, checkpoint_id=folder).result()

    model, optimizer = sharded(init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards")), seed=1)
    weights, moments = get_state_dict(model, optimizer)
    state = {"weights": weights, "moments": moments}
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["weights"], optim_state_dict=state["moments"])
    fit(model, optimizer, seed=10 + dist.get_rank())
    return whole(model)


def split_layers(mesh):
    return parallelize_module(network(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def train_tensor_parallel(folder):
    model = split_layers(init_device_mesh("cpu", (4,)))
    fit(model, adam(model), seed=0)
    return whole(model)


def train_tensor_parallel_with_fsdp2(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = fully_shard(split_layers(mesh["tensor"]), mesh=mesh["data"])
    fit(model, adam(model), seed=mesh["data"].get_local_rank())
    return whole(model)


def pipeline(kind):
    rank, size = dist.get_rank(), dist.get_world_size()
    model = network(seed=rank)
    stage, optimizer = PipelineStage(model, rank, size, torch.device("cpu")), adam(model)
    schedule = kind(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
    for x, y in batches(seed=0):
        optimizer.zero_grad()
        schedule.step(*[x] * stage.is_first, target=y if stage.is_last else None)
        optimizer.step()
    mine = nn.utils.parameters_to_vector(model.parameters()).detach()
    stages = [torch.empty_like(mine) for _ in range(size)]
    dist.all_gather(stages, mine)
    return stages


def train_gpipe(folder):
    return pipeline(ScheduleGPipe)


def train_1f1b(folder):
    return pipeline(Schedule1F1B)
