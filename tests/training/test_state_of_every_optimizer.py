"""broadcast_state over all of torch's optimizers, in each dtype and memory format that they take."""

import inspect
import itertools

import pytest
from support.states import check_broadcast_state, trained

import collectives as cc

torch = pytest.importorskip("torch")


def every_optimizer():
    for name, kind in vars(torch.optim).items():
        if inspect.isclass(kind) and issubclass(kind, torch.optim.Optimizer) and name != "Optimizer":
            takes = inspect.signature(kind).parameters
            extras = {
                key: value
                for key, value in [("momentum", 0.9), ("amsgrad", True), ("max_iter", 2)]
                if key in takes
            }
            for flavour in ({}, {"foreach": True}, {"fused": True}):
                if flavour.keys() <= takes.keys():
                    yield pytest.param(kind, extras | flavour, id="-".join([name, *flavour]))


DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64]
#: A shape, and the order of its axes in memory.
LAYOUTS = {
    "contiguous": ((3, 4), (0, 1)),
    "transposed": ((3, 4), (1, 0)),
    "channels last": ((2, 3, 2, 2), (0, 2, 3, 1)),
    "channels last, 1 × 1": ((2, 3, 1, 1), (0, 2, 3, 1)),
    "channels last, 3-d": ((2, 3, 2, 1, 2), (0, 2, 3, 4, 1)),
}


@pytest.mark.parametrize(("kind", "options"), list(every_optimizer()))
def test_every_dtype_and_layout(kind, options):
    cases = []
    for dtype, layout in itertools.product(DTYPES, LAYOUTS.values()):
        like = torch.empty_permuted(*layout, dtype=dtype)
        try:
            trained(kind, options, like, 1, 4)
            cases.append(like)
        except (RuntimeError, ValueError):
            pass  # torch itself does not take this combination

    def check(comm):
        for number, like in enumerate(cases):  # the other rank's layout and steps vary
            others = like if number % 3 else torch.empty(like.shape, dtype=like.dtype)
            check_broadcast_state(comm, kind, options, like, others, number % 2)

    assert len(cases) >= 2
    cc.testing.run(2, check)
