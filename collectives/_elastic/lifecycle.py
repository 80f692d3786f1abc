"""What the ranks of an elastic job do together: votes, meetings and recovery.

A step ends with a vote, which no rank can see complete before all have finished the step's work. A rank that
sees it complete moves its position on. After a loss, the survivors take the furthest of their positions. So a
step commits on all of them or on none.

The vote also tells whether any rank has news. If so, and at the end of a loop, the ranks meet before they go
on. Each meeting deals with one thing, and they meet until nothing is left.
"""

import logging
import marshal
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from collectives._operations.reductions import all_reduce
from collectives._operations.runner import collective
from collectives._training.state import broadcast_state
from collectives.comm._api.base import (
    Communicator,
    DistributedError,
    MismatchError,
    PeerLostError,
    UsageError,
    in_call,
    may_be_loss,
)
from collectives.comm._api.group import Backend, WorkItem, WorkQueue, group_of
from collectives.comm._api.membership import Change, Membership

from .preemption import Preemption

CALL = "Elastic"

_SIGNAL_SPREAD = 0.25  # seconds in which a SIGTERM that is meant for all ranks reaches them
_NEWCOMER_NEWS = 1.0  # and in which a launcher has decided whether to replace a rank
_LOOK_EVERY = 0.01
_NOT_BEGUN = -1  # the index in a loop whose start is not known yet


class Position(NamedTuple):
    loop: int  # the calls of `steps` are counted from 1
    step: int  # the index of the next one to commit


class State(IntEnum):
    """What a rank's objects hold."""

    NOTHING = 0  # it is a newcomer
    OWN = 1  # it was there at the start, and awaits rank 0's
    FIRST = 2  # it is that rank 0
    SHARED = 3


class Standing(NamedTuple):
    """What a rank says in a meeting."""

    state: int
    is_at_end: bool
    is_leaving: bool
    has_waited_for_signal: bool
    has_applicants: bool
    expects_newcomer: bool
    contact: tuple[str, int] | None


class Lifecycle:
    """Without a `membership`, the ranks never change. A newcomer has the job's `position`."""

    def __init__(
        self,
        comm: Backend,
        membership: Membership | None,
        objects: Sequence[Any],
        min_size: int,
        preemption: Preemption,
        position: tuple[int, int] | None = None,
    ) -> None:
        self.comm, self._membership, self._objects, self._preemption = comm, membership, objects, preemption
        self._min_size = min(min_size, membership.terms.first_size if membership else comm.size)
        self._position = Position(*position or (1, _NOT_BEGUN))
        self._state = State.NOTHING if position else State.OWN if comm.rank else State.FIRST
        self._has_news = True
        self._has_waited_for_signal = self.is_preempted = False
        self._last_loss: Change | None = None
        self._too_few_since: float | None = None
        self._vote = np.zeros(1, np.uint16)

    def share_state(self) -> None:
        while self._state != State.SHARED:
            self._meet(is_at_end=False)

    def begin_loop(self, loop: int, start: int) -> None:
        if self._position.loop < loop or self._position == (loop, _NOT_BEGUN):
            self._position = Position(loop, start)
        if self._membership:
            self._membership.note_failure(False)

    def next_index(self, loop: int, stop: int) -> int | None:
        """That of the step to run next, or None once the loop is over."""
        while self._position.loop == loop and not self.is_preempted:
            is_at_end = self._position.step >= stop
            if not (self._has_news or is_at_end):
                return self._position.step
            self._meet(is_at_end)
        return None

    def end_step(self, error: BaseException | None) -> bool | None:
        """Whether the step has committed. None means that the `error` of its work is no loss, and stands."""
        position = self._position
        if error is None:
            try:
                self._cast_vote()
                return True
            except DistributedError as failure:
                if not self._recover(failure):
                    raise
        elif not self._recover(error):
            if self._membership and not (isinstance(error, SystemExit) and not error.code):
                self._membership.note_failure(True)
            return None
        return self._position > position

    def _cast_vote(self) -> None:
        membership, vote = self._membership, self._vote
        if membership and membership.terms.has_nccl:  # until its work has ended, a loss can still spoil it
            for group in membership.groups():
                group.finish_background_calls()
        vote[0] = self._preemption.is_asked or (membership is not None and membership.has_applicants)
        try:
            all_reduce(self.comm, vote, "max")
        except MismatchError as error:
            error.add_note("The all_reduce of uint16[1] is the vote with which `with step` ends.")
            raise
        self._position = Position(self._position.loop, self._position.step + 1)
        self._has_news = bool(vote[0])

    def _recover(self, error: BaseException) -> bool:
        """False if the error is not of a lost rank's making, or the job cannot go on without one."""
        if not (self._membership and may_be_loss(error)):
            return False
        self._change(self._membership.recover, error)
        return True

    def _change(self, action: Callable[[Any, Any], Change], argument: Any) -> None:
        assert self._membership
        try:
            change = action((*self._position,), argument)
        except DistributedError as error:
            raise in_call(CALL, error) from None
        self.comm, self._position, self._has_news = self._membership.comm, Position(*change.position), True
        self._last_loss = change if change.lost else self._last_loss
        if self.comm.rank == 0:
            arrivals = f"{change.newcomers} new rank(s) came" if change.newcomers else ""
            news = ", and ".join(filter(None, [change.losses, arrivals]))
            text = "collectives: %s. The job has %d rank(s) at step %d"
            logging.getLogger("collectives").warning(text, news, self.comm.size, max(self._position.step, 0))

    # Meetings

    def _meet(self, is_at_end: bool) -> None:
        try:
            everyones = collective(CALL, False, _gather, self.comm, self._position, self._standing(is_at_end))
            states = [each.state for each in everyones]
            if min(states) != State.SHARED and max(states) >= State.FIRST:
                self._transfer_state(states)
                return
        except DistributedError as error:
            if not self._recover(error):
                raise
            return
        if max(states) < State.FIRST:
            raise self._too_few("none of them has the job's state")
        self._settle(everyones)

    def _standing(self, is_at_end: bool) -> Standing:
        membership = self._membership
        return Standing(
            int(self._state),
            is_at_end,
            self._preemption.is_asked,
            self._has_waited_for_signal,
            has_applicants=membership is not None and membership.has_applicants,
            expects_newcomer=self._expects_newcomer(),
            contact=membership.contact if membership else None,
        )

    def _transfer_state(self, states: list[int]) -> None:
        """It goes only to the ranks that lack it. If a newcomer cannot take it, that one leaves."""
        comm, root = self.comm, states.index(max(states))
        takers = [rank for rank, state in enumerate(states) if state != State.SHARED or rank == root]
        among = comm if len(takers) == comm.size else comm.split(0 if comm.rank in takers else None)
        try:
            if among:
                broadcast_state(among, *self._objects, root=takers.index(root))
        except (UsageError, MismatchError) as error:
            if self._state == State.NOTHING:
                assert self._membership
                self._membership.leave()
            if self._state != State.SHARED:
                raise in_call(CALL, error) from None
        if among and among is not comm:
            among.close()
        if self._state == State.NOTHING:
            assert self._membership
            self._membership.report_joined()
        self._state = State.SHARED

    def _settle(self, everyones: list[Standing]) -> None:
        """Deal with the first thing that the meeting has brought up."""
        membership, leaving = self._membership, [each.is_leaving for each in everyones]
        if membership:
            membership.report_contacts([each.contact for each in everyones if each.contact])
        is_at_end = all(each.is_at_end for each in everyones)
        if is_at_end or all(leaving) or (any(leaving) and not membership):
            self._position = Position(self._position.loop + 1, _NOT_BEGUN)
            self.is_preempted = not is_at_end
        elif any(leaving) and not all(each.has_waited_for_signal for each in everyones):
            self._has_waited_for_signal = True
            self._wait_for_signal(_SIGNAL_SPREAD)
        elif membership and leaving[self.comm.rank]:
            membership.report_leaving()
            membership.leave()
            raise SystemExit(0)
        elif membership and (any(leaving) or any(each.has_applicants for each in everyones)):
            self._has_waited_for_signal = False
            self._change(membership.regroup, not any(leaving))
        elif self.comm.size >= self._min_size:
            self._has_news, self._has_waited_for_signal, self._too_few_since = False, False, None
        elif any(each.expects_newcomer for each in everyones):
            self._wait_for_signal(5 * _LOOK_EVERY)
        else:
            raise self._too_few(f"min_size is {self._min_size}. No replacement is on its way")

    def _expects_newcomer(self) -> bool:
        """Whether too few ranks are left, and it is worth waiting for more."""
        if not self._membership or self.comm.size >= self._min_size:
            return False
        now, timeout = self._now(), self._membership.timeout
        self._too_few_since = now if self._too_few_since is None else self._too_few_since
        waited = now - self._too_few_since
        if waited < _NEWCOMER_NEWS:
            return True
        return (timeout is None or waited < timeout) and self._membership.expects_newcomer()

    def _too_few(self, why: str) -> DistributedError:
        loss = self._last_loss
        text = f"{CALL}: {loss.losses + '. ' if loss else ''}{self.comm.size} rank(s) are left, and {why}"
        return PeerLostError(text, loss.lost if loss else ())

    def _now(self) -> float:
        return group_of(self.comm).endpoint.progress.clock()

    def _wait_for_signal(self, seconds: float) -> None:
        until = self._now() + seconds
        while not self._preemption.is_asked and self._now() < until:
            group_of(self.comm).endpoint.transport.pause(_LOOK_EVERY)


def _gather(comm: Communicator, queue: WorkQueue, position: Position, standing: Standing) -> WorkItem:
    def run(piggybacks: list[bytes]) -> list[Standing]:
        return [Standing(*marshal.loads(each)) for each in piggybacks]

    signature = {"the step": f"step {position.step} of loop {position.loop}"}
    return WorkItem(signature, run, marshal.dumps((*standing,)))
