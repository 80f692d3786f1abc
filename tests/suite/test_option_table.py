"""The one rule for all operations, as a table: each operation against each option and each kind of `x`.

An operation's model computes its result from all ranks' arrays with NumPy alone.
"""

from collections import namedtuple
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import pytest
from support.libraries import LIBRARIES
from support.paths import assert_expected_path, first_call
from support.values import assert_same, counting

import collectives as cc

SLOW_THREADS = 2, 4

RECORD = np.dtype([("id", "i8"), ("at", "f4", 2), ("name", "U3"), ("born", "M8[s]")])


def cut(x, size, counts, axis):
    return np.array_split(x, size, axis) if counts is None else np.split(x, np.cumsum(counts)[:-1], axis)


def joined(parts, axis):
    parts = [np.atleast_1d(part) for part in parts]
    return np.concatenate(parts, axis), [part.shape[axis] for part in parts]


def ring(comm, x, **options):
    return cc.send_recv(comm, x, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size, **options)


def send_then_recv(comm, x, **options):
    sent = cc.send(comm, x, (comm.rank + 1) % comm.size, async_op=True)
    received = cc.recv(comm, (comm.rank - 1) % comm.size, **options)
    sent.wait()
    return received


def all_to_all(comm, x, axis=0, **options):
    return cc.all_to_all(comm, x, split_axis=axis, concat_axis=axis, **options)


def scatter(comm, x, **options):
    if comm.rank < comm.size - 1:
        x, options = None, options | {"counts": None}
    return cc.scatter(comm, x, comm.size - 1, **options)


def to_last(function):
    return lambda comm, x, **options: function(comm, x, root=comm.size - 1, **options)


#: `model(xs, rank, counts, axis)` gives the result, and the counts that `return_counts` adds.
Operation = namedtuple("Operation", "call model takes")
OPERATIONS = {
    "all_reduce": Operation(cc.all_reduce, lambda xs, r, c, a: (sum(xs), None), "numbers"),
    "reduce": Operation(to_last(cc.reduce), lambda xs, r, c, a: (sum(xs), None), "numbers rooted"),
    "scan": Operation(cc.scan, lambda xs, r, c, a: (sum(xs[: r + 1]), None), "numbers"),
    "reduce_scatter": Operation(
        cc.reduce_scatter, lambda xs, r, c, a: (cut(sum(xs), len(xs), c, a)[r], None), "counts axis"
    ),
    "broadcast": Operation(to_last(cc.broadcast), lambda xs, r, c, a: (xs[-1], None), "numbers records"),
    "all_gather": Operation(
        cc.all_gather, lambda xs, r, c, a: joined(xs, a), "numbers records axis return_counts"
    ),
    "gather": Operation(
        to_last(cc.gather), lambda xs, r, c, a: joined(xs, a), "numbers records axis return_counts rooted"
    ),
    "scatter": Operation(
        scatter, lambda xs, r, c, a: (cut(xs[-1], len(xs), c, a)[r], None), "records counts axis"
    ),
    "all_to_all": Operation(
        all_to_all,
        lambda xs, r, c, a: joined([cut(x, len(xs), c, a)[r] for x in xs], a),
        "records counts axis return_counts",
    ),
    "send_recv": Operation(ring, lambda xs, r, c, a: (xs[r - 1], None), "numbers records blocking"),
    "recv": Operation(send_then_recv, lambda xs, r, c, a: (xs[r - 1], None), "numbers records"),
}


def taking(word):
    return [name for name, operation in OPERATIONS.items() if word in operation.takes.split()]


@dataclass
class Batch:
    first: object
    more: dict
    note: str = "kept"
    missing: None = None


class Tensors:
    """A kind of `x`. It makes one from an array, and gives back the arrays in a result."""

    def __init__(self, lib):
        self.lib = lib

    def make(self, array):
        return self.lib.tensor(array)

    def arrays(self, result):
        return [self.lib.numpy(result)]


class Containers(Tensors):
    def make(self, array):
        return Batch(self.lib.tensor(array), {"again": (self.lib.tensor(array),)})

    def arrays(self, result):
        assert (type(result), result.note, result.missing) == (Batch, "kept", None)
        assert type(result.more["again"]) is tuple
        return [self.lib.numpy(result.first), self.lib.numpy(result.more["again"][0])]


def records(rank, shape):
    numbers, made = counting(rank, shape, "int64"), np.zeros(shape, RECORD)
    made["id"], made["at"], made["born"] = numbers, numbers[..., None] * [1, -1], numbers
    made["name"] = numbers % 1000
    return made


def combinations(comm, name):
    """Every combination of the options that the operation takes."""
    takes = OPERATIONS[name].takes.split()
    choices = {
        "out": [False, True],
        "async_op": [False] if "blocking" in takes else [False, True],
        "counts": [False, True] if "counts" in takes else [False],
        "axis": [0, 1, -1] if "axis" in takes else [0],
        "return_counts": [False, True] if "return_counts" in takes else [False],
    }
    for values in product(*choices.values()):
        yield {option: value for option, value in zip(choices, values, strict=True) if value}


def check(comm, name, kind, values, shape, options):
    operation, axis = OPERATIONS[name], options.get("axis", 0)
    xs = [values(rank, shape) for rank in range(comm.size)]
    if "counts" in options:
        options = options | {"counts": np.bincount([0, *[comm.size - 1] * (shape[axis] - 1)])}
    want, want_counts = operation.model(xs, comm.rank, options.get("counts"), axis)
    x, out = kind.make(xs[comm.rank]), kind.make(np.zeros_like(want)) if "out" in options else None
    result = operation.call(comm, x, **options | {"out": out})
    result = result.wait() if "async_op" in options else result
    result, counts = result if "return_counts" in options else (result, want_counts)
    if "rooted" in operation.takes and comm.rank < comm.size - 1:
        assert result is None and ("return_counts" not in options or counts is None)
        return
    assert counts == want_counts
    for array in kind.arrays(result):
        assert_same(array, want)
    if out is None and name in ("all_reduce", "broadcast"):
        assert result is x
        return
    assert result is not x and (out is None or result is out)
    for array in kind.arrays(x):
        assert_same(array, xs[comm.rank])


def check_all(comm, name, kind, values, shape, every=1):
    for options in list(combinations(comm, name))[::every]:
        try:
            check(comm, name, kind, values, shape, options)
        except Exception as error:
            error.add_note(f"The options were {options}.")
            raise


@pytest.mark.parametrize("name", OPERATIONS)
def test_tensors_and_containers(comm, lib, name):
    check_all(comm, name, Tensors(lib), counting, (12, 5, 12))
    check_all(comm, name, Containers(lib), counting, (5, 3, 2), every=1 if lib.name == "numpy" else 5)
    check_all(comm, name, Containers(lib), counting, (24, 12, 250), every=7)


@pytest.mark.parametrize("name", taking("records"))
def test_records(comm, name):
    check_all(comm, name, Tensors(LIBRARIES["numpy"]), records, (12, 5, 12))
    check_all(comm, name, Containers(LIBRARIES["numpy"]), records, (13, 12, 100), every=5)


@pytest.mark.parametrize("name", taking("numbers"))
def test_numbers(comm, name):
    operation, joins = OPERATIONS[name], name in taking("return_counts")
    for kind in (int, float, complex, np.float32, np.uint8):
        xs = [kind(3 + rank) for rank in range(comm.size)]
        want, want_counts = operation.model(xs, comm.rank, None, 0)
        alone, inside = operation.call(comm, xs[comm.rank]), operation.call(comm, {"n": xs[comm.rank]})
        if joins:
            filled = operation.call(comm, xs[comm.rank], out=(out := np.zeros_like(want)), return_counts=True)
        if "rooted" in operation.takes and comm.rank < comm.size - 1:
            assert alone is inside is None
        elif joins:
            assert filled[0] is out and filled[1] == want_counts
            for got in (alone, inside["n"], out):
                assert_same(got, want)
        else:
            assert [(type(got), got) for got in (alone, inside["n"])] == [(kind, want)] * 2


@pytest.mark.parametrize("name", [name for name in OPERATIONS if "recv" not in name])
def test_a_wrong_out_on_one_rank_stops_all_and_changes_nothing(comm, lib, name):
    operation, is_odd = OPERATIONS[name], comm.rank == comm.size - 1
    xs = [counting(rank, (12, 12)) for rank in range(comm.size)]
    for options in [{}, {"axis": 1}] if name in taking("axis") else [{}]:
        want, _ = operation.model(xs, comm.rank, None, options.get("axis", 0))
        for wrong in (want[1:], want[:, 1:], want.astype("float32")):
            out = lib.tensor(np.zeros_like(wrong if is_odd else want))
            with pytest.raises(cc.UsageError if is_odd else cc.MismatchError, match=r"out (is|has)"):
                operation.call(comm, lib.tensor(xs[comm.rank]), out=out, **options)
            assert not lib.numpy(out).any()
    assert cc.all_reduce(comm, 1) == comm.size


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name != "recv"])
def test_out_may_overlap_x(comm, name):
    xs = [counting(rank, (12, 3000)) for rank in range(comm.size)]
    want, _ = OPERATIONS[name].model(xs, comm.rank, None, 0)
    memory = np.concatenate([xs[comm.rank], np.zeros_like(want)])
    result = OPERATIONS[name].call(comm, memory[:12], out=memory[1 : 1 + len(want)])
    if name in taking("rooted") and comm.rank < comm.size - 1:
        assert_same(memory[:12], xs[comm.rank])
    else:
        assert_same(result, want)


def skip_one_rank(comm):
    if comm.size == 1:
        pytest.skip("one rank cannot disagree")


@pytest.mark.parametrize("name", taking("axis"))
def test_ranks_must_agree_on_the_axis(comm, lib, name):
    skip_one_rank(comm)
    for axes in ((0, 1), (1, 2)):
        with pytest.raises(cc.MismatchError, match=r"disagree on (the |split_)axis"):
            OPERATIONS[name].call(comm, lib.tensor(np.ones((12, 12, 12))), axis=axes[comm.rank == 1])


@pytest.mark.parametrize(
    "name", ["all_reduce", "reduce", "scan", "reduce_scatter", "all_gather", "all_to_all"]
)
def test_ranks_must_agree_on_constants_and_on_leaves(comm, name):
    skip_one_rank(comm)
    x, is_odd = np.ones(4), comm.rank == 1
    with pytest.raises(cc.MismatchError, match=r"(?s)disagree on x\.note.*'kept'.*'other'"):
        OPERATIONS[name].call(comm, Batch(x, {}, "other" if is_odd else "kept"))
    with pytest.raises(cc.MismatchError, match=r"x\['b'\]"):
        OPERATIONS[name].call(comm, {"a": x, "b": None if is_odd else x.copy()})


def test_a_broadcast_gives_all_ranks_the_roots_constants(comm):
    @dataclass(frozen=True)
    class Settings:
        name: object
        steps: object

    mine = Settings("run", 7) if comm.rank == 0 else Settings(None, None)
    assert cc.broadcast(comm, [mine]) == [Settings("run", 7)]


def test_gathered_numbers_take_the_type_that_holds_them_all(comm):
    numbers = [0.5, *range(1, comm.size)]
    assert_same(cc.all_gather(comm, numbers[comm.rank]), np.array(numbers))
    with pytest.raises(cc.UsageError, match="no common type"):
        cc.all_gather(comm, 2**63)


def test_parts_of_different_lengths_along_another_axis(comm, lib):
    xs = [counting(rank, (3, rank * 2, 7)) for rank in range(comm.size)]
    x = lib.tensor(xs[comm.rank])
    assert_same(lib.numpy(cc.all_gather(comm, x, axis=1)), np.concatenate(xs, 1))
    result, counts = cc.all_to_all(comm, x, split_axis=2, concat_axis=1, return_counts=True)
    assert_same(lib.numpy(result), cut(np.concatenate(xs, 1), comm.size, None, 2)[comm.rank])
    assert counts == [x.shape[1] for x in xs]


@pytest.mark.parametrize("side", [12, 13])
def test_all_to_all_turns_slabs(comm, lib, side):
    whole = counting(0, (side, side, side * 10))
    for split_axis, concat_axis in product(range(3), repeat=2):
        if split_axis != concat_axis:
            x = lib.tensor(cut(whole, comm.size, None, concat_axis)[comm.rank])
            result = cc.all_to_all(comm, x, split_axis=split_axis, concat_axis=concat_axis)
            assert_same(lib.numpy(result), cut(whole, comm.size, None, split_axis)[comm.rank])


@pytest.mark.parametrize("axis", [0, 1])
def test_padding(comm, lib, axis):
    xs = [counting(rank, (1 + rank % 2, 4 - rank % 4, rank)) for rank in range(comm.size)]
    longest = np.max([x.shape for x in xs], 0)
    ends = [[(0, (longest[a] - x.shape[a]) * (a != axis)) for a in range(3)] for x in xs]
    want, counts = joined([np.pad(x, end, constant_values=-1) for x, end in zip(xs, ends, strict=True)], axis)
    result, rows = cc.all_gather(comm, lib.tensor(xs[comm.rank]), axis=axis, pad=-1, return_counts=True)
    assert_same(lib.numpy(result), want)
    assert rows == counts
    if comm.size > 1:
        with pytest.raises(cc.MismatchError, match="the padding"):
            cc.all_gather(comm, lib.tensor(xs[comm.rank]), pad=comm.rank)


def test_gradients_along_other_axes(comm):
    torch = pytest.importorskip("torch")
    xs = [counting(rank, (4, 5)) for rank in range(comm.size)]
    calls = {
        "all_gather": lambda x: cc.all_gather(comm, x, axis=-1, differentiable=True),
        "reduce_scatter": lambda x: cc.reduce_scatter(comm, x, axis=1, differentiable=True),
        "all_to_all": lambda x: cc.all_to_all(comm, x, split_axis=1, differentiable=True),
    }
    wants = {"all_gather": comm.size * xs[comm.rank], "reduce_scatter": sum(xs), "all_to_all": xs[comm.rank]}
    for name, call in calls.items():
        x = torch.tensor(xs[comm.rank], requires_grad=True)
        (call(x).square().sum() / 2).backward()
        assert_same(x.grad.numpy(), wants[name])


def test_the_usual_options_stay_off_the_general_path(comm):
    x, row = counting(comm.rank, (12, 12)), np.zeros(12 // comm.size)
    calls = [
        lambda: cc.all_to_all(comm, x, out=np.zeros_like(x)),
        lambda: cc.all_to_all(comm, x, split_axis=1),
        lambda: cc.all_gather(comm, x, axis=-1),
        lambda: cc.gather(comm, row, out=np.zeros(12), return_counts=True),
        lambda: cc.scatter(comm, x[0], out=row),
        lambda: cc.reduce(comm, x, out=np.zeros_like(x)),
        lambda: cc.all_reduce(comm, 0.5, "min", return_ranks=True),
        *(partial(call, comm, 0.5) for call in (cc.reduce, cc.scan, cc.gather, cc.all_gather)),
    ]
    for call in calls:
        assert_expected_path(comm, call, watch=lambda: first_call(lambda f: f.f_code.co_name == "collective"))
