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
