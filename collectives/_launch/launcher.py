"""Starts one host's ranks, watches them, and ends them."""

import secrets
import signal
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from math import inf
from time import monotonic, sleep
from typing import NamedTuple

from collectives._spawn.environment import job_variables, rank_variables
from collectives._spawn.processes import Processes, fill_standard_descriptors
from collectives.comm._api.base import LaunchError
from collectives.comm._api.launcher import (
    INQUIRY_SECONDS,
    Desk,
    Hosts,
    Journal,
    LauncherLink,
    LauncherMeeting,
    Placement,
    reserved_port,
    secret,
)
from collectives.comm._api.seats import LOOPBACK, SECRET

from .output import Output
from .records import Records
from .roster import Process, Roster
from .signals import Signals

#: The seconds that ranks get to end by themselves, after a failure or Ctrl-C.
GRACE = 5.0
_LOOK_EVERY = 0.05  # seconds. An exit is seen at once, but nothing tells of a new entry in the journal
_EXIT_SECONDS = 1.0  # the job may drop a dead rank before its keeper has told of the death


class Options(NamedTuple):
    command: Sequence[str]
    local_size: int
    restarts: int
    has_prefix: bool
    hosts: Hosts | None


def launch(options: Options) -> int:
    """The exit status."""
    with ExitStack() as outer:
        fill_standard_descriptors(outer)
        output, may_linger = Output(), False
        try:
            with ExitStack() as resources:
                launcher = _Launcher(options, output, resources)
                status = launcher.run()
                may_linger = not launcher.signals.first  # for a pager, say
        except OSError as error:
            raise LaunchError(f"cannot start the ranks: {error}") from error
        finally:
            output.finish(None if may_linger else GRACE)
    return status


class _Launcher:
    def __init__(self, options: Options, output: Output, resources: ExitStack) -> None:
        self._options, self._output = options, output
        self._meeting: LauncherMeeting | None = None
        placement = self._find_placement(resources)
        self._first_rank = placement.first_rank
        self._variables = job_variables(placement.size, options.local_size, placement.master)
        if self._desk.key != secret():
            self._variables[SECRET] = self._desk.key.decode()
        if options.has_prefix:
            self._variables.setdefault("PYTHONUNBUFFERED", "1")

        self._journal = resources.enter_context(closing(Journal()))
        ranks = range(placement.first_rank, placement.first_rank + options.local_size)
        pass_on = self._meeting.pass_on if self._meeting else None
        roster = Roster(ranks, options.restarts, output.say, pass_on, placement.contacts)
        self._records = Records(self._journal, roster)
        resources.enter_context(self._desk.answering(self._records, placement.first_desk))

        self.signals = Signals(resources)
        self._is_stopping, self._deadline = False, inf
        self._dropped_at: dict[int, float] = {}

    def _find_placement(self, resources: ExitStack) -> Placement:
        hosts, local_size = self._options.hosts, self._options.local_size
        if hosts:
            self._desk = Desk(secret(), resources)
            self._meeting = LauncherMeeting(self._desk, hosts, local_size, self._output.say)
            return self._meeting.meet()
        self._desk = Desk(secret() or secrets.token_hex().encode(), resources)
        self._desk.listen(LOOPBACK)
        return Placement(0, local_size, resources.enter_context(reserved_port(LOOPBACK)))

    def run(self) -> int:
        with Processes() as self._processes:
            while True:
                self._pass_on_signal()
                with self._records.roster() as roster:
                    self._update(roster)
                    is_cut_short = self.signals.has_second or monotonic() > self._deadline
                    if roster.is_over or is_cut_short:
                        status, has_lost = self._conclude(roster), roster.has_lost
                        break
                    process = roster.next_to_start()
                if process:
                    self._start(process)
                self._processes.wait(0 if process else _LOOK_EVERY)
        if self._meeting and has_lost:
            self._stay_for_inquiries()
        return status

    def _conclude(self, roster: Roster) -> int:
        is_unfinished = not (roster.is_over or roster.has_failed)
        status, number = roster.conclude(), self.signals.first
        # A rank's KeyboardInterrupt can give the status 1, like any other exception.
        is_interrupted = number == signal.SIGINT and status == 1
        return 128 + number if number and (is_unfinished or is_interrupted) else status

    def _pass_on_signal(self) -> None:
        if self._is_stopping or not (number := self.signals.first):
            return
        self._is_stopping = True
        with self._records.roster() as roster:
            roster.stop()
        self._processes.send_signal(number, self.signals.has_reached_group())
        if number == signal.SIGINT:
            self._end_soon()
        else:
            self._output.say("got SIGTERM, and waits for the ranks to end. A second signal ends them at once")

    def _end_soon(self) -> None:
        self._deadline = min(self._deadline, monotonic() + GRACE)

    def _update(self, roster: Roster) -> None:
        if self.signals.first:  # it may have come since the last look, and be why a rank has ended
            roster.stop()
        for number in list(self._processes.statuses):
            if roster.is_running(number):
                roster.note_end(number, self._processes.statuses[number])
        while self._meeting and self._meeting.setbacks:
            roster.hear_of_other_host(self._meeting.setbacks.popleft())
        if roster.has_failed:
            self._end_soon()
        for process in roster.cast_out():
            if monotonic() > self._dropped_at.setdefault(process.number, monotonic()) + _EXIT_SECONDS:
                self._dropped_at[process.number] = inf
                self._output.say(f"the job has dropped rank {process.rank}, which still runs")

    def _start(self, process: Process) -> None:
        link = LauncherLink(self._journal.address, self._desk.address, process.number, process.is_newcomer)
        variables = self._variables | rank_variables(process.rank, process.rank - self._first_rank)
        with self._output.prefixed(process.rank) if self._options.has_prefix else nullcontext(()) as outputs:
            self._processes.start(
                process.number, self._options.command, variables | link.as_variable(), outputs=outputs
            )

    def _stay_for_inquiries(self) -> None:
        """Ranks of other hosts may yet ask whether the lost ones are dead."""
        deadline = monotonic() + INQUIRY_SECONDS
        while monotonic() < deadline and not self.signals.has_second:
            sleep(_LOOK_EVERY)
