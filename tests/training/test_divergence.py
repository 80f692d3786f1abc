"""A step that cannot give one process's result gets an error or a warning, and no other step does."""

import warnings

import pytest
from support.training import both_syncs, every_way, make_sync, push, seeded, vectors

import collectives as cc

torch = pytest.importorskip("torch")
nn = torch.nn


def warnings_of(train, ranks=2):
    """The texts of the warnings of all ranks together."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cc.testing.run(ranks, train)
    assert all(each.filename == __file__ for each in caught)
    return [str(each.message) for each in caught]


def loss_of(comm, model):
    return model(torch.arange(6.0).view(2, 3).sin() + comm.rank).square().sum()


def linear():
    return seeded(nn.Linear(3, 700))


@pytest.mark.parametrize("frozen", [False, True])
def test_one_differing_element_is_reported_on_every_rank_at_the_first_block(frozen):
    def train(comm):
        model = linear()
        model.weight.data[1, 1] += comm.rank == 2
        model.weight.requires_grad_(not frozen)
        sync = cc.GradientSync(comm, model)
        for _ in range(blocks):
            with sync():
                loss_of(comm, model).backward()

    for blocks in (1, 4):  # noqa: B007 (train reads it)
        texts = warnings_of(train, 3)
        assert len(texts) == 3 and len(set(texts)) == 1
        assert "parameter weight differs between rank 0 and rank 2" in texts[0]
        assert "cc.broadcast_state" in texts[0]


@both_syncs
@pytest.mark.parametrize("cause", ["learning rate", "checkpoint", "no block"])
def test_replicas_that_drift_apart_later_are_reported(way, cause):
    def train(comm):
        model = linear()
        optimizer = torch.optim.SGD(
            model.parameters(), lr=0.01 + (cause == "learning rate") * comm.rank / 100
        )
        sync = cc.GradientSync(comm, model, overlap=way == "overlap")
        for step in range(8):
            optimizer.zero_grad()
            with sync():
                loss_of(comm, model).backward()
            if step == 4 and cause == "no block":
                loss_of(comm, model).backward()
            optimizer.step()
            if step == 4 and cause == "checkpoint" and comm.rank == 0:
                seeded(model, 1)

    texts = warnings_of(train)
    block = 2 if cause == "learning rate" else 8
    assert len(texts) == 2 and all(f"and rank 1 by block {block}" in text for text in texts)


@both_syncs
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("hooked_first", [False, True])
def test_an_optimizer_in_a_gradient_hook(way, fused, hooked_first):
    def train(comm):
        def add_hook():
            optimizer = torch.optim.SGD([model.weight], lr=0.1, fused=fused)
            model.weight.register_post_accumulate_grad_hook(
                lambda _: optimizer.step() or optimizer.zero_grad()
            )

        model = linear()
        if hooked_first:
            add_hook()
        sync = cc.GradientSync(comm, model, overlap=way == "overlap")
        if not hooked_first:
            add_hook()
        with (
            pytest.raises(cc.UsageError, match=r"GradientSync: parameter weight .*Step the optimizer"),
            sync(),
        ):
            loss_of(comm, model).backward()

    cc.testing.run(2, train)


def test_other_changes_to_parameters_inside_a_block():
    def train(comm):
        model = linear()
        with pytest.raises(cc.UsageError, match="changed inside the block"), cc.GradientSync(comm, model)():
            loss_of(comm, model).backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        model = seeded(nn.Embedding(4, 3, max_norm=0.1))
        with pytest.raises(cc.UsageError, match="max_norm"), cc.GradientSync(comm, model)():
            model(torch.tensor(comm.rank)).sum().backward()

    cc.testing.run(2, train)


@every_way
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_a_gradient_with_a_graph(way):
    def second_derivative(comm):
        model = nn.ParameterList([torch.ones(1)])
        with make_sync(comm, model, way)():
            ((comm.rank + 1) * model[0] ** 3).backward(create_graph=True)
        return torch.autograd.grad(model[0].grad, model[0])[0].item()

    assert cc.testing.run(1, second_derivative) == [6]
    with pytest.raises(cc.UsageError, match="create_graph=True"):
        cc.testing.run(2, second_derivative)


def unscale(model):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    scaler.unscale_(torch.optim.SGD(model.parameters()))


CLIPPING = {
    "by norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
    "through .data": lambda model: [p.grad.data.clamp_(-0.1, 0.1) for p in model.parameters()],
    "by assignment": lambda model: [setattr(p, "grad", p.grad.clamp(-0.1, 0.1)) for p in model.parameters()],
    "unscaling": unscale,
}


@pytest.mark.parametrize(
    ("how", "earlier_blocks"), [*((how, 0) for how in CLIPPING), ("by norm", 20), ("by assignment", 20)]
)
def test_clipping_inside_a_block(how, earlier_blocks):
    def train(comm):
        model = linear()
        sync = cc.GradientSync(comm, model)
        for block in range(earlier_blocks + 1):
            model.zero_grad()
            with sync():
                loss_of(comm, model).backward()
                if block == earlier_blocks:
                    CLIPPING[how](model)

    texts = warnings_of(train)
    assert len(texts) == 2 and "Clip or unscale gradients after the block" in texts[0]


@both_syncs
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("between", [0, 1])
def test_a_counted_block_round_each_micro_batch(way, ranks, between):
    def train(comm):
        model = vectors("a")
        sync = make_sync(comm, model, way)
        for _ in range(2):
            for _ in range(between):
                push(model["a"], 1.0)
            with sync(count=100):
                push(model["a"], 50.0)

    texts = warnings_of(train, ranks)
    assert len(texts) == ranks and "only the last backward() inside a block" in texts[0]


def test_counted_micro_batches_that_reach_different_parameters():
    def train(comm):
        model = vectors("a", "b")
        sync = cc.GradientSync(comm, model)
        for parameter in model.values():
            with sync(count=100):
                push(parameter, 50.0)

    assert ["divided again" in text for text in warnings_of(train)] == [True, True]


@both_syncs
def test_a_generator_may_add_to_a_discriminators_old_gradients(way):
    def train(comm):
        model = vectors("a")
        sync = make_sync(comm, model, way)
        for _ in range(3):
            model.zero_grad()
            with sync(count=100):
                push(model["a"], 50.0)
            push(model["a"], 1.0)

    assert warnings_of(train) == []


def test_an_optimizer_that_steps_while_buckets_hold_its_gradients():
    def train(comm):
        model, other = vectors("a"), vectors("b")
        sync = make_sync(comm, model, "overlap")
        with pytest.raises(cc.UsageError, match="Step the optimizer after the block"), sync():
            push(model["a"], 1.0), push(other["b"], 1.0)
            torch.optim.SGD(other.parameters(), lr=1).step()
            torch.optim.SGD(model.parameters(), lr=1).step()
        return other["b"].tolist()

    assert cc.testing.run(2, train) == [[-1, -2]] * 2


def by_hand(model):
    for parameter in model.parameters():
        parameter.grad.data.zero_()


CLEARING = {"to none": nn.Module.zero_grad, "in place": lambda m: m.zero_grad(False), "by hand": by_hand}


@both_syncs
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clearing", CLEARING)
def test_ordinary_loops_get_no_warning(way, fused, clearing):
    def train(comm):
        model = linear()
        model.register_buffer("constant", torch.tensor([1.0, torch.nan]))
        optimizer = torch.optim.Adam(model.parameters(), fused=fused)
        sync = cc.GradientSync(comm, model, overlap=way == "overlap")
        for step in range(9):
            with sync(count=comm.rank + 2):
                if step % 2 and clearing != "by hand":
                    CLEARING[clearing](model)
                with torch.no_grad():
                    model.bias.clamp_(-0.5, 0.5)  # alike on all ranks
                loss_of(comm, model).backward()
            optimizer.step()
            if step % 2 or clearing == "by hand":
                CLEARING[clearing](model)
        model.zero_grad()
        for _ in range(2):  # a block round each micro-batch is right without count=
            with sync(weight=comm.rank + 2):
                loss_of(comm, model).backward()
        with sync():
            loss_of(comm, model).backward()
            if comm.rank:  # it drops its batch
                model.zero_grad()

    assert warnings_of(train) == []


REBINDING = {
    "clipping": lambda model: [setattr(p.grad, "data", p.grad.clamp(-9, 9)) for p in model.parameters()],
    "there and back": lambda model: model.double().float(),
    "channels last": lambda model: model.to(memory_format=torch.channels_last),
}


@both_syncs
@pytest.mark.parametrize("how", REBINDING)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_that_get_new_memory_between_blocks_are_still_averaged(way, how, set_to_none):
    def train(comm):
        model, whole = seeded(nn.Conv2d(2, 2, 2)), seeded(nn.Conv2d(2, 2, 2))
        sync = cc.GradientSync(comm, model, overlap=way == "overlap")
        for step in range(4):
            x = torch.arange(36.0).view(2, 2, 3, 3).add(step).sin()
            model.zero_grad(set_to_none), whole.zero_grad()
            with sync():
                model(x[[comm.rank]]).square().mean().backward()
            whole(x).square().mean().backward()
            torch.testing.assert_close(model.weight.grad, whole.weight.grad)
            assert model.weight.grad.stride() == model.weight.stride()  # as a fused optimizer assumes
            if step == 1:
                REBINDING[how](model)

    assert warnings_of(train) == []


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_an_embedding_that_counts_its_words(kind):
    [text] = warnings_of(lambda comm: cc.GradientSync(comm, kind(4, 2, scale_grad_by_freq=True)))
    assert "scale_grad_by_freq" in text
    assert warnings_of(lambda comm: cc.GradientSync(comm, kind(4, 2))) == []


def test_a_buffer_that_follows_the_data():
    def train(comm):
        model = seeded(nn.InstanceNorm1d(2, affine=True, track_running_stats=True))
        sync = cc.GradientSync(comm, model)
        for _ in range(2):
            with sync():
                loss_of(comm, model).backward()

    [text] = warnings_of(train)
    assert "buffer running_mean differed between ranks" in text


@pytest.mark.parametrize(("amounts", "expected"), [((2, 2), 0), ((1, 3), 2)])
def test_unequal_weights_after_a_differentiable_call(amounts, expected):
    def train(comm):
        model = vectors("a")
        sync = cc.GradientSync(comm, model)
        for amount in ("weight", "count"):
            model.zero_grad()
            with sync(**{amount: amounts[comm.rank]}):
                cc.all_gather(comm, model["a"], differentiable=True).sum().backward()

    texts = warnings_of(train)
    assert len(texts) == expected and all("pass count=" in text for text in texts)


def test_a_state_that_cannot_be_made_identical():
    class Holder:
        def __init__(self, model):
            self.state_dict, self.load_state_dict = model.state_dict, model.load_state_dict

    def share(comm):
        layout = torch.contiguous_format if comm.rank else torch.channels_last
        cc.broadcast_state(comm, Holder(nn.Conv2d(2, 2, 2).to(memory_format=layout)))

    [text] = warnings_of(share)
    assert "on rank 1" in text and "state['weight'] is float32[2, 2, 2, 2], not" in text


#: The root's non-persistent buffer, and rank 1's.
UNLIKE_BUFFERS = {
    "grown": lambda: (torch.ones(2), torch.ones(3)),
    "none on the root": lambda: (None, torch.ones(3)),
    "meta on the root": lambda: (torch.ones(3, device="meta"), torch.ones(3)),
    "mkldnn": lambda: (torch.eye(2).to_mkldnn(), torch.eye(2).to_mkldnn()),
    "nested": lambda: [torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]) for _ in range(2)],
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("case", UNLIKE_BUFFERS)
def test_a_buffer_that_stays_a_ranks_own(case):
    buffers = UNLIKE_BUFFERS[case]()

    def share(comm):
        model = nn.Sequential(nn.PReLU())
        model[0].register_buffer("cache", buffers[comm.rank], persistent=False)
        cc.broadcast_state(comm, model)
        assert model[0].cache is buffers[comm.rank]

    [text] = warnings_of(share)
    assert "on rank 1" in text and "buffer 0.cache" in text


def test_buffers_that_are_tied_on_one_rank_only():
    def share(comm):
        model, first = nn.PReLU(), torch.ones(2)
        model.register_buffer("first", first)
        model.register_buffer("second", first if comm.rank else torch.zeros(2))
        cc.broadcast_state(comm, model)

    [text] = warnings_of(share)
    assert "buffer first" in text


class Activated(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("build", "text"),
    [
        (lambda: Activated(2), "own forward would be lost"),
        (nn.LazyBatchNorm2d, "is lazy"),
        pytest.param(
            lambda: torch.jit.script(nn.BatchNorm1d(2)),
            "is scripted",
            marks=pytest.mark.skipif(
                not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
            ),
        ),
        (lambda: nn.utils.parametrizations.weight_norm(nn.BatchNorm1d(2)), "is parametrized"),
    ],
)
def test_a_layer_that_cannot_be_converted_leaves_the_model_alone(comm, build, text):
    model = nn.Sequential(nn.BatchNorm1d(2), build())
    with pytest.raises(cc.UsageError, match=f"layer 1 .*{text}"):
        cc.SyncBatchNorm.convert(comm, model)
    assert type(model[0]) is nn.BatchNorm1d
