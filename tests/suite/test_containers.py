import math
from collections import OrderedDict, UserDict, namedtuple
from collections.abc import MutableMapping

import numpy as np
import pytest
from support.values import assert_same, counting, random, reduced

import collectives as cc

Pair = namedtuple("Pair", "tensor count")


def total(comm, shape, dtype="float64"):
    return reduced([counting(rank, shape, dtype) for rank in range(comm.size)], "sum")


def same(got, want):
    assert (type(got), got) == (type(want), want)


def test_scalars(comm):
    rank, size = comm.rank, comm.size
    same(cc.all_reduce(comm, rank + 1), sum(range(size + 1)))
    same(cc.all_reduce(comm, 0.7 if rank == size - 1 else 0), 0.7)
    same(cc.all_reduce(comm, 0.5 if rank == 0 else 3, "max"), 3.0 if size > 1 else 0.5)
    same(cc.all_reduce(comm, rank, "mean"), (size - 1) / 2)
    same(cc.all_reduce(comm, 10**30, "prod"), 10 ** (30 * size))
    same(cc.all_reduce(comm, rank == 0, "max"), True)
    same(cc.all_reduce(comm, rank == 0, "min"), size == 1)
    same(cc.all_reduce(comm, True), size)
    same(cc.all_reduce(comm, 1j), size * 1j)
    same(cc.all_reduce(comm, np.float32(rank) if rank != 1 else 1), np.float32(sum(range(size))))
    same(cc.all_reduce(comm, np.int16(rank), "mean"), np.float64((size - 1) / 2))
    assert math.isnan(cc.all_reduce(comm, math.nan if rank == size - 1 else 1.0, "min"))
    same(cc.broadcast(comm, 2.5 if rank == size - 1 else 0, size - 1), 2.5)


@pytest.mark.parametrize("algorithm", [None, "ring"])
def test_nested_containers(comm, lib, algorithm):
    def tensor(shape, dtype="float64"):
        return lib.tensor(counting(comm.rank, shape, dtype))

    entries = [
        ("pair", Pair(tensor(3), comm.rank)),
        ("list", [tensor((), "int32"), 0.5, tensor(200_000)]),
        (7, ()),
    ]
    x = OrderedDict(entries[:: -1 if comm.rank % 2 else 1])
    inner, first = x["list"], x["pair"].tensor
    assert cc.all_reduce(comm, x, algorithm=algorithm) is x
    assert x["list"] is inner and x["pair"].tensor is first
    assert (x["pair"].count, inner[1], x[7]) == (sum(range(comm.size)), comm.size / 2, ())
    assert_same(lib.numpy(first), total(comm, 3))
    assert_same(lib.numpy(inner[0]), total(comm, (), "int32"))
    assert_same(lib.numpy(inner[2]), total(comm, 200_000))


@pytest.mark.parametrize("reverse", [False, True])
def test_dicts_match_by_key(comm, lib, reverse):
    keys = ["a", "b"][:: -1 if reverse and comm.rank % 2 else 1]
    x = {key: lib.tensor(counting(comm.rank, 3) * ord(key)) for key in keys}
    cc.all_reduce(comm, x)
    for key in keys:
        assert_same(lib.numpy(x[key]), total(comm, 3) * ord(key))


def test_many_tensors_of_many_kinds(comm, lib):
    kinds = [
        (n * n * 7 % 9001, ["float32", "float32", "float32", "bfloat16", "int64"][n % 5]) for n in range(120)
    ]
    exact = comm.local_size < comm.size or comm.backend == "nccl"  # otherwise fusing changes no bit

    def arrays(rank):
        return [random(rank, *kind, seed, exact) for seed, kind in enumerate(kinds)]

    everyone = [arrays(rank) for rank in range(comm.size)]
    summed = cc.all_reduce(comm, [lib.tensor(array) for array in everyone[comm.rank]])
    copied = cc.broadcast(comm, tuple(lib.tensor(array) for array in everyone[comm.rank]), comm.size - 1)
    for index, column in enumerate(zip(*everyone, strict=True)):
        assert_same(lib.numpy(summed[index]), reduced(column, "sum"))
        assert_same(lib.numpy(copied[index]), column[-1])


@pytest.mark.parametrize("length", [6, 300_000])
def test_no_element_is_reduced_twice(comm, lib, length):
    for parts in (lambda x: [x, {"again": x}, x[:]], lambda x: [x[2:], x[:-2], x[::2]]):
        x = lib.tensor(counting(comm.rank, length))
        cc.all_reduce(comm, parts(x))
        assert_same(lib.numpy(x), total(comm, length))


def test_empty_containers(comm):
    assert cc.all_reduce(comm, []) == []
    assert cc.broadcast(comm, {}) == {}


def test_keys_match_if_they_are_equal(comm):
    number, word = (np.int64, np.str_) if comm.rank else (int, str)
    x = {number(3): 1, word("a"): 2, (number(1), "b"): 3, frozenset([8, 0] if comm.rank else [0, 8]): 4}
    assert list(cc.all_reduce(comm, x).values()) == [comm.size * value for value in (1, 2, 3, 4)]


def test_keys_that_cannot_be_told_apart_are_refused(comm):
    class Layer:
        def __repr__(self):
            return "Layer()"

    with pytest.raises(cc.UsageError, match=r"two keys that print as Layer\(\)"):
        cc.all_reduce(comm, {Layer(): np.ones(1), Layer(): np.ones(1)})


def test_a_conjugate_view_that_appears_twice(comm):
    torch = pytest.importorskip("torch")
    x = torch.tensor([1 + 2j]) if comm.rank else torch.tensor([1 - 2j]).conj()
    cc.all_reduce(comm, [x, x])
    assert x.tolist() == [comm.size * (1 + 2j)]


class Wrapper(MutableMapping):
    """A copy of it shares its items."""

    def __init__(self, items):
        self.inner = items

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class Key:
    """A copy of it prints differently."""


@pytest.mark.parametrize("kind", [Wrapper, OrderedDict, UserDict])
def test_a_new_result_leaves_the_container_alone(comm, kind):
    x = kind({"a": (tensor := counting(comm.rank, 12))})
    dest, source = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for result in (cc.all_gather(comm, x), cc.scatter(comm, x), cc.send_recv(comm, x, dest, source)):
        assert x["a"] is tensor and result["a"] is not tensor
        assert type(result) is (dict if kind is Wrapper else kind)


def test_keys_that_are_objects_keep_their_tensors(comm):
    x = {Key(): counting(0, 12)}
    [sent] = cc.send_recv(comm, x, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size).values()
    [scattered] = cc.scatter(comm, x).values()
    assert_same(sent, counting(0, 12))
    assert_same(scattered, np.array_split(sent, comm.size)[comm.rank])


def test_a_tuple_that_cannot_hold_arrays(comm):
    torch = pytest.importorskip("torch")
    rows, columns = cc.all_gather(comm, torch.ones(comm.rank, 3).shape)
    assert (rows.tolist(), columns.tolist()) == (list(range(comm.size)), [3] * comm.size)


def test_a_broadcast_into_out_only_reads_x(comm):
    torch = pytest.importorskip("torch")
    x = torch.full((2,), comm.rank + 1.0)
    assert cc.broadcast(comm, x, out=torch.zeros(2)).tolist() == [1, 1]
    assert x._version == 0
