"""Catches a communicator's method being called as if it were the operation of the same name.

The methods move flat buffers for the layer above. People who come from mpi4py call them with tensors.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

from collectives.comm._base.buffer import Buffer
from collectives.comm._base.errors import UsageError, in_call

F = TypeVar("F", bound=Callable[..., Any])


def _is_buffer(value: object) -> bool:
    return isinstance(value, Buffer)


def _are_transfers(value: Any) -> bool:
    if not isinstance(value, Sequence):
        return False
    try:
        return all(isinstance(buffer, Buffer) for _, buffer in value)
    except (TypeError, ValueError):  # the items are not pairs
        return False


# For each method: the call that was meant, and the parameters that give a mistake away.
_METHODS: dict[str, tuple[str, dict[str, Callable[[Any], bool]]]] = {
    "all_reduce": ("cc.all_reduce(comm, x, op)", {"source": _is_buffer}),
    "broadcast": ("cc.broadcast(comm, x, root)", {"buffer": _is_buffer}),
    "reduce_scatter": ("cc.reduce_scatter(comm, x, op)", {"source": _is_buffer}),
    "all_gather": ("cc.all_gather(comm, x)", {"source": _is_buffer}),
    "exchange": (
        "cc.all_to_all(comm, x) or cc.send_recv(comm, x, dest, source)",
        {"sends": _are_transfers, "recvs": _are_transfers},
    ),
    "send": ("cc.send(comm, x, dest, tag)", {"data": _is_buffer}),
    "recv": ("cc.recv(comm, source, tag)", {"accept": callable}),
}


def buffers_only(method: F) -> F:
    """Raise UsageError for such a call, before anything is sent or the communicator's state changes."""
    name = method.__name__
    meant, tests = _METHODS[name]
    parameters = method.__code__.co_varnames
    checks = [(parameter, parameters.index(parameter), test) for parameter, test in tests.items()]

    @wraps(method)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for parameter, place, test in checks:
            if not test(args[place] if place < len(args) else kwargs.get(parameter)):
                problem = f"comm.{name} is the back end's interface, and moves flat buffers"
                raise in_call(name, UsageError(f"{problem}. For tensors, call {meant}"))
        return method(*args, **kwargs)

    return cast(F, checked)
