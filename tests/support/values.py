"""Test data with a different value in each position and on each rank, and the right answers for it."""

import ml_dtypes  # noqa: F401 (gives NumPy the names of its dtypes)
import numpy as np

NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (64, 32, 16, 8)]
COMPLEX = ["complex64", "complex128"]
DTYPES = ["float64", "float32", *NARROW, *INTEGERS, "bool", *COMPLEX]
OPS = ["sum", "prod", "min", "max", "mean"]
ALGORITHMS = [None, "ring", "tree", "all_to_all", "native"]


def ops_for(dtype):
    if dtype == "bool":
        return ["min", "max"]
    return ["sum", "prod", "mean"] if dtype in COMPLEX else OPS[:4] if dtype in INTEGERS else OPS


def counting(rank, shape, dtype="float64"):
    """Whole numbers, all distinct, whose sums over a few ranks are exact."""
    return (np.arange(np.prod(shape, dtype=int)) * 8 + rank + 1).reshape(shape).astype(dtype)


def random(rank, shape, dtype, seed=0, exact=False):
    """With `exact`, floats are small whole numbers, so that the order of combining cannot matter."""
    rng = np.random.default_rng([seed, rank])
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        low, high = (max(limits.min, -3), 3) if exact else (limits.min, limits.max)
        return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))
    real, imaginary = (
        rng.choice([-3, -2, -1, 1, 2, 3], shape) if exact else rng.normal(size=shape) for _ in "ri"
    )
    return np.asarray(
        real + 1j * imaginary if dtype in COMPLEX else real, np.complex128 if dtype in COMPLEX else float
    ).astype(dtype)


def reduced(arrays, op):
    """The promised arithmetic: in rank order, with narrow floats in float32 and one rounding."""
    dtype = arrays[0].dtype
    total, *rest = (np.array(a, np.float32 if dtype.name in NARROW else dtype, ndmin=1) for a in arrays)
    with np.errstate(all="ignore"):
        for array in rest:
            if op == "prod" and dtype.kind == "c":
                a, b, c, d = total.real, total.imag, array.real, array.imag
                total.real, total.imag = a * c - b * d, a * d + b * c
            else:
                total = {"prod": np.multiply, "min": np.minimum, "max": np.maximum}.get(op, np.add)(
                    total, array
                )
        if op == "mean":
            total = (total.view(total.real.dtype) / len(arrays)).view(total.dtype)
        return total.astype(dtype).reshape(arrays[0].shape)


def assert_same(got, want):
    """Equal in dtype, shape and value, where NaN equals NaN."""
    want = np.asarray(want)
    assert (got.dtype.name, got.shape) == (want.dtype.name, want.shape)
    if got.dtype.name in NARROW:
        got, want = got.astype(np.float32), want.astype(np.float32)
    np.testing.assert_array_equal(got, want)
