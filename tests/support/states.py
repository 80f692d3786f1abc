"""Compares torch states in every respect."""

import pytest

import collectives as cc

from .training import seeded

torch = pytest.importorskip("torch")


def facts(value):
    """All that can be said of a state, in a form that `==` compares."""
    if isinstance(value, torch.Tensor):
        dense = value.to_dense() if value.is_sparse else value
        return (
            type(value),
            value.dtype,
            value.layout,
            dense.stride(),
            value.requires_grad,
            repr(dense.tolist()),
        )
    if isinstance(value, dict):
        return {key: facts(item) for key, item in value.items()}
    return [facts(item) for item in value] if isinstance(value, list | tuple) else value


def model_facts(model):
    return facts([dict(model.named_parameters()), dict(model.named_buffers()), list(model.state_dict())])


def step(model, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = (model[0] * model[0]).abs().sum()
        loss.backward()
        if isinstance(optimizer, torch.optim.SparseAdam):
            model[0].grad = model[0].grad.to_sparse()
        return loss

    optimizer.step(closure)


def trained(kind, options, like, seed, steps):
    """A model with one parameter of the dtype and layout of `like`, and its optimizer."""
    model = seeded(torch.nn.ParameterList([torch.empty_like(like)]), seed)
    optimizer = kind(model.parameters(), lr=0.01 * (seed + 1), **options)
    for _ in range(steps):
        step(model, optimizer)
    return model, optimizer


def check_broadcast_state(comm, kind, options, roots, others, others_steps):
    """The last rank's parameter is like `roots`. Its state reaches all ranks, which then step alike."""
    root = comm.size - 1
    wanted = trained(kind, options, roots, root, 2)
    mine = trained(
        kind, options, *((roots, root, 2) if comm.rank == root else (others, comm.rank, others_steps))
    )
    cc.broadcast_state(comm, *mine, root=root)
    for _ in range(2):
        assert model_facts(mine[0]) == model_facts(wanted[0])
        assert facts(mine[1].state_dict()) == facts(wanted[1].state_dict())
        step(*mine), step(*wanted)
