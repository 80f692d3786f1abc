"""The errors of communication, and the way their messages name a call and a set of ranks."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from types import FrameType
from typing import TypeVar

from collectives.topology._errors import DistributedError as DistributedError
from collectives.topology._errors import UsageError as UsageError

E = TypeVar("E", bound=BaseException)


class MismatchError(DistributedError):
    """Ranks disagree about a call. Tensors are untouched and the communicator still works."""

    __module__ = "collectives"


class CollectiveTimeoutError(DistributedError, TimeoutError):
    """The deadline passed. `missing_ranks` lists the ranks that never came."""

    __module__ = "collectives"

    def __init__(self, message: str, missing_ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing_ranks = sorted(missing_ranks)


class PeerLostError(DistributedError):
    """A rank that this call needs has died, exited, closed the communicator or given up on it.

    `lost_ranks` lists the ranks whose going caused it.
    """

    __module__ = "collectives"

    def __init__(self, message: str = "", lost_ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.lost_ranks = sorted(lost_ranks)


class BackendUnavailableError(DistributedError):
    """A named back end or device runtime cannot start."""

    __module__ = "collectives"


class LaunchError(DistributedError):
    """A launcher started several processes, but this one cannot join the others."""

    __module__ = "collectives"


#: What one rank's fault causes on the others, from the most telling to the least.
ECHOES = (MismatchError, CollectiveTimeoutError, PeerLostError)


def in_call(call: str, error: E) -> E:
    """Begin the error's message with the name of a call, in place of the name that it was given before."""
    cause = vars(error).setdefault("_without_call", str(error))
    error.args = (f"{call}: {cause}",)
    return error


def named(call: str, error: E) -> E:
    """Give the name of the call to the error of an argument check, which does not know it."""
    unnamed = isinstance(error, UsageError) and "_without_call" not in vars(error)
    return in_call(call, error) if unnamed else error


def is_from_call(error: BaseException, call_id: int) -> bool:
    """Whether the error is that call's own. It belongs to the first call that asks as it passes through."""
    return bool(vars(error).setdefault("_call_id", call_id) == call_id)


def mark_as_outcome(error: BaseException) -> None:
    """Say that the error is the result of a call that has run to its end, as one of unpickling is."""
    vars(error)["_is_outcome"] = True


def is_outcome_of(error: BaseException, call_id: int) -> bool:
    """If so, the communicator is as it should be."""
    return "_is_outcome" in vars(error) and is_from_call(error, call_id)


def has_passed_a_guard(error: BaseException) -> bool:
    """Whether a call has claimed it, and so has dealt with it."""
    return bool(vars(error).get("_call_id"))


def may_be_loss(error: BaseException | None) -> bool:
    """Whether a lost rank can have caused it. NCCL's errors do not say, and torch wraps ours in its own."""
    while isinstance(error, RuntimeError):
        error = error.__cause__
    has_other_cause = isinstance(error, UsageError | MismatchError | CollectiveTimeoutError)
    return isinstance(error, DistributedError) and not has_other_cause


def is_from_signal_handler(error: BaseException) -> bool:
    """A handler shows in the traceback as a function that is installed. One that is a partial or an object,
    or has replaced itself, shows by its argument: the frame that it has interrupted."""
    from signal import getsignal, valid_signals
    from traceback import walk_tb

    installed = {getattr(getsignal(number), "__code__", None) for number in valid_signals()}
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    return any(frame.f_code in installed for frame in frames) or any(map(_was_given_its_caller, frames[1:]))


def _was_given_its_caller(frame: FrameType) -> bool:
    from inspect import getargvalues

    names, rest, _, values = getargvalues(frame)
    packed = values.get(rest) if rest else None
    arguments = [*map(values.get, names), *(packed if isinstance(packed, tuple) else ())]
    return frame.f_back is not None and any(argument is frame.f_back for argument in arguments)


def refuse_reentry(call: str) -> UsageError:
    error = UsageError(
        "called while this thread is inside another call of the package, as from a signal handler or a "
        "destructor. Set a flag there, and make the call from the main loop: see "
        '"Saving a checkpoint on SIGTERM" in docs/errors.md'
    )
    is_from_call(error, 0)  # it is not the interrupted call's
    return in_call(call, error)


def tensor_has_moved() -> DistributedError:
    return DistributedError(
        "a tensor was resized or moved while a background call was using it. Wait for the call first"
    )


def format_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def could_not_start(error: BaseException) -> str:
    """Completes "rank 1 ..." in the other ranks' errors."""
    return f"could not start: {format_error(error)}"


def name_ranks(ranks: Iterable[int]) -> str:
    """Format ranks as "rank 3", "ranks 1, 2" or "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    words: list[str] = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        words += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    return f"rank{'s' * (len(ordered) != 1)} {', '.join(words)}"


def say_of_ranks(ranks: Sequence[int], what: str) -> str:
    """Format "rank 3 was killed" or "ranks 1, 2 were killed". `what` is in the singular."""
    verb, _, rest = what.partition(" ")
    if len(ranks) > 1:
        verb = {"has": "have", "was": "were"}.get(verb, verb)
    return f"{name_ranks(ranks)} {verb} {rest}"
