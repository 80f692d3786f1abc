"""Puts the C fast path in front of a public function, and writes its recipes.

The fast path has no rules of its own about what a call may be. When it meets a new kind of call, it has the
function's usual checks judge that. If they pass, the recipe is what the work item says of the call.
"""

from collections.abc import Callable
from functools import lru_cache, update_wrapper
from typing import Any, TypeVar, cast

import numpy as np

from collectives._arrays import wrap
from collectives.comm._api.base import (
    HAVE_CORE,
    OP_CODES,
    DistributedError,
    core,
    is_from_signal_handler,
)
from collectives.comm._api.group import COUNTS, DTYPE, SHAPE, Backend, WorkItem, fingerprint_of, queue_of

from . import device_recipes, scalars
from .header import ON_HOST, Header

F = TypeVar("F", bound=Callable[..., Any])
Fields = dict[str, Any]  # of a `core.Recipe`
Check = Callable[..., WorkItem | Fields | None]

DECLINED: Any = object()  # what Python's ways onto the fast path return if the call must take the general one


def with_fast_path(function: F, check: Check) -> F:
    """For a public function. `check(comm, queue, ...)` takes those of its parameters that the fast path can
    serve, by the same names. For a collective it is what prepares the work item."""
    function.__module__ = "collectives"
    return _behind_fast_path(function, function.__name__, check, {})


def fast_path_of(call: str, check: Check, **fields: Any) -> Callable[[F], F]:
    """For a private function that stands for the public `call`, and adds `fields` to its recipes. Its body
    runs if the fast path declines, and tells the caller to take the general path."""
    return lambda function: _behind_fast_path(function, call, check, fields)


def _behind_fast_path(function: F, name: str, check: Check, extra: Fields) -> F:
    if not HAVE_CORE:
        return function
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    checked = check.__code__.co_varnames[2 : check.__code__.co_argcount]

    def prepare(*values: Any) -> Any:
        given = dict(zip(parameters, values, strict=True))
        return check(values[0], queue_of(values[0]), *(given[parameter] for parameter in checked))

    def judge(*values: Any) -> Any:
        given = dict(zip(parameters, values, strict=True))
        if given.get("differentiable", False) is not False:
            return None
        try:
            verdict = prepare(*values)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            return NotImplemented
        if isinstance(verdict, WorkItem):
            del verdict.run  # as after running it: it may refer to the item, and so keep the tensors alive
            verdict = _collective_fields(name, verdict, given, extra)
        return None if verdict is None else core.Recipe(**verdict, **extra)

    entry = core.FastFunction(function, name, parameters, defaults, code.co_argcount, judge, prepare, Backend)
    return cast(F, update_wrapper(entry, function))


def _collective_fields(call: str, item: WorkItem, given: dict[str, Any], extra: Fields) -> Fields | None:
    pattern, fields = item.pattern, Fields()
    x, rank, size = given.get("x"), given["comm"].rank, given["comm"].size
    if pattern is None:
        return None
    signature = {
        subject: value for subject, value in item.signature.items() if subject not in (SHAPE, COUNTS)
    }
    if pattern.in_place and scalars.is_scalar(x):
        carrier = scalars.carrier_for(x, pattern.op, size)
        if carrier is None:
            return None
        signature["the type"] = repr(type(x))
        pattern = pattern._replace(dtype=carrier.dtype)
        fields = {"carrier": carrier.dtype.numpy, "largest_integer": carrier.largest_integer}
        fields |= {"number_type": carrier.python_type} if carrier.python_type else {}
    elif pattern.sender is not None and not pattern.in_place:
        like = np.frombuffer(x, np.uint8) if isinstance(x, bytes) else x  # a pickle
        fields = (
            {"header": Header.without_shape(wrap(like))}
            if pattern.sender == rank
            else {"prototype": prototype}
        )
        if given.get("out") is not None:  # no rank then looks at the root's header
            signature[DTYPE] = str(pattern.dtype)
    if queue_of(given["comm"]).device:
        on_device = device_recipes.recipe_for(call, x, pattern, size, extra.get("keeps_version", False))
        fields |= {"on_device": on_device} if on_device else {}
    numbers = {
        "sender": pattern.sender,
        "receiver": pattern.receiver,
        "dtype": pattern.dtype and pattern.dtype.carrier.id,
        "op": pattern.op and OP_CODES[pattern.op],
    }
    return {
        "fingerprint": int.from_bytes(fingerprint_of(call, signature)),
        "is_cut": pattern.is_cut,
        "in_place": pattern.in_place,
        "for_engines": pattern,
        **{field: number for field, number in numbers.items() if number is not None},
        **fields,
    }


@lru_cache(maxsize=256)
def prototype(header: bytes) -> Any:
    """A tensor of the library and dtype that a header names, or the error for why there can be none."""
    try:
        described = Header.unpack(header)
        is_for_c = described.device_kind == ON_HOST and not described.is_parcel
        return described.allocate(None).source if is_for_c else None
    except DistributedError as error:
        return DistributedError(f"scatter: {error}")
