"""GradientSync's checks, hooks and buckets."""

import copy
import gc
import pickle
import threading
import warnings

import pytest
from support.training import seeded

import collectives as cc

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.mark.parametrize(
    ("build", "options", "text"),
    [
        (lambda: [1], {}, "must be a torch.nn.Module, not list"),
        (nn.ReLU, {}, "has no parameters"),
        (lambda: nn.LazyLinear(2), {}, "weight has no shape yet"),
        (lambda: nn.Linear(2, 2, device="meta"), {}, "parameter weight: .*meta"),
        (nn.PReLU, {"compress": "zip"}, "compress must be"),
        (nn.PReLU, {"bucket_bytes": 0}, "bucket_bytes must be"),
        (nn.PReLU, {"overlap": "yes"}, "overlap must be"),
    ],
)
def test_bad_models_and_options(comm, build, options, text):
    with pytest.raises(cc.UsageError, match=f"GradientSync: .*{text}"):
        cc.GradientSync(comm, build(), **options)


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), "3", 1j, [1], torch.ones(2)], ids=repr)
def test_bad_amounts(comm, value):
    with pytest.raises(cc.UsageError, match="GradientSync: count must be"):
        cc.GradientSync(comm, nn.PReLU())(count=value)
    with pytest.raises(cc.UsageError, match="average_gradients: weight must be"):
        cc.average_gradients(comm, nn.PReLU(), weight=value)


def test_what_average_gradients_takes(comm):
    model = nn.Linear(1, 1)
    weight, spent = model.weight, model.parameters()
    weight.grad = torch.full((1, 1), 64.0)
    pairs = [*model.named_parameters(), *nn.Linear(1, 1).named_parameters()]
    for halvings, given in enumerate([model, spent, weight, [weight, weight], pairs, {"w": weight}], 1):
        cc.average_gradients(comm, given, count=2)
        assert weight.grad.item() == 64 / 2**halvings
    for given, text in [(spent, "only once"), (3, "not int"), ([weight, 3], "parameter 1 must be")]:
        with pytest.raises(cc.UsageError, match=text):
            cc.average_gradients(comm, given)
    with pytest.raises(cc.UsageError, match="not both"):
        cc.average_gradients(comm, model, weight=1, count=1)


def test_misuse_of_the_block(comm):
    model = nn.Linear(2, 2)
    sync = cc.GradientSync(comm, model)
    with pytest.raises(cc.UsageError, match="cannot be nested"), sync(), sync():
        pass
    sync()
    with pytest.warns(UserWarning, match="averaged nothing"), sync():
        pass
    with pytest.raises(cc.UsageError, match="no state to save"):
        pickle.dumps(sync)
    model.load_state_dict(model.state_dict() | {"bias": torch.ones(2)}, assign=True)
    with pytest.raises(cc.UsageError, match="parameter bias has been replaced"), sync():
        pass
    sync.close()
    with pytest.raises(cc.UsageError, match="closed"), sync():
        pass


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model: model.add_module("0", nn.Linear(2, 2)), "0.bias has been replaced"),
        (lambda model: model.append(nn.Linear(2, 2)), "2.weight has been added"),
        (lambda model: setattr(model[1], "gain", nn.Parameter(torch.ones(1))), "1.gain has been added"),
    ],
)
def test_new_parameters_are_never_left_out_silently(comm, change, words):
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    sync = cc.GradientSync(comm, model)
    model[1] = nn.Tanh()  # harmless
    with sync():
        pass
    change(model)
    with pytest.raises(cc.UsageError, match=words), sync():
        pass


def test_a_buffer_that_cannot_be_sent_is_named_at_once(comm):
    model = nn.Linear(2, 2)
    model.register_buffer("graph", torch.eye(2).to_sparse())
    with pytest.raises(cc.UsageError, match=r"buffer graph: sparse.*broadcast_buffers=False"):
        cc.GradientSync(comm, model)


def test_the_model_stays_an_ordinary_one(comm):
    model = nn.Linear(2, 2)
    sync = cc.GradientSync(comm, model)
    assert list(pickle.loads(pickle.dumps(copy.deepcopy(model))).state_dict()) == ["weight", "bias"]
    assert model.weight._post_accumulate_grad_hooks
    del sync
    gc.collect()
    assert not model.weight._post_accumulate_grad_hooks


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_model():
    def step(comm):
        model = models[comm.rank]
        with cc.GradientSync(comm, model)():
            model(torch.full((1,), 2.0 * comm.rank)).backward()
        return model.weight.grad.item()

    models = [torch.jit.script(seeded(nn.Linear(1, 1))) for _ in range(2)]
    assert cc.testing.run(2, step) == [1, 1]


@pytest.mark.parametrize(("ranks", "expected"), [(1, 0), (3, 1)])
def test_batch_norm_gets_one_warning(ranks, expected):
    def train(comm):
        model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))
        sync = cc.GradientSync(comm, model)
        for _ in range(2):
            with sync():
                model(torch.arange(6.0).view(3, 2) + comm.rank).sum().backward()
        return model[0].running_mean.tolist()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        means = cc.testing.run(ranks, train)
    assert sum("BatchNorm statistics are per rank" in str(each.message) for each in caught) == expected
    assert means == [pytest.approx([0.38, 0.57])] * ranks


def overlapping(comm, model, loss):
    sync = cc.GradientSync(comm, seeded(model), overlap=True, bucket_bytes=1)
    with sync():
        loss().backward()
    model.zero_grad()
    return sync


def test_buckets_reduce_during_backward_in_the_order_of_use():
    def train(comm):
        model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in ("last", "first", "unused")})
        sync = overlapping(comm, model, lambda: model["last"](model["first"](torch.ones(2))).sum())

        def reductions():
            return sync._comm.stats()["operations"]["all_reduce"]["calls"]

        def halfway(gradient):
            sync._comm.sync()
            seen.append(reductions())

        seen = [reductions()]
        with sync():
            hidden = model["first"](torch.ones(2))
            hidden.register_hook(halfway)
            model["last"](hidden).sum().backward()
        return [count - seen[0] for count in (*seen, reductions())]

    assert cc.testing.run(2, train) == [[0, 1, 2]] * 2


def test_buckets_take_no_more_room_than_the_gradients():
    def train(comm):
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 64))
        sync = overlapping(comm, model, lambda: model(torch.ones(64)).sum())
        with sync():
            model(torch.ones(64)).sum().backward()
        gradients = [p.grad for p in model.parameters() if p.requires_grad]
        assert {g.data_ptr() for g in gradients} == {b.flat.data_ptr() for b in sync._overlap._buckets}
        return sum(b.flat.nbytes for b in sync._overlap._buckets) - sum(g.nbytes for g in gradients)

    assert cc.testing.run(2, train) == [0, 0]


def test_changes_that_buckets_cannot_follow():
    def train(comm):
        model = nn.PReLU()
        sync = overlapping(comm, model, lambda: model(-torch.ones(1)))
        with pytest.raises(cc.UsageError, match="gradient of weight was set inside"), sync():
            model(-torch.ones(1)).backward()
            model.weight.grad = torch.ones(1)
        model.double()
        with pytest.raises(cc.UsageError, match="weight has been replaced, moved or converted"), sync():
            model(-torch.ones(1, dtype=torch.float64)).backward()

    cc.testing.run(2, train)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("error", "echo"), [(ValueError, cc.MismatchError), (SystemExit, cc.PeerLostError)])
def test_an_exception_leaves_the_block_without_the_peer(overlap, error, echo):
    left = threading.Event()

    def train(comm):
        model = nn.PReLU()
        sync = cc.GradientSync(comm, model, overlap=overlap)
        with sync():
            model(-torch.ones(1)).backward()
        if comm.rank:
            with pytest.raises(error), sync():
                model(-torch.ones(1)).backward()
                raise error("stop")
            torch.optim.SGD(model.parameters(), lr=0).step()  # the block is over, so nothing objects
            left.set()
        else:
            assert left.wait(20)
            with pytest.raises(echo, match=f"(?s)GradientSync.*rank 1.*{error.__name__}: stop"), sync():
                pass
        cc.barrier(comm)

    cc.testing.run(2, train)


def test_a_rank_that_skips_a_step_is_named():
    done = threading.Event()

    def train(comm):
        sync = cc.GradientSync(cc.init(timeout=1), nn.PReLU())
        if comm.rank:
            return done.wait(20)
        with pytest.raises(cc.CollectiveTimeoutError, match="GradientSync: rank 1") as caught, sync():
            pass
        done.set()
        return caught.value.missing_ranks

    assert cc.testing.run(2, train) == [[1], True]
