"""How much each rank's gradients count. Every rank states its amount, and all derive one scaling."""

import math
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from collectives.comm._api.base import MismatchError, UsageError, in_call, name_ranks

_AMOUNT = struct.Struct("<Bd?")  # its kind, its value, and whether backward mixes the ranks' gradients
_KINDS = ("neither", "weight=", "count=")
_PLAIN, _WEIGHT, _COUNT = range(3)

AMOUNT_BYTES = _AMOUNT.size
ALREADY_MIXED = "already mixed their gradients in backward. Sum each rank's losses, and pass count="


class Scaling(NamedTuple):
    """Multiply this rank's gradients by `factor`, reduce them with `op`, and divide them by `divisor`."""

    factor: float = 1.0
    op: str = "mean"
    divisor: float = 1.0
    first_rank: int = 0  # with any data
    uneven: bool = False  # whether the ranks have different factors


MEAN = Scaling()


def pack_amount(weight: Any, count: Any, mixed: bool) -> bytes:
    """The start of this rank's note."""
    if count is None:
        kind, value = (_PLAIN, 1) if weight is None else (_WEIGHT, weight)
    elif weight is None:
        kind, value = _COUNT, count
    else:
        raise UsageError("pass weight= for a mean loss or count= for a summed loss, not both")
    try:
        if 0 <= (number := math.fsum((value,))) < math.inf:  # unlike float(), it refuses strings
            return _AMOUNT.pack(kind, number, mixed)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise UsageError(f"{_KINDS[kind][:-1]} must be a finite number of at least 0, not {value!r}")


def is_count(amount: bytes) -> bool:
    return amount[0] == _COUNT


def scaling_of(call: str, piggybacks: Sequence[bytes], rank: int) -> Scaling:
    kind, mine, _ = _AMOUNT.unpack_from(piggybacks[rank])
    if kind != _COUNT and mine and piggybacks.count(piggybacks[rank]) == len(piggybacks):
        return MEAN
    kinds, amounts, mixed = zip(*map(_AMOUNT.unpack_from, piggybacks), strict=True)
    if len(set(kinds)) > 1:
        raise _mismatch(call, kinds)
    total = math.fsum(amounts)
    first = next((peer for peer, amount in enumerate(amounts) if amount), 0)
    if not total:
        return Scaling(factor=0.0)
    if kind == _COUNT and any(mixed):  # a rank that counts nothing still holds part of the others' gradients
        return Scaling(1.0, "mean", total / len(piggybacks), first)
    if kind == _COUNT:
        return Scaling(float(mine > 0), "mean", total / len(piggybacks), first, 0 in amounts)
    if len(set(amounts)) == 1:
        return MEAN
    if any(mixed):
        raise in_call(call, UsageError(f"the ranks' weights differ, but SyncBatchNorm has {ALREADY_MIXED}"))
    return Scaling(mine / total, "sum", 1.0, first, True)


def _mismatch(call: str, kinds: Sequence[int]) -> MismatchError:
    ranks = defaultdict(list)
    for rank, kind in enumerate(kinds):
        ranks[kind].append(rank)
    lines = [f"  {name_ranks(who)}: {_KINDS[kind]}" for kind, who in ranks.items()]
    advice = "A rank with no data passes weight=0 or count=0."
    return MismatchError("\n".join([f"{call}: ranks disagree on weight= and count=.", *lines, advice]))
