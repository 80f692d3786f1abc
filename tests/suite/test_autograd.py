import pytest

import collectives as cc

torch = pytest.importorskip("torch")


def leaf(comm, *shape):
    count = torch.Size(shape).numel()
    return (torch.arange(count, dtype=torch.float64) + 10 * comm.rank).reshape(shape).requires_grad_()


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: [x], lambda x: [x, 1]], ids=["alone", "list", "mixed"]
)
def test_a_leaf_is_reduced_as_data(comm, wrap):
    for _ in range(2):  # the first torch tensor of a process always takes the Python path
        x = torch.nn.Parameter(leaf(comm, 3))
        loss, version = (x * x).sum(), x._version
        cc.all_reduce(comm, wrap(x), "max")
        assert x.tolist() == [10 * (comm.size - 1) + i for i in range(3)]
        assert x.is_leaf and x.requires_grad and x._version > version
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("algorithm", [None, "tree"])
def test_a_broadcast_bumps_the_version_on_the_root_too(comm, algorithm):
    for wrap in (lambda x: x, lambda x: [x]):
        x = torch.nn.Parameter(leaf(comm, 3))
        version = x._version
        cc.broadcast(comm, wrap(x), algorithm=algorithm)
        assert x.tolist() == [0, 1, 2] and x._version > version


def test_inference_tensors(comm):
    with torch.inference_mode():
        assert cc.all_reduce(comm, torch.ones(2)).tolist() == [comm.size] * 2
        assert cc.all_gather(comm, torch.ones(1)).tolist() == [1] * comm.size


@pytest.mark.parametrize("call", [cc.all_gather, cc.reduce_scatter, cc.all_to_all, cc.reduce, cc.gather])
def test_a_new_result_refuses_to_drop_gradients(comm, call):
    with pytest.raises(cc.UsageError, match=r"\.detach\(\).*differentiable=True"):
        call(comm, leaf(comm, 4))
    with torch.no_grad():
        result = call(comm, leaf(comm, 4))
    assert result is None or not result.requires_grad


def test_each_ranks_loss_is_the_sum_of_an_all_gather(comm):
    for x in (leaf(comm, comm.rank + 1, 2), leaf(comm)):
        cc.all_gather(comm, x, differentiable=True).sum().backward()
        assert torch.equal(x.grad, torch.full_like(x, comm.size))


ONE_PROCESS = {
    "all_reduce": ((), lambda xs, r: sum(xs)),
    "all_reduce mean": (("mean",), lambda xs, r: sum(xs) / len(xs)),
    "reduce_scatter": ((), lambda xs, r: sum(xs).tensor_split(len(xs))[r]),
    "reduce_scatter mean": (("mean",), lambda xs, r: sum(xs).tensor_split(len(xs))[r] / len(xs)),
    "all_gather": ((), lambda xs, r: torch.cat(xs)),
    "all_to_all": ((), lambda xs, r: torch.cat([x.tensor_split(len(xs))[r] for x in xs])),
}


@pytest.mark.parametrize("name", ONE_PROCESS)
def test_first_and_second_gradients_match_one_process(comm, name):
    arguments, model = ONE_PROCESS[name]
    xs = [(torch.arange(10.0).double().reshape(5, 2) + rank).requires_grad_() for rank in range(comm.size)]
    total = sum((rank + 1) * model(xs, rank).pow(3).sum() for rank in range(comm.size))
    firsts = torch.autograd.grad(total, xs, create_graph=True)
    seconds = torch.autograd.grad(sum(first.pow(2).sum() for first in firsts), xs)

    x = xs[comm.rank].detach().requires_grad_()
    y = getattr(cc, name.split()[0])(comm, x, *arguments, differentiable=True)
    (first,) = torch.autograd.grad((comm.rank + 1) * y.pow(3).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.pow(2).sum(), x)
    torch.testing.assert_close(y, model(xs, comm.rank))
    torch.testing.assert_close(first, firsts[comm.rank])
    torch.testing.assert_close(second, seconds[comm.rank])


def test_only_sums_are_differentiable(comm):
    with pytest.raises(cc.UsageError, match='not "max"'):
        cc.all_reduce(comm, leaf(comm, 2), "max", differentiable=True)


def skip_forward_mode_on_threads(comm):
    if comm.backend == "threads" and comm.size > 1:
        pytest.skip("torch has one forward mode for all of a process's threads")


#: torch's first jvp uses parts of torch that it has deprecated.
forward_mode = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@forward_mode
@pytest.mark.parametrize("name", ONE_PROCESS)
def test_torch_func_matches_one_process(comm, name):
    skip_forward_mode_on_threads(comm)
    arguments, model = ONE_PROCESS[name]
    func, rank = torch.func, comm.rank
    xs = [torch.arange(10.0).double().reshape(5, 2).sin() + peer for peer in range(comm.size)]
    tangents = [x.cos() for x in xs]

    def call(x):
        return getattr(cc, name.split()[0])(comm, x, *arguments, differentiable=True)

    def loss(x):
        return call(x).pow(3).sum()

    gradient = func.grad(lambda xs: sum(model(xs, peer).pow(3).sum() for peer in range(comm.size)))
    close = torch.testing.assert_close
    close(func.grad(loss)(xs[rank]), gradient(xs)[rank])
    close(func.jvp(call, (xs[rank],), (tangents[rank],)), (model(xs, rank), model(tangents, rank)))
    close(
        func.jvp(func.grad(loss), (xs[rank],), (tangents[rank],))[1],
        func.jvp(gradient, (xs,), (tangents,))[1][rank],
    )
    both = torch.stack([xs[rank], tangents[rank]])
    close(func.vmap(call)(both), torch.stack([model(xs, rank), model(tangents, rank)]))
    close(func.vmap(func.grad(loss))(both), torch.stack([gradient(xs)[rank], gradient(tangents)[rank]]))


def test_vmap_over_numbers(comm):
    x = torch.tensor([1.0, 2.0, 3.0]) + 10 * comm.rank
    gathered = torch.func.vmap(lambda x: cc.all_gather(comm, x, differentiable=True))(x)
    assert gathered.tolist() == [[n + 10 * rank for rank in range(comm.size)] for n in (1, 2, 3)]
    with pytest.raises(cc.UsageError, match="no rows to cut"):
        torch.func.vmap(lambda x: cc.reduce_scatter(comm, x, differentiable=True))(x)


@pytest.mark.parametrize("transform", ["grad", "vmap", "functionalize"])
@pytest.mark.parametrize("call", [cc.all_reduce, cc.broadcast, cc.all_gather, cc.reduce_scatter])
def test_a_transformed_tensor_needs_differentiable(comm, transform, call):
    def inside(x):
        with pytest.raises(cc.UsageError, match="differentiable=True"):
            call(comm, x)
        gathered.append(cc.all_gather(comm, constant))
        return x.sum()

    constant, gathered = torch.tensor([comm.rank]), []
    getattr(torch.func, transform)(inside)(torch.ones(4, 4))
    assert gathered[0].tolist() == list(range(comm.size))


@forward_mode
def test_a_tangent_is_never_dropped(comm):
    skip_forward_mode_on_threads(comm)
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        x = forward_ad.make_dual(torch.ones(1), torch.tensor([comm.rank + 1.0]))
        for call in (cc.all_gather, cc.all_reduce, cc.reduce_scatter, cc.all_to_all):
            call(comm, x.detach().clone())
            with pytest.raises(cc.UsageError, match="dual tensor"):
                call(comm, x)
        with pytest.raises(cc.UsageError, match="dual tensor"):
            cc.all_reduce(comm, [x])
        for y, scale in [(x, 1), (x.sgn(), 0)]:
            _, tangent = forward_ad.unpack_dual(cc.all_gather(comm, y, differentiable=True))
            assert tangent.tolist() == [scale * (rank + 1) for rank in range(comm.size)]
        if comm.size > 1:
            with pytest.raises(cc.MismatchError, match=r"rank 0: +jvp"):
                for _ in range(2):
                    cc.all_reduce(comm, x.detach() if comm.rank else x, differentiable=True)


@forward_mode
def test_a_tangent_passes_through_sync_batch_norm(comm):
    skip_forward_mode_on_threads(comm)
    forward_ad = torch.autograd.forward_ad

    def tangent(layer, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(layer.double()(forward_ad.make_dual(x, x.cos()))).tangent

    x = torch.arange(21, dtype=torch.float64).sin().view(7, 3)
    rows = list(cc.shard(comm, 7, shares=[0 if rank == 1 else 1 for rank in range(comm.size)]))
    wanted = tangent(torch.nn.BatchNorm1d(3), x)[rows]
    torch.testing.assert_close(tangent(cc.SyncBatchNorm(comm, 3), x[rows]), wanted)
