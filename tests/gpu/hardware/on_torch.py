"""torch.distributed, and training against one process on the CPU, which has the whole batch."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import collectives as cc
import collectives.torch_backend

from .kits import rehearsed


class Branches(nn.Module):
    """With a kit, each branch has a stream, and the one whose gradients are announced first is slow."""

    def __init__(self, kit=None):
        super().__init__()
        torch.manual_seed(0)
        self.kit = kit
        self.left, self.right = (nn.Sequential(nn.Linear(7, 33), nn.Tanh(), nn.Linear(33, 5)) for _ in "lr")
        self.double()

    def forward(self, x):
        if not (kit := self.kit):
            return self.left(x) + self.right(x)
        side, main = kit.streams()  # `main` is the current one
        left = self.left(x)
        with kit.on(side):
            kit.follow(main)
            right = self.right(x)
            right.register_hook(lambda gradient: kit.spin(0.05))
        kit.follow(side)
        return left + right


def train(model, comm=None, kit=None, backward=torch.Tensor.backward):
    """Each backward pass begins behind a long kernel, so the host is ahead of the GPU. In GradientSync's
    first eight blocks it cannot be."""
    generator, optimizer = torch.Generator().manual_seed(1), torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(12):
        x = torch.randn(24, 7, generator=generator, dtype=torch.float64)
        if comm:
            x = x[comm.rank :: comm.size].to(kit.library.device)
        optimizer.zero_grad()
        loss = model(x).square().mean()
        if kit:
            kit.spin(0.02)
        backward(loss)
        optimizer.step()
    return list(model.parameters())


def assert_as_in_one_process(parameters):
    torch.testing.assert_close(parameters, train(Branches()), check_device=False)


def train_with_sync(model, comm, kit, **options):
    sync = cc.GradientSync(comm, model.to(kit.library.device), **options)

    def backward(loss):
        with sync():
            loss.backward()

    assert_as_in_one_process(train(model, comm, kit, backward))
    sync.close()


@pytest.fixture
def group(comm):
    cc.torch_backend.init(comm)
    yield
    dist.destroy_process_group()


def test_gradient_sync(comm, kit):
    train_with_sync(Branches(), comm, kit, overlap=False)


def test_gradient_sync_with_overlap(comm, kit):
    train_with_sync(Branches(), comm, kit, overlap=True, bucket_bytes=512)


def test_gradient_sync_with_a_model_on_two_streams(comm, kit):
    """One bucket holds the gradients of both."""
    with kit.on(kit.streams()[1]):
        train_with_sync(Branches(kit), comm, kit, overlap=True, bucket_bytes=1 << 20)


def test_ddp_on_a_group_started_by_name(comm, kit, tmp_path):
    store = cc.broadcast_object(comm, tmp_path / "store")
    dist.init_process_group("collectives", store.as_uri(), rank=comm.rank, world_size=comm.size)
    try:
        model = DistributedDataParallel(Branches().to(kit.library.device), bucket_cap_mb=5e-4)
        assert_as_in_one_process(train(model, comm, kit))
    finally:
        dist.destroy_process_group()


def test_fsdp2(comm, kit, group):
    model, mesh = Branches(), init_device_mesh(kit.library.device, (comm.size,))
    for part in (model.left, model.right, model):
        fully_shard(part, mesh=mesh)
    assert_as_in_one_process([parameter.full_tensor() for parameter in train(model, comm, kit)])


def test_torchs_send_and_recv_take_the_communicators_road(comm, kit, group):
    if comm.size == 1:
        pytest.skip("it needs two ranks")
    x = torch.full((100_000,), float(comm.rank), device=kit.library.device)
    before = comm.stats()["paths"]["nccl"]
    if comm.rank < 2:
        dist.recv(x, 1) if comm.rank == 0 else dist.send(x, 0)
        assert x.eq(1).all()
        assert comm.stats()["paths"]["nccl"] - before == (comm.backend == "nccl")


@rehearsed
def test_torchs_barrier_waits_for_the_gpu(comm, kit, group):
    ended = kit.long_kernel()
    dist.barrier()
    assert ended()


@rehearsed
def test_torchs_work_and_future_order_the_stream_that_waits(comm, kit, group):
    a, b = kit.streams()
    for wait in (lambda work: work.wait(), lambda work: work.get_future().wait()):
        x, out, seen = kit.zeros(1000), kit.zeros(1000 * comm.size), kit.zeros(1000 * comm.size)
        with kit.on(a), kit.held():
            work = dist.all_gather_into_tensor(out, x.fill_(1), async_op=True)
            with kit.on(b):
                wait(work)
                seen[...] = out
        kit.synchronize()
        assert seen.eq(1).all()
