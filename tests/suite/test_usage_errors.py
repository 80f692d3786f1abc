import numpy as np
import pytest
from support.values import assert_same, counting

import collectives as cc


def read_only(x):
    view = x.view()
    view.flags.writeable = False
    return view


def contains_itself():
    items = []
    items.append(items)
    return items


MISTAKES = {
    "op must be": lambda comm, x: cc.all_reduce(comm, x, "avg"),
    "op must be one": lambda comm, x: cc.all_reduce(comm, x, ["sum"]),
    "not defined for bool": lambda comm, x: cc.all_reduce(comm, x > 0),
    "not defined for int64": lambda comm, x: cc.reduce_scatter(comm, x.astype(int), "mean"),
    "have no order": lambda comm, x: cc.all_reduce(comm, x.astype(complex), "max"),
    "complex numbers have": lambda comm, x: cc.all_reduce(comm, [x, 1j], "max"),
    "not defined for int8": lambda comm, x: cc.all_reduce(comm, [x, x.astype("i1")], "mean"),
    "algorithm must be": lambda comm, x: cc.all_reduce(comm, x, algorithm="fast"),
    "dtype object": lambda comm, x: cc.broadcast(comm, x.astype(object)),
    "not defined for datetime64": lambda comm, x: cc.all_reduce(comm, x.astype("M8[s]"), "max"),
    "holds references": lambda comm, x: cc.all_gather(comm, np.zeros(2, [("a", "f8"), ("b", "O")])),
    "not str": lambda comm, x: cc.all_reduce(comm, "x"),
    "not set": lambda comm, x: cc.all_gather(comm, {1, 2}),
    "not int": lambda comm, x: cc.all_to_all(comm, [1, 2]),
    r"x\['b'\] must be": lambda comm, x: cc.all_reduce(comm, {"a": x, "b": print}),
    "contain itself": lambda comm, x: cc.all_reduce(comm, contains_itself()),
    "read-only": lambda comm, x: cc.all_reduce(comm, read_only(x)),
    r"x\[1\] is read-only": lambda comm, x: cc.all_reduce(comm, [x, read_only(x.copy())]),
    "out is read-only": lambda comm, x: cc.all_reduce(comm, x.copy(), out=read_only(x)),
    "lose its mask": lambda comm, x: cc.all_reduce(comm, np.ma.masked_less(x, 0)),
    r"out is float64\[6\], but": lambda comm, x: cc.all_reduce(comm, np.ones(5), out=x),
    r"the result is float32\[6\]": lambda comm, x: cc.all_reduce(comm, np.ones(6, "f4"), out=x),
    "out is float64": lambda comm, x: cc.reduce_scatter(comm, np.ones((6, 2)), out=x),
    "out has 6 rows": lambda comm, x: cc.all_gather(comm, np.ones(7), out=x),
    "out= needs": lambda comm, x: cc.all_reduce(comm, [x], out=x),
    "a number is not changed": lambda comm, x: cc.all_reduce(comm, 1.0, out=x[0, ...]),
    "only integers and bools": lambda comm, x: cc.all_reduce(comm, x, "bor"),
    "return_ranks works with": lambda comm, x: cc.all_reduce(comm, x, return_ranks=True),
    "axis must be an integer from -1 to 0": lambda comm, x: cc.all_gather(comm, x, axis=1),
    "split_axis must be": lambda comm, x: cc.all_to_all(comm, x, split_axis=-2),
    "int64 can hold, not 0.5": lambda comm, x: cc.all_gather(comm, x.astype(int), pad=0.5),
    "uint8 can hold, not -1": lambda comm, x: cc.all_gather(comm, x.astype("u1"), pad=-1),
    "U1 can hold": lambda comm, x: cc.all_gather(comm, x.astype("U1"), pad="none"),
    r"out\['a'\] must be": lambda comm, x: cc.all_reduce(comm, {"a": x}, out={"a": None}),
    "gives one list": lambda comm, x: cc.all_gather(comm, [x, x[1:]], return_counts=True),
    "cannot form a grid": lambda comm, x: cc.Grid(comm, (5, -1)),
    "periodic must be": lambda comm, x: cc.Grid(comm, (-1, 1), [True]),
    "must be a Grid": lambda comm, x: cc.exchange_halos(comm, x),
    "send_object: obj cannot be pickled": lambda comm, x: cc.send_object(comm, lambda: 0, 0),
    "root must be": lambda comm, x: cc.broadcast(comm, x, comm.size),
    "not -1": lambda comm, x: cc.broadcast(comm, x, -1),
    "not 0.0": lambda comm, x: cc.gather(comm, x, 0.0),
    "not False": lambda comm, x: cc.broadcast(comm, x, False),
    "0-d": lambda comm, x: cc.reduce_scatter(comm, x[0, ...]),
    "add up to": lambda comm, x: cc.all_to_all(comm, x, counts=[7] * comm.size),
    "one number for each": lambda comm, x: cc.reduce_scatter(comm, x, counts=6),
    "each count": lambda comm, x: cc.reduce_scatter(comm, x, counts=[-1] * comm.size),
    "timeout must be": lambda comm, x: cc.barrier(comm, timeout=-1),
    "not nan": lambda comm, x: cc.recv(comm, 0, out=x, timeout=float("nan")),
    "dest must be": lambda comm, x: cc.send(comm, x, comm.size),
    "source must be": lambda comm, x: cc.send_recv(comm, x, 0, -1, out=x),
    "from 0 to 32767": lambda comm, x: cc.send(comm, x, 0, 32768),
    "none can ever come": lambda comm, x: cc.recv(comm, comm.rank, out=x),
    "cannot be pickled": lambda comm, x: cc.all_gather_object(comm, lambda: 0),
    "each length": lambda comm, x: cc.shared_zeros(comm, (2, -1), float),
    "dtype must be": lambda comm, x: cc.shared_zeros(comm, 2, "real"),
    "color must be": lambda comm, x: comm.split("red"),
    "needs a torch tensor": lambda comm, x: cc.all_reduce(comm, x, differentiable=True),
    "must be a communicator": lambda comm, x: cc.all_reduce(x, comm),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_changes_nothing(comm, words):
    x = counting(comm.rank, 6)
    with pytest.raises(cc.UsageError, match=words) as caught:
        MISTAKES[words](comm, x)
    assert isinstance(caught.value, ValueError) and isinstance(caught.value, cc.DistributedError)
    assert_same(x, counting(comm.rank, 6))
    assert cc.all_reduce(comm, 1) == comm.size


def test_torch_tensors_without_dense_data(comm):
    torch = pytest.importorskip("torch")
    cc.all_reduce(comm, torch.ones(2))
    for words, x in {"sparse_coo": torch.eye(2).to_sparse(), "meta": torch.empty(2, device="meta")}.items():
        with pytest.raises(cc.UsageError, match=words):
            cc.all_reduce(comm, x)


def test_a_closed_communicator(comm):
    other = comm.split(0)
    other.close()
    other.close()
    x = np.ones(2)
    for call in (lambda: cc.all_reduce(other, x), lambda: cc.send(other, x, 0), lambda: other.split(0)):
        with pytest.raises(cc.UsageError, match="closed"):
            call()
