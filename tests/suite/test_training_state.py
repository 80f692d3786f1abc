"""After broadcast_state, every rank holds the root's state: values, dtypes, layouts and all buffers."""

import copy

import numpy as np
import pytest
from support.states import check_broadcast_state, facts, model_facts, step
from support.training import seeded

import collectives as cc

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.mark.parametrize(
    ("kind", "options", "dtype"),
    [(torch.optim.AdamW, {"fused": True}, torch.float32), (torch.optim.NAdam, {}, torch.bfloat16)],
)
def test_an_optimizers_state_keeps_its_layout_and_dtypes(comm, kind, options, dtype):
    like = torch.empty(2, 3, 2, 2, dtype=dtype, memory_format=torch.channels_last)
    check_broadcast_state(comm, kind, options, like, like, 0)


def with_buffers(seed):
    generator = torch.Generator().manual_seed(seed)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    model = seeded(nn.Linear(2, 2), seed)
    for persistent in (True, False):
        for name, buffer in {
            "plain": random(3),
            "dtype": random(3).to(torch.bfloat16 if seed else torch.float64),
            "shape": random(seed + 2 if persistent else 2),
            "layout": random(2, 3) if seed else random(3, 2).T,
            "gaps": random(3, 4)[:, 1:3],
            "expanded": random(3).expand(2, 3),
            "sparse": random(2, 2).to_sparse(),
            "empty": random(0, 3),
            "placeholder": random(0 if seed else 2),
            "signed_zero": torch.tensor(0.0 if seed else -0.0),
            "on_the_root": None if seed else random(2),
            "on_the_others": random(2) if seed and persistent else None,
        }.items():
            model.register_buffer(f"{name}_{persistent}", buffer, persistent)
    model.register_buffer("column", model.plain_True[::2])
    if seed:
        model.late = None
    else:
        model.register_buffer("late", random(2), persistent=False)
    with torch.inference_mode():
        model.register_buffer("from_an_evaluation", random(2), persistent=False)
    return model


def test_every_buffer(comm):
    model = with_buffers(comm.rank)
    held = model.plain_False
    cc.broadcast_state(comm, model)
    assert model_facts(model) == model_facts(with_buffers(0))
    assert model.plain_False is held
    assert model.plain_True.add_(1)[::2].tolist() == model.column.tolist()


@pytest.mark.filterwarnings("ignore:broadcast_state.*buffer grown")
def test_caches_and_constants_are_left_alone(comm):
    model = nn.PReLU()
    model.register_buffer("grown", torch.arange(comm.rank + 1), persistent=False)
    model.register_buffer("made", torch.ones(1) if comm.rank else None, persistent=False)
    model.register_buffer("constant", torch.tensor(3.0), persistent=False)
    if comm.rank == 0:
        model.metric = nn.Module()
        model.metric.register_buffer("total", torch.ones(1), persistent=False)
    x = torch.ones((), requires_grad=True)
    pending = x * model.constant
    cc.broadcast_state(comm, model)
    pending.backward()
    assert (model.grown.tolist(), model.made is None, x.grad) == ([*range(comm.rank + 1)], not comm.rank, 3)


@pytest.mark.parametrize("made_for_inference", [False, True])
def test_inference_mode_changes_no_tensors_kind(comm, made_for_inference):
    with torch.inference_mode(made_for_inference):
        model = nn.Conv2d(2, 2, 2).to(
            memory_format=torch.contiguous_format if comm.rank else torch.channels_last
        )
        model.register_buffer("gain", torch.ones(1, dtype=torch.half if comm.rank else torch.float32))
    with torch.inference_mode():
        cc.broadcast_state(comm, model)
    assert {x.is_inference() for x in (*model.parameters(), model.gain)} == {made_for_inference}
    assert cc.all_gather_object(comm, model_facts(model)) == [model_facts(model)] * comm.size


def test_a_parameter_of_a_class_that_cannot_be_pickled(comm):
    class Tagged(torch.Tensor):
        pass

    model = nn.ParameterList([nn.Parameter(torch.tensor([comm.rank + 1.0]).as_subclass(Tagged))])
    cc.broadcast_state(comm, model)
    assert (type(model[0]), model[0].tolist()) == (Tagged, [1])


def test_parameters_that_a_state_dict_leaves_out(comm):
    class Adapter(nn.Linear):
        def state_dict(self):
            return {"bias": self.bias.detach()}

        def load_state_dict(self, state):
            super().load_state_dict(state, strict=False)

    model = seeded(Adapter(2, 2), comm.rank)
    cc.broadcast_state(comm, model)
    assert model.weight.tolist() == seeded(Adapter(2, 2)).weight.tolist()


@pytest.mark.parametrize("how", ["loaded", "run"])
@pytest.mark.parametrize("alone", [True, False], ids=["a layer", "a model"])
def test_lazy_layers_are_filled_from_the_root(comm, how, alone):
    wanted = seeded(nn.Linear(3, 2) if alone else nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)))
    model = nn.LazyLinear(2) if alone else nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), torch.arange(12.0).view(4, 3).sin()
    if comm.rank == 0:
        if how == "run":
            model(x)
        model.load_state_dict(wanted.state_dict())
    cc.broadcast_state(comm, optimizer, model)
    assert torch.equal(model(x), wanted(x))
    assert model_facts(model) == model_facts(wanted)
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))


def test_lazy_layers_that_nothing_can_fill(comm):
    with pytest.raises(cc.MismatchError if comm.rank else cc.UsageError, match="weight has no shape yet"):
        cc.broadcast_state(comm, nn.LazyLinear(2))
    with pytest.raises(cc.UsageError, match="Pass its model too"):
        cc.broadcast_state(comm, torch.optim.SGD(nn.LazyLinear(2).parameters()))


class Holder:
    def __init__(self, **parts):
        self.parts = parts

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state.pop(name))


def test_an_optimizer_inside_another_object(comm):
    def build(steps):
        model = seeded(nn.ParameterList([torch.empty(4, dtype=torch.bfloat16)]))
        optimizer = torch.optim.NAdam(model.parameters())
        for _ in range(steps):
            step(model, optimizer)
        return Holder(model=model, optimizer=optimizer)

    mine = build(0 if comm.rank else 2)
    cc.broadcast_state(comm, mine)
    assert facts(mine.state_dict()) == facts(build(2).state_dict())


class Box:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_loose_tensors_keep_their_kind(comm):
    units = pytest.importorskip("astropy.units")
    table = np.arange(6.0).reshape(2, 3)
    tensors = [
        nn.Parameter(torch.arange(2.0)),
        torch.arange(2.0).requires_grad_(),
        torch.tensor(1 + 2j).conj(),
    ]
    arrays = [table.T, table.astype(">f4"), table * units.km]
    box = Box(None if comm.rank else copy.deepcopy((tensors, arrays)))
    cc.broadcast_state(comm, box)
    assert facts(box.state[0]) == facts(tensors)
    for got, sent in zip(box.state[1], arrays, strict=True):
        assert (type(got), got.dtype, got.strides) == (type(sent), sent.dtype, sent.strides)
        assert (got == sent).all()


class Resetting(nn.ParameterDict):
    def _load_from_state_dict(self, *arguments):
        self["own"].data.zero_()
        super()._load_from_state_dict(*arguments)


@pytest.mark.parametrize(
    ("kind", "has_hook"), [(nn.ParameterDict, False), (nn.ParameterDict, True), (Resetting, False)]
)
def test_parameters_that_overlap_or_are_reset_while_loading(comm, kind, has_hook):
    def model_of(rank):
        flat = torch.arange(8.0) + 10 * rank
        parts = {"own": flat.clone(), "first": flat[:6], "overlapping": flat[2:]}
        return kind({name: nn.Parameter(part) for name, part in parts.items()})

    model = model_of(comm.rank)
    if has_hook:
        model.register_load_state_dict_pre_hook(lambda module, *_: module["own"].data.zero_())
    cc.broadcast_state(comm, model)
    torch.testing.assert_close(model.state_dict(), model_of(0).state_dict(), rtol=0, atol=0)
