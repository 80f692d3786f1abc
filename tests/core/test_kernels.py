"""The C kernels of every vector width, bit for bit against the NumPy fold and the promised arithmetic."""

import numpy as np
import pytest
from support.values import DTYPES, NARROW, ops_for, reduced

from collectives import ReduceOp
from collectives.comm import _core as core
from collectives.comm._base.dtypes import dtype_named
from collectives.comm._base.reduce import reduce_into, reduce_with_numpy


@pytest.fixture(params=["portable", "avx2", "avx512"], autouse=True)
def width(request):
    usual = core.kernels()
    try:
        assert core.kernels(request.param) == request.param
    except ValueError as error:
        pytest.skip(str(error))
    yield
    core.kernels(usual)


def bits(array):
    """NaNs differ in sign and payload between CPUs, so all count as one."""
    if array.dtype.kind == "c":
        array = array.view(array.real.dtype)
    with np.errstate(invalid="ignore"):
        return np.where(array != array, 1, array.view(f"u{array.itemsize}")), array != array


def check(inputs, op):
    dtype, divisor = dtype_named(inputs[0].dtype.name), len(inputs) if op == "mean" else 1
    ours, numpys = inputs[0].copy(), np.empty_like(inputs[0])
    reduce_into(ours, [ours, *inputs[1:]], dtype, ReduceOp(op), divisor)
    reduce_with_numpy(numpys, inputs, dtype, ReduceOp(op), divisor)
    with np.errstate(invalid="ignore"):
        want = bits(reduced(inputs, op))
    np.testing.assert_array_equal(bits(ours), want)
    np.testing.assert_array_equal(bits(numpys), want)


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_bits(dtype):
    rng, itemsize = np.random.default_rng(0), np.dtype(dtype).itemsize
    for op in ops_for(dtype):
        for ranks, length in [(1, 9), (2, 0), (2, 1), (2, 127), (3, 4099), (5, 129)]:
            raw = rng.integers(0, 2 if dtype == "bool" else 256, (ranks, length * itemsize + 1), np.uint8)
            check([row[1:].view(dtype) for row in raw], op)  # odd addresses too


@pytest.mark.parametrize("dtype", NARROW)
def test_every_narrow_value(dtype):
    itemsize = np.dtype(dtype).itemsize
    values = np.arange(1 << 8 * itemsize).astype(f"u{itemsize}").view(dtype)
    rng = np.random.default_rng(1)
    if itemsize == 1:
        pairs = [[np.repeat(values, 256), np.tile(values, 256)]]
    else:
        pairs = [[values, np.roll(values, shift)] for shift in (0, 1, 700, 1 << 15)]
    for pair in pairs:
        for op in ops_for(dtype):
            check(pair, op)
            check([*pair, rng.permutation(pair[0])], op)


def test_a_fold_stays_inside_its_output():
    memory = np.arange(300, dtype=np.int16)
    reduce_into(memory[3:200], [np.ones(197, np.int16)] * 2, dtype_named("int16"), ReduceOp.SUM)
    assert memory.tolist() == [0, 1, 2] + [2] * 197 + list(range(200, 300))
