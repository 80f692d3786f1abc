"""The ways to average gradients, and small models to try them on."""

from contextlib import contextmanager
from functools import partial

import pytest

import collectives as cc

torch = pytest.importorskip("torch")
nn = torch.nn

every_way = pytest.mark.parametrize("way", ["afterwards", "sync", "overlap"])
both_syncs = pytest.mark.parametrize("way", ["sync", "overlap"])


@contextmanager
def afterwards(comm, model, **amount):
    yield
    cc.average_gradients(comm, model.parameters(), **amount)


def make_sync(comm, model, way, warm_up=True):
    """With "overlap", a first step to warm up has put all trainable parameters in small buckets."""
    if way == "afterwards":
        return partial(afterwards, comm, model)
    sync = cc.GradientSync(comm, model, overlap=way == "overlap", bucket_bytes=64)
    if way == "overlap" and warm_up:
        with sync():
            sum(p.abs().sum() for p in model.parameters()).backward()
        model.zero_grad()
    return sync


def seeded(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / 2)
    return model


def vectors(*names):
    return nn.ParameterDict({name: torch.zeros(2, dtype=torch.float64) for name in names})


def push(parameter, value):
    """Add [value, 2 * value] to its gradient."""
    (parameter * torch.tensor([value, 2 * value], dtype=parameter.dtype)).sum().backward()


def assert_gradient(parameter, value):
    assert parameter.grad.tolist() == pytest.approx([value, 2 * value], rel=1e-12)


def assert_same_on_all_ranks(comm, tensors):
    mine = [tensor.tolist() for tensor in tensors]
    assert cc.all_gather_object(comm, mine) == [mine] * comm.size
