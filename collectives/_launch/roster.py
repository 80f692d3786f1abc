"""What one host's ranks have reported, what each one's end means, and what is to be started next.

A rank is *lost* if it ends without meaning to: the job goes on, and the rank may be replaced. One that ends
badly by its own doing *fails* the job. A *member* has joined the job, and a *newcomer* was started after the
job had met. Nothing here reads a clock, a file or a socket.
"""

import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

from collectives._spawn.processes import describe_status
from collectives.comm._api.base import name_ranks
from collectives.comm._api.launcher import Contacts, Event, Setback


@dataclass
class Process:
    number: int
    rank: int
    is_newcomer: bool
    is_replacement: bool
    id: str | None = None  # from when it has joined
    is_meeting: bool = False
    is_leaving: bool = False
    has_left_in_vain: bool = False  # a rank that went on without it was lost
    is_dropped: bool = False
    knows_it_is_dropped: bool = False
    ending_turn: int | None = None  # its place among those that have ended by their own doing
    status: int | None = None

    @property
    def is_outside(self) -> bool:
        return self.is_newcomer and self.id is None

    @property
    def is_cast_out(self) -> bool:
        return self.is_dropped and not self.is_leaving

    @property
    def has_finished(self) -> bool:
        return self.status == 0 and not (self.is_outside or self.is_leaving or self.is_dropped)

    @property
    def has_left(self) -> bool:
        return self.status == 0 and self.is_leaving and not self.has_left_in_vain

    def describe_end(self) -> str:
        return f"rank {self.rank} {describe_status(self.status or 0)}"


class Roster:
    """`contacts` are given if the job is running already. `say` tells the user, and `pass_on` the launchers
    of the other hosts. It is None if there can be none."""

    def __init__(
        self,
        ranks: range,
        restarts: int,
        say: Callable[[str], None],
        pass_on: Callable[[Setback], None] | None = None,
        contacts: Contacts | None = None,
    ) -> None:
        self._restarts, self._say, self._pass_on = restarts, say, pass_on
        self.contacts = contacts or []
        self._has_met = bool(contacts)
        self._processes: list[Process] = []
        self._unstarted = list(ranks)
        self._to_replace: list[int] = []
        self._turns = count()
        self._dropped_ids: set[str] = set()
        self._vacancy = ""  # why the first meeting can never be complete
        self._is_stopping = self._is_called_off = False
        self._failed: list[Process] = []
        self._lost: list[Process] = []
        self._lost_while_stopping: list[Process] = []

    # What happens.

    def hear(self, entry: Mapping[str, Any]) -> None:
        """Take an entry of the journal."""
        if "event" not in entry:
            return
        process = self._processes[entry["process"]]
        match entry["event"]:
            case Event.MEETING:
                process.is_meeting = True
            case Event.JOINED:
                process.id, process.ending_turn, self._has_met = entry["id"], None, True
            case Event.CONTACTS:
                self.contacts = [(host, port) for host, port in entry["addresses"]]
            case Event.DROPPED:
                process.knows_it_is_dropped |= process.id in entry["ids"]
                self._dropped_ids.update(entry["ids"])
            case Event.LEAVING:
                process.is_leaving = True
            case Event.ENDING if process.ending_turn is None:
                process.ending_turn = next(self._turns)
        for each in self._running():
            each.is_dropped = each.id in self._dropped_ids
        self._call_off_if_hopeless()

    def hear_of_other_host(self, setback: Setback) -> None:
        if setback.is_failure and not self._has_met:
            self._call_off(f"on another host, {setback.text}")
        self._vacancy = self._vacancy or f"on another host, {setback.text}"
        self._call_off_if_hopeless()

    def stop(self) -> None:
        """The launcher has been told to stop, and the ranks have been too."""
        self._is_stopping |= not self.has_failed

    def note_end(self, number: int, status: int) -> None:
        process = self._processes[number]
        process.status = status
        is_unmeant = process.is_dropped or (process.id is not None and process.ending_turn is None)
        is_interrupted = status == -signal.SIGINT and process.ending_turn is not None  # as Python ends then
        if status == 0:
            if process.is_leaving and not self._is_stopping:
                self._say(f"rank {process.rank} has left the job, as it was told to")
        elif (status < 0 and not is_interrupted) or is_unmeant:
            self._lose(process)
        elif process.is_outside:
            self._say(f"a newcomer could not join the job: {process.describe_end()}")
        else:
            self._fail(process)

    def _lose(self, process: Process) -> None:
        self._lost.append(process)
        if not (process.is_outside or process.is_leaving):
            for each in self._processes:
                each.has_left_in_vain |= each.is_leaving
        if self._is_stopping and not (process.is_outside or process.is_dropped):
            self._lost_while_stopping.append(process)
        others_go_on = self._goes_on and self.has_member
        self._say(process.describe_end() + ". The other ranks keep running" * others_go_on)
        if self._restarts and self._goes_on:
            self._restarts -= 1
            self._to_replace.append(process.rank)
        else:
            self._leave_vacancy(process, is_failure=False)

    def _fail(self, process: Process) -> None:
        if process.ending_turn is None:
            process.ending_turn = next(self._turns)
        self._say(process.describe_end() + ", so the job has failed" * self._goes_on)
        if not self.has_failed:
            self._leave_vacancy(process, is_failure=True)
        self._failed.append(process)

    def _leave_vacancy(self, process: Process, is_failure: bool) -> None:
        if self._has_met:
            return
        self._vacancy = self._vacancy or process.describe_end()
        if self._pass_on:
            self._pass_on(Setback(process.describe_end(), is_failure))
        if not is_failure:
            self._call_off_if_hopeless()

    def _call_off_if_hopeless(self) -> None:
        if self._vacancy and not self._has_met and any(each.is_meeting for each in self._running()):
            self._call_off(self._vacancy)

    def _call_off(self, cause: str) -> None:
        if not self.has_failed:
            self._is_called_off = True
            self._say(f"the job cannot go on: {cause} before the ranks had met")

    # What is to be done.

    def next_to_start(self) -> Process | None:
        """From this call on, it counts as running."""
        is_replacement = not self._unstarted
        waiting = self._unstarted or self._due_replacements()
        if not (waiting and self._goes_on):
            return None
        process = Process(len(self._processes), waiting.pop(0), self._has_met, is_replacement)
        self._processes.append(process)
        if is_replacement:
            self._say(f"starting a replacement for rank {process.rank}")
        return process

    def _due_replacements(self) -> list[int]:
        return self._to_replace if not self._has_met or (self.contacts and self._may_be_joined) else []

    def _running(self) -> list[Process]:
        return [each for each in self._processes if each.status is None]

    def is_running(self, number: int) -> bool:
        return self._processes[number].status is None

    def cast_out(self) -> list[Process]:
        """Those that the job has dropped, and that still run."""
        return [each for each in self._running() if each.is_cast_out]

    @property
    def _goes_on(self) -> bool:
        return not (self._is_stopping or self.has_failed)

    @property
    def _has_finished(self) -> bool:
        return any(each.has_finished for each in self._processes)

    @property
    def _may_be_joined(self) -> bool:
        """Whether the job may still have members, here or elsewhere."""
        is_here = any(not (each.is_outside or each.is_dropped) for each in self._running())
        return is_here or (self._pass_on is not None and not self._has_finished)

    @property
    def has_failed(self) -> bool:
        return bool(self._failed) or self._is_called_off

    @property
    def has_lost(self) -> bool:
        return bool(self._lost)

    @property
    def has_member(self) -> bool:
        return any(each.id and not (each.is_dropped or each.is_leaving) for each in self._running())

    @property
    def takes_newcomers(self) -> bool:
        return bool(self.contacts) and self._goes_on and self._may_be_joined

    @property
    def expects_newcomer(self) -> bool:
        is_due = bool(self._unstarted or self._to_replace) and self._goes_on
        return is_due or any(each.is_outside for each in self._running())

    @property
    def is_over(self) -> bool:
        """Whether nothing is left to start, and no process that still runs is worth waiting for."""
        if self._goes_on and (self._unstarted or self._due_replacements()):
            return False
        return not any(map(self._is_awaited, self._running()))

    def _is_awaited(self, process: Process) -> bool:
        if process.is_outside:
            return self._may_be_joined
        if process.is_cast_out:  # one that knows it is awake, and has its own error to give
            return process.knows_it_is_dropped and not self._has_finished
        if process.is_replacement and process.id is None and self._has_met:  # it may have missed the meeting
            return not self._has_finished
        return True

    def conclude(self) -> int:
        """The launcher's exit status. The processes that still run are about to be ended."""
        if self._to_replace and self._has_met and not self.contacts:
            self._say(
                f"--restarts did not replace {name_ranks(self._to_replace)}: once the ranks have met, only a "
                "job that runs cc.Elastic takes newcomers"
            )
        if dropped := [each.rank for each in self.cast_out()]:
            self._say(f"the job has dropped {name_ranks(dropped)}, which will now be ended")
        if others := [each.rank for each in self._running() if not each.is_cast_out]:
            self._say(f"ending {name_ranks(others)}")
        self._is_stopping = True
        if self._lost_while_stopping:
            return _shell_status(self._lost_while_stopping[0])
        if self._failed and not self._is_called_off:  # the first to exit may only have heard of the cause
            return _shell_status(min(self._failed, key=lambda each: each.ending_turn or 0))
        if not self._is_called_off and any(each.has_finished or each.has_left for each in self._processes):
            return 0
        lost = [each for each in self._lost if not each.is_outside]
        if ended_badly := lost or [each for each in self._processes if each.status]:
            return _shell_status(ended_badly[-1])
        return int(self._is_called_off or {each.status for each in self._processes} != {0})


def _shell_status(process: Process) -> int:
    status = process.status or 0
    return 128 - status if status < 0 else status
