import numpy as np
import pytest
from support.libraries import LIBRARIES
from support.values import assert_same, counting, reduced

import collectives as cc

VIEWS = {
    "column": lambda x: x[:, 0],
    "every other row": lambda x: x[::2],
    "transposed": lambda x: x.T,
    "block": lambda x: x[1:, 1:],
}


def total(comm, shape, dtype="float64"):
    return reduced([counting(rank, shape, dtype) for rank in range(comm.size)], "sum")


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shape", [(3, 2), (9001, 4)])
def test_a_view_changes_and_nothing_around_it(comm, lib, view, shape):
    view = VIEWS[view]
    for call, result in [(cc.all_reduce, total(comm, shape)), (cc.broadcast, counting(0, shape))]:
        base, want = lib.tensor(counting(comm.rank, shape)), counting(comm.rank, shape)
        view(want)[...] = view(result)
        call(comm, view(base))
        assert_same(lib.numpy(base), want)


@pytest.mark.parametrize("view", VIEWS)
def test_views_as_inputs_and_outputs(comm, lib, view):
    view, shape = VIEWS[view], (7, 5)
    x, want = view(lib.tensor(counting(comm.rank, shape))), view(total(comm, shape))
    out = view(lib.tensor(np.zeros(shape)))
    assert cc.all_reduce(comm, x, out=out) is out
    assert_same(lib.numpy(out), want)
    assert_same(lib.numpy(cc.reduce_scatter(comm, x)), np.array_split(want, comm.size)[comm.rank])
    everyone = [view(counting(rank, shape)) for rank in range(comm.size)]
    assert_same(lib.numpy(cc.all_gather(comm, x)), np.concatenate(everyone))
    cc.send_recv(comm, x, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size, out=out)
    assert_same(lib.numpy(out), everyone[comm.rank - 1])
    assert_same(lib.numpy(x), everyone[comm.rank])


@pytest.mark.parametrize("ahead", [1, 16, 31, 32])
def test_out_may_lie_anywhere_in_its_page(comm, ahead):
    """The C core copies in another way if the target is a few bytes further into its page than the source."""
    page = 4096
    for length in (63, 64, 3001):
        parts = [np.random.default_rng(rank).integers(1, 256, length, np.uint8) for rank in range(comm.size)]
        memory = np.zeros(2 * page + (comm.size + 1) * length, np.uint8)
        start = page + (ahead - comm.rank * length) % page
        x, out = memory[:length], memory[start : start + comm.size * length]
        x[:] = parts[comm.rank]
        want = memory.copy()
        want[start : start + len(out)] = np.concatenate(parts)
        for _ in range(2):  # the first call with a dtype does not take the fast path
            out[:] = 0
            cc.all_gather(comm, x, out=out)
            assert_same(memory, want)


def test_c_order_meets_fortran_order(comm, lib):
    mine = counting(comm.rank, (2, 3))
    x = lib.tensor(mine.T).T if comm.rank % 2 else lib.tensor(mine)
    assert_same(lib.numpy(cc.all_reduce(comm, x)), total(comm, (2, 3)))


@pytest.mark.parametrize("algorithm", [None, "ring", "native"])
def test_arrays_as_files_give_them(comm, algorithm):
    """One starts at an odd address, and one has a dtype that spells out its byte order."""
    shape, want = 5003, total(comm, 5003)
    unaligned = np.frombuffer(bytearray(8 * shape + 1), float, offset=1)
    for x in (unaligned, np.empty(shape, np.dtype(float).newbyteorder("<"))):
        x[...] = counting(comm.rank, shape)
        part = cc.reduce_scatter(comm, x, algorithm=algorithm)
        assert_same(part, np.array_split(want, comm.size)[comm.rank])
        assert_same(cc.all_reduce(comm, x, algorithm=algorithm), want)


def test_ranks_may_mix_libraries(comm, lib):
    mine = lib if comm.rank % 2 else LIBRARIES["numpy"]
    for length in (4, 40000):
        x = mine.tensor(counting(comm.rank, length, "float32"))
        assert_same(mine.numpy(cc.all_reduce(comm, x)), total(comm, length, "float32"))


@pytest.mark.parametrize("length", [6, 60000])
def test_out_may_overlap_the_input(comm, lib, length):
    base = lib.tensor(counting(comm.rank, length + 1))
    cc.all_reduce(comm, base[:-1], out=base[1:])
    assert_same(lib.numpy(base)[1:], total(comm, length + 1)[:-1])

    length *= comm.size
    for start in (comm.rank * length // comm.size, 1 if comm.size > 1 else 0):
        base = lib.tensor(counting(comm.rank, length))
        part = base[start : start + length // comm.size]
        cc.reduce_scatter(comm, base, out=part)
        assert_same(lib.numpy(part), np.split(total(comm, length), comm.size)[comm.rank])
        cc.all_gather(comm, part, out=base)
        assert_same(lib.numpy(base), total(comm, length))


@pytest.mark.parametrize("length", [5, 50000])
def test_numpy_only_layouts(comm, length):
    mine, want = counting(comm.rank, length), total(comm, length)
    swapped = mine.astype(">f8" if comm.rank == comm.size - 1 else "<f8")
    assert_same(cc.all_reduce(comm, swapped), want)
    assert_same(cc.all_reduce(comm, mine[::-1].copy()[::-1]), want)
    unaligned = np.zeros(mine.nbytes + 1, np.uint8)[1:].view(np.float64)
    unaligned[:] = mine
    assert_same(cc.all_reduce(comm, unaligned), want)
    field = np.zeros(length, [("flag", "u1"), ("value", "f8")])
    field["value"] = mine
    cc.all_reduce(comm, field["value"])
    assert_same(field["value"], want)
    assert not field["flag"].any()


def test_a_subclass_comes_back_as_itself(comm):
    class Tagged(np.ndarray):
        pass

    x = counting(comm.rank, 4).view(Tagged)
    assert cc.all_reduce(comm, x) is x
    assert_same(np.asarray(x), total(comm, 4))


def test_an_expanded_tensor_is_an_input_but_no_target(comm):
    torch = pytest.importorskip("torch")
    value = comm.rank + 1.0
    for x in (np.broadcast_to(np.float32(value), 4), torch.tensor(value).expand(4)):
        out = cc.all_reduce(comm, x, out=np.zeros(4, np.float32))
        assert out.tolist() == [sum(range(comm.size + 1))] * 4
        with pytest.raises(cc.UsageError, match="elements overlap"):
            cc.all_reduce(comm, x)
        assert x.tolist() == [value] * 4


def test_the_root_of_a_broadcast_may_be_read_only(comm):
    for length in (3, 30000):
        x = counting(comm.rank, length)
        x.flags.writeable = comm.rank != 0
        assert_same(cc.broadcast(comm, x, algorithm="all_to_all"), counting(0, length))
        assert_same(cc.broadcast(comm, x), counting(0, length))


def test_lazily_negated_and_conjugated_tensors(comm):
    torch = pytest.importorskip("torch")
    cc.all_reduce(comm, torch.zeros(1))  # so that the fast path knows torch
    mine = torch.from_numpy(counting(comm.rank, 3) * (1 + 2j))
    lazy = comm.rank % 2 == 0
    x = mine.conj().resolve_conj().conj() if lazy else mine.clone()
    assert cc.all_reduce(comm, x).tolist() == (total(comm, 3) * (1 + 2j)).tolist()
    y = mine[:1].clone().conj().imag if lazy else -mine[:1].imag
    assert cc.all_reduce(comm, y).tolist() == (-2 * total(comm, 1)).tolist()
