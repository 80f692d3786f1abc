"""Records, strings, datetimes and their kind, in the calls that only move data."""

import ml_dtypes
import numpy as np
import pytest
from support.paths import assert_expected_path

import collectives as cc

SLOW_THREADS = 2, 4

PARTICLE = np.dtype([("id", "i8"), ("x", "f4")])
DTYPES = {
    "packed": np.dtype([("flag", "?"), ("x", "f8", (2, 3)), ("inner", [("name", "S3"), ("n", "u2")])]),
    "aligned": np.dtype([("flag", "u1"), ("x", "f8")], align=True),
    "out of order": np.dtype({"names": ["b", "ä"], "formats": ["i4", "i2"], "offsets": [2, 0]}),
    "titled": np.dtype([(("a title", "t"), "i4"), ("half", ml_dtypes.bfloat16)]),
    "many fields": np.dtype([(f"field_{number}", "u1") for number in range(900)]),
    **{name: np.dtype(name) for name in ("S5", "U2", "V7", "M8[ms]", "m8[3D]")},
}


def noise(rank, dtype, rows=12):
    raw = np.random.default_rng(rank).integers(1, 100, rows * dtype.itemsize, np.uint8)
    return (raw[::4].astype("u4") if dtype.kind == "U" else raw).view(dtype)


def assert_equal(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    for name in want.dtype.names or [...]:
        assert got[name].tobytes() == want[name].tobytes()


def move_every_way(comm, mine, inputs):
    rank, size = comm.rank, comm.size
    dest, source = (rank + 1) % size, (rank - 1) % size
    assert_equal(cc.all_gather(comm, mine), np.concatenate(inputs, dtype=inputs[0].dtype))
    parts = [np.array_split(x, size)[rank] for x in inputs]
    assert_equal(cc.all_to_all(comm, mine), np.concatenate(parts, dtype=inputs[0].dtype))
    assert_equal(cc.scatter(comm, None if rank else mine), parts[0])
    assert_equal(cc.send_recv(comm, mine, dest, source), inputs[source])
    assert_equal(cc.send_recv(comm, mine, dest, source, out=np.zeros_like(inputs[0])), inputs[source])
    assert_equal(cc.broadcast(comm, mine.copy(), size - 1).astype(inputs[0].dtype), inputs[-1])


@pytest.mark.parametrize("name", DTYPES)
def test_they_move(comm, name):
    for rows in (12, 12, 600_000 // DTYPES[name].itemsize):
        inputs = [noise(rank, DTYPES[name], rows) for rank in range(comm.size)]
        move_every_way(comm, inputs[comm.rank], inputs)
    move_every_way(comm, inputs[comm.rank][::-2], [x[::-2] for x in inputs])


def test_other_spellings_and_byte_orders_of_one_dtype(comm):
    inputs = [np.array([(rank, 0.5), (7, rank)], PARTICLE) for rank in range(comm.size)]
    mine = inputs[comm.rank]
    for spelling in (mine.astype([("id", ">i8"), ("x", "<f4")]), mine.view(np.recarray)):
        move_every_way(comm, spelling if comm.rank % 2 == 0 else mine, inputs)


def test_the_other_fields_of_a_view_stay(comm):
    for _ in range(2):
        x = np.array([(comm.rank, comm.rank)] * 3, PARTICLE)
        cc.broadcast(comm, x[["x"]], comm.size - 1)
        assert x.tolist() == [(comm.rank, comm.size - 1)] * 3
        sent = np.array([(-1, 9)] * 3, PARTICLE)[["x"]]
        cc.send_recv(comm, sent, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size, out=x[["x"]])
        assert x.tolist() == [(comm.rank, 9)] * 3


@pytest.mark.parametrize(
    "pair",
    [
        (PARTICLE, [("id", "i8"), ("y", "f4")]),
        (PARTICLE, [("id", "f8"), ("x", "f4")]),
        (PARTICLE, {"names": ["id", "x"], "formats": ["i8", "f4"], "offsets": [4, 0]}),
        ([("t", "M8[s]")], [("t", "M8[ms]")]),
        ("M8[s]", "M8[ms]"),
        ("S4", "U1"),
    ],
    ids=str,
)
def test_ranks_must_agree_on_the_layout(comm, pair):
    if comm.size == 1:
        pytest.skip("one rank cannot disagree")
    usual, odd = (np.zeros(4, dtype) for dtype in pair)
    for call in (cc.all_gather, cc.gather, cc.all_to_all, cc.broadcast):
        for x in (usual, odd, usual, odd):  # the fast path then knows both
            call(comm, x)
        with pytest.raises(cc.MismatchError, match="disagree on the dtype"):
            call(comm, odd if comm.rank == 1 else usual)
    cc.send(comm, usual, (comm.rank + 1) % comm.size)
    with pytest.raises(cc.MismatchError, match="still there"):
        cc.recv(comm, None, out=odd)
    assert cc.recv(comm, None).dtype == usual.dtype


def test_a_dtype_that_is_too_long_for_a_header(comm):
    with pytest.raises(cc.UsageError, match="a header holds 32768"):
        cc.send(comm, np.zeros(1, [(f"field_{number}", "u1") for number in range(2000)]), 0)


def test_single_values_and_shared_zeros(comm):
    days = np.arange("2026-01-01", comm.size, dtype="M8[D]")
    assert_equal(cc.all_gather(comm, days[comm.rank]), days)
    assert cc.broadcast(comm, days[comm.rank]) == days[0]
    particles = np.array([(rank, 0.5) for rank in range(comm.size)], PARTICLE)
    assert_equal(cc.all_gather(comm, particles[comm.rank]), particles)
    assert_equal(cc.shared_zeros(comm, 3, PARTICLE), np.zeros(3, PARTICLE))


def test_records_take_the_fast_path(comm):
    if comm.size == 1:
        pytest.skip("a rank's messages to itself are always Python's")
    x, counts = noise(comm.rank, PARTICLE), np.bincount([0] * 12, minlength=comm.size)

    def calls():
        cc.all_to_all(comm, x, counts=counts)
        cc.send_recv(comm, x, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size)

    assert_expected_path(comm, calls)


def test_renaming_an_arrays_fields_changes_no_other_array(comm):
    for names in (("a", "b"), ("p", "q"), ("a", "b"), ("a", "b")):
        x = np.zeros(2, {"names": names, "formats": ["i2", "f8"]})
        received = cc.send_recv(comm, x, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size)
        assert received.dtype.names == names
        received.dtype.names = x.dtype.names = ("p", "q")
