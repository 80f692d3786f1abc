"""Every way to average gradients gives the result of one process."""

import copy

import pytest
from support.training import assert_gradient, both_syncs, every_way, make_sync, push, seeded, vectors

import collectives as cc

torch = pytest.importorskip("torch")
nn = torch.nn


class Awkward(nn.Module):
    """Has tied, frozen, unused, seldom used, 0-d, empty and channels-last parameters, of two dtypes."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 8), nn.Linear(8, 7)
        self.head.weight = self.embed.weight
        self.frozen, self.seldom = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8)
        self.convolve = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
        self.gain, self.empty = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.zeros(0))
        self.double()
        self.single, self.unused = nn.Linear(8, 8), nn.Linear(3, 3)

    def forward(self, tokens):
        x = self.frozen(self.embed(tokens)) * self.gain + self.empty.sum()
        x = self.convolve(x.view(-1, 2, 2, 2)).reshape(-1, 8).tanh()
        x = x + self.single(x.float())
        if (tokens == 6).any():
            x = x + self.seldom(x) * (tokens == 6)[:, None]
        return nn.functional.cross_entropy(self.head(x), (tokens * 3) % 7)


@every_way
@pytest.mark.parametrize("set_to_none", [True, False])
def test_training_matches_one_process(comm, way, set_to_none):
    tokens = torch.arange(11) % 7
    model, reference = seeded(Awkward(), comm.rank), seeded(Awkward())
    cc.broadcast_state(comm, model)
    sync = make_sync(comm, model, way)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.5) for each in (model, reference)]
    wholes = cc.batches(cc.NoOpCommunicator(), 11, 5, seed=1)
    for rows, whole in zip(cc.batches(comm, 11, 5, seed=1), wholes, strict=True):
        model.zero_grad(set_to_none), reference.zero_grad(set_to_none)
        with sync(weight=len(rows)):
            if len(rows):
                model(tokens[rows]).backward()
        reference(tokens[whole]).backward()
        assert [p.grad is None for p in model.parameters()] == [
            p.grad is None for p in reference.parameters()
        ]
        for each, optimizer in zip((model, reference), optimizers, strict=True):
            nn.utils.clip_grad_norm_(each.parameters(), 1.0)
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-5, atol=1e-6)
    assert model.unused.weight.grad is None and model.frozen.weight.grad is None
    assert model.convolve.weight.grad.stride() == model.convolve.weight.stride()
    mine = [p.tolist() for p in model.parameters()]
    assert cc.all_gather_object(comm, mine) == [mine] * comm.size


@every_way
def test_amounts_and_missing_gradients(comm, way):
    model = vectors("a", "b")
    sync, a, others = make_sync(comm, model, way), model["a"], comm.size - 1

    with sync():  # a gradient on rank 0 only
        if comm.rank == 0:
            push(a, 2.0)
    assert_gradient(a, 2 / comm.size)
    assert model["b"].grad is None

    model.zero_grad()
    losses = [5.0] if comm.rank else [1.0, 1.0, 1.0]
    with sync(weight=len(losses)):
        push(a, sum(losses) / len(losses))
    assert_gradient(a, (3 + 5 * others) / (3 + others))

    model.zero_grad()
    (early, early_mean), (late, late_mean) = [(10, 1), (1000, 3)] if comm.rank else [(1000, 1), (10, 5)]
    push(a, early * early_mean)
    push(model["b"], 1010.0)  # only accumulated, with nothing in the block
    with sync(count=torch.tensor(early + late)):
        push(a, late * late_mean)
    assert_gradient(a, (1050 + 3010 * others) / (1010 * comm.size))
    assert_gradient(model["b"], 1)


@every_way
@pytest.mark.parametrize("kind", ["weight", "count"])
def test_an_empty_rank_contributes_exact_zeros(comm, way, kind):
    model = vectors("a")
    sync, last = make_sync(comm, model, way), comm.rank == comm.size - 1
    with sync(**{kind: int(last)}):
        push(model["a"], 3.0 if last else float("nan"))
    assert_gradient(model["a"], 3)
    model.zero_grad()
    with sync(**{kind: 0}):
        push(model["a"], float("inf"))
    assert model["a"].grad.tolist() == [0, 0]


@every_way
def test_dtypes_and_shared_gradients(comm, way):
    dtypes = [torch.float16, torch.bfloat16, torch.complex64, torch.float32, torch.float32]
    model = nn.ParameterList(torch.ones(2, dtype=dtype) for dtype in dtypes)
    sync = make_sync(comm, model, way)
    with sync(weight=1000 * (comm.rank + 1)):
        twins = model[3].view(1, 2) + model[4].view(1, 2)  # autograd hands both the same memory
        sum((x.real * torch.tensor([60000.0, comm.rank])).sum() for x in [*model[:3], twins]).backward()
    mean = sum(rank * (rank + 1) for rank in range(comm.size)) / sum(range(comm.size + 1))
    for parameter in model:
        assert parameter.grad.dtype == parameter.dtype
        assert parameter.grad.real.tolist() == pytest.approx([60000, mean], rel=0.02)


@every_way
@pytest.mark.parametrize("amount", ["weight", "count"])
def test_gradients_that_autograd_cut_from_one_tensor(comm, way, amount):
    """`cat` hands out slices of its gradient, and `+` hands out the whole twice. Rank 1 has none."""
    model = nn.ParameterList(torch.zeros(length) for length in (4, 4, 1, 3))
    sync, slope = make_sync(comm, model, way), torch.arange(1.0, 5)
    mine = 0 if comm.rank == 1 else comm.rank + 2
    with sync(**{amount: mine}):
        if mine:
            total = model[0].view(4) + model[1].view(4) + torch.cat([model[2], model[3]])
            (total * slope * (mine if amount == "count" else 1)).sum().backward()
    for parameter, want in zip(model, [slope, slope, slope[:1], slope[1:]], strict=True):
        assert parameter.grad.tolist() == pytest.approx(want.tolist())


@pytest.mark.filterwarnings("ignore:.*buffer places differed")
def test_expanded_buffers_and_caches_of_a_ranks_own(comm):
    model = seeded(nn.Linear(2, 2))
    model.register_buffer("places", (torch.arange(3) + comm.rank).expand(2, 3))
    model.register_buffer("made", None, persistent=False)
    model.register_buffer("grown", torch.zeros(1), persistent=False)
    sync = cc.GradientSync(comm, model)
    for _ in range(2):
        with sync():
            model.made = None if comm.rank else torch.ones(2)
            model.grown = torch.arange(comm.rank + 1)
        assert model.places.tolist() == [[0, 1, 2]] * 2
        assert (model.made is None, model.grown.tolist()) == (comm.rank > 0, list(range(comm.rank + 1)))


def test_a_buffer_of_the_state_that_one_rank_makes_is_a_mismatch(comm):
    if comm.size == 1:
        pytest.skip("needs two ranks")
    model = nn.Linear(2, 2)
    model.register_buffer("centre", None)
    with pytest.raises(cc.MismatchError, match="centre"), cc.GradientSync(comm, model)():
        model.centre = None if comm.rank else torch.ones(2)


@every_way
def test_an_overflow_on_one_rank_skips_the_step_on_all(comm, way):
    model = nn.ParameterList([torch.zeros(2)])
    sync, scaler = make_sync(comm, model, way), torch.amp.GradScaler("cpu", init_scale=8.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for slope in (float("inf") if comm.rank == 0 else 1.0, 2.0 * comm.rank):
        optimizer.zero_grad()
        with sync():
            scaler.scale((model[0] * slope).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (model[0].tolist(), scaler.get_scale()) == ([1 - comm.size] * 2, 4)


@both_syncs
@pytest.mark.filterwarnings("ignore:.*buffer seen differed")
def test_buffers_come_from_the_first_rank_with_data(comm, way):
    model = vectors("a")
    model.register_buffer("seen", torch.zeros(2, dtype=torch.int64))
    model.register_buffer("absent", None)
    sync = make_sync(comm, model, way)
    for first in (0, comm.size - 1):
        with sync(weight=comm.rank >= first):
            model.seen = torch.tensor([comm.rank, 7])
        assert model.seen.tolist() == [first, 7]
    with cc.GradientSync(comm, model, broadcast_buffers=False)():
        model.seen[0] = comm.rank
    assert model.seen.tolist() == [comm.rank, 7]


@both_syncs
def test_a_parameter_may_thaw(comm, way):
    model = vectors("a", "b")
    model["b"].requires_grad_(False)
    sync = make_sync(comm, model, way)
    model["a"].requires_grad_(False), model["b"].requires_grad_()
    with sync():
        push(model["b"], 2.0 * comm.rank)
    assert_gradient(model["b"], comm.size - 1)
    assert model["a"].grad is None


@both_syncs
def test_collectives_in_backward_do_not_cross_the_buckets(comm, way):
    model = vectors("a", "b")
    sync = make_sync(comm, model, way)
    with sync():
        (cc.all_gather(comm, model["a"], differentiable=True).sum() + model["b"].sum() * comm.rank).backward()
    assert model["a"].grad.tolist() == [comm.size] * 2
    assert model["b"].grad.tolist() == [(comm.size - 1) / 2] * 2


def twice(model):
    push(model["a"], 1.0)
    push(model["a"], 1.0)


def crash(model):
    push(model["b"], 1.0)
    raise ArithmeticError("bad batch")


def with_graph(model):
    push(model["b"], 1.0)
    model["a"].pow(3).sum().backward(create_graph=True)


@both_syncs
@pytest.mark.parametrize("everywhere", [False, True])
@pytest.mark.parametrize(
    ("fault", "amount", "error", "text"),
    [
        (twice, 1, cc.UsageError, "parameter a got a second gradient"),
        (crash, 1, ArithmeticError, "bad batch"),
        (with_graph, 1, cc.UsageError, "gradient of a has a graph"),
        (None, -1, cc.UsageError, "weight must be a finite number of at least 0, not -1"),
    ],
    ids=["twice", "crash", "graph", "weight"],
)
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_a_fault_reaches_every_rank_and_the_next_step_works(
    comm, way, everywhere, fault, amount, error, text
):
    if fault is with_graph and comm.size == 1:
        pytest.skip("one rank's gradient needs no averaging")
    model = vectors("a", "b")
    sync, guilty = make_sync(comm, model, way), everywhere or comm.rank == comm.size - 1
    with (
        pytest.raises(error if guilty else cc.MismatchError, match=text),
        sync(weight=amount if guilty else 1),
    ):
        fault(model) if guilty else (push(model["a"], 1.0), push(model["b"], 1.0))
    if not guilty and not fault:
        assert_gradient(model["a"], 1)
    model.zero_grad()
    with sync():
        push(model["a"], 2.0 * comm.rank)
    assert_gradient(model["a"], comm.size - 1)


@every_way
def test_ranks_must_agree_on_the_kind_of_amount(comm, way):
    if comm.size == 1:
        pytest.skip("needs two ranks")
    model = vectors("a")
    sync = make_sync(comm, model, way)
    with (
        pytest.raises(cc.MismatchError, match=r"(?s)(GradientSync|average_gradients).*rank 0: count="),
        sync(**{"weight" if comm.rank else "count": 2}),
    ):
        push(model["a"], comm.rank + 1.0)
    assert_gradient(model["a"], comm.rank + 1)


@pytest.mark.parametrize("call", ["GradientSync", "average_gradients", "broadcast_state"])
def test_models_that_differ_are_named(comm, call):
    if comm.size == 1:
        pytest.skip("needs two ranks")
    usual = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4))
    for odd, text in [
        (nn.Sequential(nn.Linear(2, 3), nn.Linear(4, 3)), r"1\.weight.*float32\[4, 3\].*float32\[3, 4\]"),
        (copy.deepcopy(usual).double(), r"0\.weight.*float64"),
        (usual + nn.Sequential(nn.PReLU()), r"2\.weight.*\(none\)"),
    ]:
        with pytest.raises(cc.MismatchError, match=f"(?s){call}.*disagree on parameter {text}"):
            getattr(cc, call)(comm, odd if comm.rank == 1 else usual)


def test_broadcast_state_creates_what_a_rank_lacks(comm):
    def build(seed, steps):
        model = seeded(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), seed)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        parts = model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for _ in range(steps):
            advance(*parts)
        return parts

    def advance(model, optimizer, scheduler):
        optimizer.zero_grad()
        model(torch.arange(12.0).view(4, 3).sin()).exp().sum().backward()
        optimizer.step()
        scheduler.step()

    root = comm.size - 1
    mine, wanted = build(comm.rank, 2 * (comm.rank == root)), build(root, 2)
    cc.broadcast_state(comm, *mine, root=root)
    advance(*mine), advance(*wanted)
    torch.testing.assert_close(mine[0].state_dict(), wanted[0].state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(mine[1].state_dict()["state"], wanted[1].state_dict()["state"], rtol=0, atol=0)
    assert mine[1].param_groups[0]["lr"] == 0.0125
    assert mine[2].state_dict() == wanted[2].state_dict()
