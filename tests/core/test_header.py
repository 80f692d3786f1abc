import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.values import DTYPES

import collectives as cc
from collectives._arrays import wrap
from collectives._operations.header import Header
from collectives.comm._base.buffer import bytes_buffer

IDS = dict(zip(DTYPES, [0, 1, 2, 3, 4, 5, 10, 11, 12, 13, 20, 21, 22, 23, 30, 40, 41], strict=True))


def words(*values):
    return struct.pack(f"<{len(values)}Q", *values)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_format(dtype):
    assert Header.pack(wrap(np.zeros((2, 0, 5), dtype))) == words(1, 3, 2, 0, 5, IDS[dtype], 0, 0)


def test_the_format_of_other_dtypes():
    assert Header.pack(wrap(np.zeros(3, "<M8[s]"))) == words(2, 1, 3, 50, 0, 0) + b"'<M8[s]'"


def test_a_header_of_version_1_is_read():
    comm = cc.NoOpCommunicator()
    comm.send(words(1, 2, 1, 2, 11, 0, 0), bytes_buffer(struct.pack("<2i", 7, -8)), 0, 0)
    got = cc.recv(comm, 0)
    assert (got.dtype, got.tolist()) == (np.int32, [[7, -8]])


word = st.one_of(st.integers(0, 4), st.integers(0, 45), st.integers(0, 2**64 - 1))
nearly_valid = st.builds(
    lambda shape, rest: words(1, len(shape), *shape, *rest),
    st.lists(word, max_size=66),
    st.tuples(word, word, word),
)


@settings(derandomize=True, max_examples=600, database=None, deadline=None)
@given(st.one_of(st.binary(max_size=600), st.lists(word).map(lambda values: words(*values)), nearly_valid))
def test_any_bytes_are_refused_or_describe_a_possible_array(data):
    try:
        header = Header.unpack(data)
    except cc.MismatchError:
        return
    shape = header.shape
    rest = words(len(shape), *shape, header.dtype.id, header.library, header.device_kind)
    assert data == words(1 + (header.is_parcel or header.dtype.kind == "opaque")) + rest + header.description
    assert np.broadcast_to(np.zeros((), header.dtype.numpy), shape).nbytes == header.nbytes


@pytest.mark.parametrize(
    ("header", "problem"),
    [
        (words(2, 1, 8, 23, 0, 0), "format version 2"),
        (words(3, 1, 8, 23, 0, 0), "format version 3"),
        (words(2, 1, 1, 50, 0, 0) + b"'O'     ", "cannot be read"),
        (words(2, 1, 1, 50, 0, 0) + b"print(1)", "cannot be read"),
        (words(1, 1, 8, 9, 0, 0), "unknown dtype id 9"),
        (words(1, 3, 8, 23, 0, 0), "promises 3"),
        (words(1, 1, 8, 23, 7, 0), "array library 7"),
        (words(1, 3, 2**40, 2**40, 0, 23, 0, 0), "impossible shape"),
        (words(1, 1, 2**50, 23, 0, 0), "sent 8 bytes"),
        (b"short", "length of 5"),
    ],
)
def test_a_bad_header_is_an_error_before_anything_is_allocated(header, problem):
    comm = cc.NoOpCommunicator()
    comm.send(header, bytes_buffer(bytes(8)), 0, 0)
    with pytest.raises(cc.MismatchError, match=problem):
        cc.recv(comm, 0)
