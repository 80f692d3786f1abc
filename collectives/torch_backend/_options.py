"""What follows the tensors in a call of a process group's method."""

from datetime import timedelta
from numbers import Integral
from typing import Any, NamedTuple

from torch.distributed import ReduceOp


class Options(NamedTuple):
    op: Any = ReduceOp.SUM
    root: Any = 0
    timeout: timedelta | None = None
    async_op: bool = True


def read_options(*values: Any, opts: Any = None, **named: Any) -> Options:
    """torch passes one of its options objects. Its short forms pass the op, root and timeout themselves."""
    for value in values:
        if hasattr(value, "timeout"):
            opts = value
        elif isinstance(value, timedelta):
            named["timeout"] = value
        elif value is not None:
            named["root" if isinstance(value, Integral) else "op"] = value
    if opts is None:
        return Options(**named)
    op, root = getattr(opts, "reduceOp", ReduceOp.SUM), getattr(opts, "rootRank", 0)
    return Options(op, root, opts.timeout, getattr(opts, "asyncOp", True))
