"""Random calls against NumPy. Every rank draws the same ones from the seed."""

import numpy as np
import pytest
from support.values import ALGORITHMS, DTYPES, assert_same, ops_for, random, reduced

import collectives as cc


def random_view(lib, array, rng):
    """A tensor equal to `array`, inside a larger one with gaps and its axes in a random order."""
    steps = rng.integers(1, 3, array.ndim)
    index = tuple(slice(None, None, int(step)) for step in steps)
    base = np.zeros(np.multiply(array.shape, steps), array.dtype)
    base[index] = array
    first, second = map(int, rng.integers(array.ndim, size=2))
    return lib.tensor(base.swapaxes(first, second)).swapaxes(first, second)[index]


@pytest.mark.parametrize("seed", range(3))
def test_random_calls(comm, lib, seed):
    shared, own = np.random.default_rng(seed), np.random.default_rng([seed, comm.rank])
    for case in range(25):
        dtype = DTYPES[shared.integers(len(DTYPES))]
        op = str(shared.choice(ops_for(dtype)))
        algorithm = ALGORITHMS[shared.integers(len(ALGORITHMS))]
        shape = (int(2 ** shared.uniform(0, 15)) - 1, *map(int, shared.integers(1, 4, shared.integers(3))))
        root = int(shared.integers(comm.size))
        inputs = [random(rank, shape, dtype, case, exact=True) for rank in range(comm.size)]
        want = reduced(inputs, op)

        x = random_view(lib, inputs[comm.rank], own)
        part = cc.reduce_scatter(comm, x, op, algorithm=algorithm)
        assert_same(lib.numpy(part), np.array_split(want, comm.size)[comm.rank])
        assert_same(lib.numpy(cc.all_gather(comm, part, algorithm=algorithm)), want)
        assert_same(lib.numpy(cc.all_reduce(comm, x, op, algorithm=algorithm)), want)
        y = random_view(lib, inputs[comm.rank], own)
        assert_same(lib.numpy(cc.broadcast(comm, y, root, algorithm=algorithm)), inputs[root])
