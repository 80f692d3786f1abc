"""Models with SyncBatchNorm, sparse gradients or buffers give the result of one process."""

import copy
import itertools
import pickle

import pytest
from support.training import assert_same_on_all_ranks, both_syncs, every_way, make_sync, seeded

import collectives as cc

torch = pytest.importorskip("torch")
nn = torch.nn


def random(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def my_rows(comm, n):
    """Uneven parts. Rank 1 has none."""
    rows = cc.shard(comm, n, shares=[0 if rank == 1 else rank + 1 for rank in range(comm.size)])
    return slice(rows.start, rows.stop)


def test_running_statistics_cover_all_ranks(comm):
    layer = cc.SyncBatchNorm.convert(comm, nn.BatchNorm1d(1))
    layer(torch.tensor([[0.0], [1.0]]) + 100 * comm.rank)
    assert layer.running_mean.item() == pytest.approx(0.1 * (0.5 + 50 * (comm.size - 1)))


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        (nn.BatchNorm1d, (7, 3), {}),
        (nn.BatchNorm1d, (2, 3), {"momentum": None}),
        (nn.BatchNorm1d, (7, 3, 2), {"affine": False}),
        (nn.BatchNorm2d, (7, 3, 2, 2), {"track_running_stats": False}),
        (nn.BatchNorm3d, (1, 3, 2, 2, 2), {"eps": 0.1, "momentum": 0.5}),
        (nn.SyncBatchNorm, (7, 3), {}),
    ],
)
def test_sync_batch_norm_and_two_derivatives(comm, kind, shape, options, training):
    def run(layer, x, slope):
        x = x.clone().requires_grad_()
        y = layer(x)
        (first,) = torch.autograd.grad((y * slope).sin().sum(), x, create_graph=True)
        first.square().sum().backward()
        return y, first, x.grad

    whole = seeded(kind(3, **options).double()).train(training)
    layer, rows = cc.SyncBatchNorm.convert(comm, copy.deepcopy(whole)), my_rows(comm, shape[0])
    for seed in range(2):
        x, slope = random(*shape, seed=seed) * 3 + 1, random(*shape, seed=9)
        torch.testing.assert_close(run(layer, x[rows], slope[rows]), [t[rows] for t in run(whole, x, slope)])
    torch.testing.assert_close(layer.state_dict(), whole.state_dict())
    for mine, wanted in zip(layer.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(cc.all_reduce(comm, mine.grad), wanted.grad)
    assert_same_on_all_ranks(comm, layer.buffers())


@pytest.mark.parametrize(
    ("dtype", "mean", "tolerance"),
    [
        (torch.float32, 1e6, 1e-5),
        (torch.float64, 1e12, 2e-4),
        (torch.bfloat16, 30, 2e-2),
        (torch.half, 1e3, 2e-3),
    ],
)
def test_sync_batch_norm_far_from_zero(comm, dtype, mean, tolerance):
    x = (random(50, 2, 3, 3) + mean).to(dtype, memory_format=torch.channels_last)
    whole, rows = nn.BatchNorm2d(2, momentum=1.0).double(), my_rows(comm, 50)
    layer = cc.SyncBatchNorm(comm, 2, momentum=1.0)
    y = layer(x[rows])
    assert y.dtype == dtype and y.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(y.double(), whole(x.double() - mean)[rows], rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(layer.running_var.double(), whole.running_var, rtol=1e-5, atol=0)


@pytest.mark.parametrize("layer_dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_sync_batch_norm_under_autocast_whatever_its_own_dtype(comm, layer_dtype):
    x, slope, rows = random(9, 3, 2).bfloat16(), random(9, 3, 2, seed=1).bfloat16(), my_rows(comm, 9)
    layer, whole = cc.SyncBatchNorm(comm, 3, dtype=layer_dtype), nn.BatchNorm1d(3).double()
    mine, everything = x[rows].requires_grad_(), x.double().requires_grad_()
    with torch.autocast("cpu"):
        y = layer(mine).relu_()
    y.backward(slope[rows])
    wanted = whole(everything).relu()
    wanted.backward(slope.double())
    assert y.dtype == mine.grad.dtype == torch.bfloat16 and layer.weight.grad.dtype == layer_dtype
    got = y.double(), mine.grad.double(), cc.all_reduce(comm, layer.weight.grad.double())
    torch.testing.assert_close(
        got, (wanted[rows], everything.grad[rows], whole.weight.grad), rtol=2e-2, atol=2e-2
    )


@pytest.mark.parametrize("shape", [(3, 2, 4), (3, 1, 4)])
def test_sync_batch_norm_with_one_row_in_any_layout(comm, shape):
    """An axis of length 1 may have any stride, which misleads some of torch's fused kernels."""

    def laid_out(tensor, order):
        return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)

    x, slope, row = random(comm.size, *shape), random(comm.size, *shape, seed=1), [comm.rank]
    whole = nn.BatchNorm2d(3).double()
    whole(x.requires_grad_()).backward(slope)
    for order in itertools.permutations(range(4)):
        for inputs_order in (order, (0, 1, 2, 3)):
            layer, mine = cc.SyncBatchNorm(comm, 3).double(), laid_out(x[row].detach(), inputs_order)
            layer(mine.requires_grad_()).backward(laid_out(slope[row], order))
            sums = cc.all_reduce(comm, [layer.weight.grad, layer.bias.grad])
            torch.testing.assert_close([mine.grad, *sums], [x.grad[row], whole.weight.grad, whole.bias.grad])


def test_sync_batch_norm_that_counts_no_batches(comm):
    whole, x = nn.BatchNorm1d(3).double(), random(7, 3)
    whole.num_batches_tracked = None
    layer = cc.SyncBatchNorm.convert(comm, copy.deepcopy(whole))
    layer(x[my_rows(comm, 7)]), whole(x)
    torch.testing.assert_close(layer.state_dict(), whole.state_dict())


def test_sync_batch_norm_with_hardly_any_rows(comm):
    layer = cc.SyncBatchNorm(comm, 2)
    layer(torch.zeros(0, 2, requires_grad=True)).sum().backward()
    assert [t.tolist() for t in (layer.weight.grad, *layer.buffers())] == [[0, 0], [0, 0], [1, 1], 1]
    with pytest.raises(cc.UsageError, match="one value per channel"):
        layer(torch.ones(int(comm.rank == 0), 2))
    with pytest.raises(cc.MismatchError if comm.rank else cc.UsageError, match=r"shape \[rows, 2, ...\]"):
        layer(torch.ones(3, 2) if comm.rank else torch.ones(0))


def normalised(comm=None):
    layers = (
        nn.Linear(3, 4),
        nn.BatchNorm1d(4),
        nn.Tanh(),
        nn.Linear(4, 4),
        nn.BatchNorm1d(4),
        nn.Linear(4, 1),
    )
    model = seeded(nn.Sequential(*layers).double())
    return cc.SyncBatchNorm.convert(comm, model) if comm else model


@every_way
def test_training_with_sync_batch_norm(comm, way):
    """The last rank's rows count for nothing in the loss, but they do in the statistics."""
    model, whole, rows = normalised(comm), normalised(), my_rows(comm, 10)
    counted = torch.arange(10) < min(cc.all_gather_object(comm, rows.start)[-1] or 10, 9)
    sync = make_sync(comm, model, way)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, whole)]
    for seed in range(3):
        x = random(10, 3, seed=seed)
        model.zero_grad(), whole.zero_grad()
        with sync(count=counted[rows].sum()):
            model(x[rows])[counted[rows]].square().sum().backward()
        whole(x)[counted].square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), whole.state_dict())
    assert_same_on_all_ranks(comm, model.state_dict().values())


@every_way
def test_sync_batch_norm_refuses_unequal_weights(comm, way):
    if comm.size == 1:
        pytest.skip("needs two ranks")
    model = normalised(comm)
    sync = make_sync(comm, model, way)
    with pytest.raises(cc.UsageError, match=r"SyncBatchNorm.*count="), sync(weight=comm.rank + 2):
        model(random(comm.rank + 2, 3)).mean().backward()
    for training, weight in [(True, 2), (False, comm.rank + 2)]:
        model.zero_grad()
        with sync(weight=weight):
            model.train(training)(random(weight, 3, seed=comm.rank)).mean().backward()
        assert model[-1].bias.grad.item() == pytest.approx(1)
        model.eval()


@both_syncs
@pytest.mark.parametrize("fault", ["no forward", "no backward", "crash", "bad count"])
def test_a_rank_that_misses_a_sync_batch_norm_holds_nobody_up(comm, way, fault):
    if comm.size == 1:
        pytest.skip("needs two ranks")
    model = normalised(comm)
    sync, guilty = make_sync(comm, model, way), fault if comm.rank == 1 else None
    error = {"crash": ArithmeticError, "bad count": cc.UsageError}.get(guilty, cc.MismatchError)
    with pytest.raises(error) as caught, sync(count=-1 if guilty == "bad count" else 2):
        if guilty == "crash":
            raise ArithmeticError("bad batch")
        if guilty != "no forward":
            loss = model(random(2, 3)).sum()
            if guilty != "no backward":
                loss.backward()
    if fault == "no forward":
        assert "even with no rows" in caught.value.__notes__[0]
    model.zero_grad()
    with sync(count=2):
        model(random(2, 3, seed=comm.rank)).sum().backward()
    assert model[-1].bias.grad.item() == pytest.approx(1)


def test_ranks_in_different_sync_batch_norms(comm):
    if comm.size == 1:
        pytest.skip("needs two ranks")
    layers = cc.SyncBatchNorm.convert(comm, nn.ModuleList([nn.BatchNorm1d(2), nn.BatchNorm1d(2)]))
    with pytest.raises(cc.MismatchError, match=r"different layers.*\[0, 1"):
        layers[comm.rank % 2](torch.ones(3, 2))
    assert [layer.running_mean.tolist() for layer in layers] == [[0, 0]] * 2


def test_a_sync_batch_norm_without_weights_refuses_unequal_weights_too(comm):
    if comm.size == 1:
        pytest.skip("needs two ranks")
    model = nn.Sequential(nn.Linear(3, 2), cc.SyncBatchNorm(comm, 2, affine=False)).double()
    model(random(comm.rank + 2, 3)).mean().backward()
    with pytest.raises(cc.UsageError, match="SyncBatchNorm"):
        cc.average_gradients(comm, model.parameters(), weight=comm.rank + 2)


def test_a_converted_model_is_an_ordinary_one(comm):
    model = normalised()
    before, keys = list(map(id, model.parameters())), list(model.state_dict())
    assert cc.SyncBatchNorm.convert(comm, model) is model
    assert (list(map(id, model.parameters())), list(model.state_dict())) == (before, keys)
    x, saved = random(4, 3, seed=comm.rank), pickle.loads(pickle.dumps(model))
    with pytest.raises(cc.UsageError, match="convert"):
        saved(x)
    wanted = copy.deepcopy(model)(x)
    assert torch.equal(model(x), wanted) and torch.equal(cc.SyncBatchNorm.convert(comm, saved)(x), wanted)
    if comm.rank == 0:  # evaluation needs no other rank
        assert torch.equal(pickle.loads(pickle.dumps(model)).eval()(x), model.eval()(x))


def test_torchs_sync_batch_norm_is_refused_while_it_would_not_synchronise(comm):
    if comm.size == 1:
        pytest.skip("needs two ranks")
    model = nn.Sequential(nn.SyncBatchNorm(1))
    sync, x = cc.GradientSync(comm, model), torch.tensor([[0.0], [1.0]])
    with pytest.raises(cc.UsageError, match=r"layer 0 .*cc\.SyncBatchNorm"), sync():
        model(x).sum().backward()
    model.eval().zero_grad()
    with sync():
        model(x).sum().backward()
    assert model[0].bias.grad.tolist() == [2]


class Sparse(nn.Module):
    """`words` and `bags` have sparse gradients, and `tied` has a dense one if any row has token 5."""

    def __init__(self, dtype):
        super().__init__()
        self.words, self.tied = (nn.Embedding(9, 2, sparse=True) for _ in range(2))
        self.bags, self.head = nn.EmbeddingBag(9, 2, sparse=True), nn.Linear(2, 1)
        seeded(self.to(dtype))

    def forward(self, tokens):
        x = self.words(tokens) * self.tied(tokens) + self.bags(torch.stack([tokens, tokens // 2], 1))
        if (tokens == 5).any():
            x = x + self.tied.weight.mean(0) * (tokens == 5)[:, None]
        return self.head(x).square()


@every_way
@pytest.mark.parametrize("amount", ["weight", "count"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_sparse_gradients(comm, way, amount, set_to_none):
    model, whole = Sparse(torch.float64), Sparse(torch.float64)
    sync = make_sync(comm, model, way, warm_up=False)
    optimizers = []
    for each in (model, whole):
        optimizers.append(torch.optim.SparseAdam([each.words.weight, each.bags.weight], lr=0.1))
        optimizers.append(torch.optim.SGD([each.tied.weight, *each.head.parameters()], lr=0.1))
    for tokens in map(torch.tensor, ([5, 1, 1, 2, 1, 3], [7, 7, 0], [4], [8, 2, 2, 8, 5])):
        mine = tokens[my_rows(comm, len(tokens))]
        model.zero_grad(set_to_none), whole.zero_grad(set_to_none)
        with sync(**{amount: len(mine)}):
            if len(mine):
                (model(mine).sum() if amount == "count" else model(mine).mean()).backward()
        whole(tokens).mean().backward()
        assert model.words.weight.grad.indices().tolist() == [sorted(set(tokens.tolist()))]
        assert way == "overlap" or model.tied.weight.grad.is_sparse == whole.tied.weight.grad.is_sparse
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), whole.state_dict())
    assert_same_on_all_ranks(comm, model.parameters())


@every_way
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.complex64])
def test_sparse_gradients_of_single_elements(comm, way, dtype):
    model = nn.ParameterList([torch.zeros(2, 3, dtype=dtype)])
    sync, last = make_sync(comm, model, way, warm_up=False), comm.rank == comm.size - 1
    with sync():  # the sum would overflow in float16
        model[0].grad = torch.tensor([[0, 49152, 0], [0, 0, 12 * last]], dtype=dtype).to_sparse()
    assert model[0].grad.dtype == dtype and model[0].grad.sparse_dim() == 2
    assert model[0].grad.to_dense().tolist() == [[0, 49152, 0], [0, 0, 12 / comm.size]]
    with sync(weight=last):
        model[0].grad = torch.tensor([[0 if last else torch.nan, 0, 3], [0] * 3], dtype=dtype).to_sparse()
    assert model[0].grad.to_dense().tolist() == [[0, 0, 3], [0, 0, 0]]


@both_syncs
@pytest.mark.filterwarnings("ignore:.*BatchNorm statistics")
def test_buffers_do_not_spoil_a_pending_backward(comm, way):
    model = seeded(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).double())
    model.register_buffer("scale", torch.tensor([2.0, torch.nan]))
    sync = make_sync(comm, model, way)
    losses = [(model(random(3, 2, seed=comm.rank + n)) * model.scale)[:, 0].sum() for n in range(2)]
    for loss in losses:
        with sync():
            loss.backward()
    assert model[1].bias.grad[0] == 12


@pytest.mark.filterwarnings("ignore:.*buffer scale differed")
def test_a_buffer_that_really_changes_does_stop_a_pending_backward(comm):
    model = nn.PReLU()
    model.register_buffer("scale", torch.tensor(comm.rank + 1.0))
    loss = (model.weight * model.scale).sum()
    with cc.GradientSync(comm, model)():
        pass
    if comm.rank:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@both_syncs
@pytest.mark.filterwarnings("ignore")  # torch means to move these layers to another package
def test_a_quantisation_aware_model(comm, way):
    quantization = pytest.importorskip("torch.ao.quantization")
    model = seeded(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model, inplace=True)
    cc.broadcast_state(comm, model)
    sync = cc.GradientSync(comm, model, overlap=way == "overlap")
    for seed in range(2):
        with sync():  # its observers resize their buffers in the first forward pass
            model(random(5, 3, seed=comm.rank + seed).float()).sum().backward()
    assert model[0].weight_fake_quant.scale.shape == (4,)
    assert_same_on_all_ranks(comm, model.state_dict().values())
