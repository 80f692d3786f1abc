"""`Elastic` and its steps: what users see. `lifecycle.py` has what the ranks do together."""

import sys
import weakref
from collections.abc import Iterator
from inspect import signature
from itertools import count
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from collectives._compute_threads import cap_compute_threads
from collectives._init import init
from collectives._seats import find_seat
from collectives._training.state import describe_objects
from collectives.comm._api.base import (
    DistributedError,
    UsageError,
    checked_int,
    checked_timeout,
    in_call,
    named,
)
from collectives.comm._api.group import Backend, group_of
from collectives.comm._api.membership import Description, LauncherLink, Membership
from collectives.comm._api.system import usable_cores

from .lifecycle import CALL, Lifecycle
from .preemption import Preemption

if TYPE_CHECKING:
    from .rollback import Rollback

_numbers = count(1)  # a newcomer that is in an earlier part of the script must not join a later one


class Elastic:
    """Starts or joins a job that goes on when it loses a rank, and gives all ranks one state of `objects`.

    Those are models, optimizers, or anything else with `state_dict` and `load_state_dict`. The job ends with
    an error once losses have left fewer than `min_size` ranks. `options` are those of `init`.
    """

    def __init__(self, *objects: Any, min_size: int = 1, **options: Any) -> None:
        try:
            min_size, description = checked_int("min_size", min_size, 1), describe_objects(objects)
        except UsageError as error:
            raise named(CALL, error) from None
        self._preemption = Preemption()
        membership: Membership | None
        link, position, number = LauncherLink.of_this_process(), None, next(_numbers)
        description = {"the Elastic": f"the script's number {number}", **description}
        if link and link.is_newcomer and number == 1:
            membership, position = _join(link, description, options)
            comm = membership.comm
        else:
            comm = init(**options)
            membership = Membership.found(comm, description)
        #: The communicator of the present ranks. It stays the same object when those change.
        self.comm: Backend = membership.following_comm if membership else comm
        if membership:
            weakref.finalize(self, membership.close_door).atexit = False
        self._lifecycle = Lifecycle(comm, membership, objects, min_size, self._preemption, position)
        self._lifecycle.share_state()
        self._rollback: Rollback | None = None
        if membership and "torch" in sys.modules:
            from . import rollback

            self._rollback = rollback.Rollback(objects)
        self._loops = 0

    @property
    def preempted(self) -> bool:
        """Whether SIGTERM has ended the loop on all ranks."""
        return self._lifecycle.is_preempted

    def steps(self, stop: int, *, start: int = 0) -> Iterator["Step"]:
        """The steps of `range(start, stop)`. One that has lost a rank comes again, and a newcomer begins
        with the one that the job has come to."""
        try:
            stop, start = checked_int("stop", stop, 0), checked_int("start", start, 0)
        except UsageError as error:
            raise named("steps", error) from None
        self._loops += 1
        return self._steps(self._loops, start, stop)

    def _steps(self, loop: int, start: int, stop: int) -> Iterator["Step"]:
        lifecycle = self._lifecycle
        lifecycle.begin_loop(loop, start)
        if self._rollback:
            self._rollback.note_layers()
        self._preemption.listen()
        try:
            while (index := lifecycle.next_index(loop, stop)) is not None:
                yield (step := Step(lifecycle, self._rollback, index))
                step.check_ended()
        finally:
            self._preemption.stop_listening()

    def __reduce__(self) -> Any:
        raise UsageError(f"an {CALL} cannot be pickled or copied. Save its objects and `step.index` instead")


class Step:
    """Leaving its `with` block is a vote, after which `committed` is the same on all ranks that are left."""

    __slots__ = ("_committed", "_is_entered", "_lifecycle", "_rollback", "comm", "index")

    def __init__(self, lifecycle: Lifecycle, rollback: "Rollback | None", index: int) -> None:
        self._lifecycle, self._rollback = lifecycle, rollback
        self.index, self.comm = index, lifecycle.comm
        self._is_entered = False
        self._committed: bool | None = None

    @property
    def committed(self) -> bool:
        """If not, leave the parameters alone: the step will come again."""
        self.check_ended()
        return bool(self._committed)

    def check_ended(self) -> None:
        if self._committed is None:
            raise UsageError(
                f"{CALL}: step {self.index} has had no vote. Each step needs one `with step:` block that "
                "ends without an exception, and `step.committed` is known only after it"
            )

    def __enter__(self) -> Self:
        if self._is_entered:
            raise UsageError(f"{CALL}: step {self.index} can be entered only once")
        self._is_entered = True
        if self._rollback:
            self._rollback.save()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self._committed = self._lifecycle.end_step(error)
        if self._committed is False and self._rollback:
            self._rollback.restore()
        return self._committed is not None

    def __repr__(self) -> str:
        return f"<step {self.index} on {self.comm.size} ranks>"


def _join(link: LauncherLink, description: Description, options: dict[str, Any]) -> tuple[Membership, Any]:
    """The job has made the other choices of `options` already."""
    arguments = signature(init).bind(**options)
    arguments.apply_defaults()
    device, timeout, heartbeat = map(arguments.arguments.get, ("device", "timeout", "heartbeat_timeout"))
    try:
        checked_timeout(heartbeat, "heartbeat_timeout")
        device = None if device is None else str(device)
        membership, position = Membership.join(link, description, device, checked_timeout(timeout), heartbeat)
    except DistributedError as error:
        raise in_call(CALL, error) from None
    membership.take_launchers_place(find_seat(None, None, None).launchers_place)
    cap_compute_threads(group_of(membership.comm).ranks.core_share, len(usable_cores()))
    return membership, position
