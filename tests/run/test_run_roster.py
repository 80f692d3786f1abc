"""What each ending means, without any process."""

import pytest

from collectives._launch.roster import Roster
from collectives.comm._api.launcher import Event, Setback

KILLED = -9
DOOR = [("127.0.0.1", 1)]


class Host:
    def __init__(self, size=3, restarts=0, has_others=False, contacts=None):
        self.notes, self.passed_on = [], []
        pass_on = self.passed_on.append if has_others else None
        self.roster = Roster(range(size), restarts, self.notes.append, pass_on, contacts)
        self.first = self.start()

    def start(self):
        return [(each.number, each.rank, each.is_newcomer) for each in iter(self.roster.next_to_start, None)]

    def report(self, process, event, **details):
        self.roster.hear({"event": event.value, "process": process, **details})

    def join(self, *processes, is_elastic=True):
        for process in processes or range(len(self.first)):
            self.report(process, Event.JOINED, id=f"id-{process}")
            if is_elastic:
                self.report(process, Event.CONTACTS, addresses=[list(each) for each in DOOR])
        return self

    def end(self, status, *processes):
        for process in processes:
            self.roster.note_end(process, status)

    def exit(self, status, *processes):
        for process in processes:
            self.report(process, Event.ENDING)
            self.end(status, process)

    def status(self):
        assert self.roster.is_over
        return self.roster.conclude()

    def has_said(self, words):
        return any(words in note for note in self.notes)


@pytest.mark.parametrize("status", [KILLED, 5])
def test_a_lost_rank_leaves_the_others_running(status):
    host = Host().join()
    host.end(status, 1)
    assert not (host.roster.is_over or host.roster.has_failed or host.start())
    host.exit(0, 0, 2)
    assert host.status() == 0


def test_with_no_rank_left_the_status_is_the_last_ones_and_nothing_is_replaced():
    host = Host(2, restarts=5).join()
    host.end(KILLED, 0)
    host.end(-11, 1)
    assert (host.start(), host.status()) == ([], 139)


def test_replacements_are_newcomers_until_the_restarts_run_out():
    host = Host(restarts=2).join()
    host.end(KILLED, 1)
    assert host.roster.expects_newcomer and host.start() == [(3, 1, True)]
    host.end(KILLED, 3)
    assert host.start() == [(4, 1, True)] and host.roster.expects_newcomer
    host.join(4)
    host.end(KILLED, 0)
    assert not (host.start() or host.roster.expects_newcomer)


def test_a_replacement_takes_a_seat_at_the_first_meeting():
    host = Host(restarts=1)
    host.report(0, Event.MEETING)
    host.end(KILLED, 2)
    assert host.start() == [(3, 2, False)] and not host.roster.has_failed


def test_a_replacement_is_held_until_the_job_takes_newcomers():
    host = Host(restarts=1).join(is_elastic=False)
    host.end(KILLED, 2)
    assert host.start() == [] and host.roster.expects_newcomer
    host.join(0)
    assert host.start() == [(3, 2, True)]


def test_restarts_that_were_of_no_use_are_mentioned():
    host = Host(2, restarts=1).join(is_elastic=False)
    host.end(KILLED, 1)
    host.exit(0, 0)
    assert host.status() == 0 and host.has_said("--restarts did not replace rank 1")


def test_an_empty_seat_ends_the_job_only_once_a_rank_waits_for_it():
    host = Host(2, has_others=True)
    host.end(KILLED, 1)
    assert not host.roster.has_failed and [each.is_failure for each in host.passed_on] == [False]
    host.report(0, Event.MEETING)
    assert host.roster.has_failed and host.has_said("before the ranks had met")
    assert host.roster.conclude() == 137


@pytest.mark.parametrize("is_failure", [False, True])
@pytest.mark.parametrize("has_met", [False, True])
def test_another_hosts_setback_matters_only_before_the_ranks_have_met(has_met, is_failure):
    host = Host(has_others=True)
    if has_met:
        host.join()
    host.roster.hear_of_other_host(Setback("rank 7 is gone", is_failure))
    assert host.roster.has_failed == (is_failure and not has_met)
    host.report(0, Event.MEETING)
    assert host.roster.has_failed == (not has_met)


def test_a_newcomer_that_cannot_join_changes_nothing():
    host = Host(2, restarts=3).join()
    host.end(KILLED, 1)
    host.start()
    host.exit(1, 2)
    assert not (host.start() or host.roster.expects_newcomer) and host.has_said("could not join")
    host.exit(0, 0)
    assert host.status() == 0


def test_a_late_launcher_waits_for_its_newcomers_and_fails_if_none_joins():
    host = Host(1, has_others=True, contacts=DOOR)
    assert host.first == [(0, 0, True)] and not host.roster.is_over
    host.exit(4, 0)
    assert host.status() == 4


def test_a_host_without_members_replaces_its_rank_if_there_are_other_hosts():
    host = Host(1, restarts=1, has_others=True).join()
    host.end(KILLED, 0)
    assert host.start() == [(1, 0, True)] and not (host.roster.is_over or host.roster.has_member)


def test_the_rank_that_began_to_end_first_gives_the_status():
    host = Host(restarts=1).join()
    host.report(1, Event.ENDING)
    host.exit(1, 0)
    host.end(3, 1)
    host.end(KILLED, 2)
    assert (host.start(), host.status()) == ([], 3)


@pytest.mark.parametrize("has_others", [False, True])
def test_neither_a_dropped_rank_nor_a_newcomer_is_awaited_at_the_end(has_others):
    host = Host(restarts=1, has_others=has_others).join()
    host.end(KILLED, 2)
    host.start()
    host.report(0, Event.DROPPED, ids=["id-1"])
    assert [each.rank for each in host.roster.cast_out()] == [1]
    host.exit(0, 0)
    assert host.status() == 0 and host.has_said("dropped rank 1") and host.has_said("ending rank 2")


def test_a_rank_that_has_withdrawn_is_awaited_and_its_error_is_a_loss():
    host = Host(1, has_others=True).join()
    host.report(0, Event.DROPPED, ids=["id-0"])
    assert not host.roster.is_over
    host.exit(1, 0)
    assert not host.roster.has_failed and host.status() == 1


@pytest.mark.parametrize(("is_loss_later", "status"), [(False, 0), (True, 137)])
def test_a_rank_that_left_counts_only_if_none_was_lost_after_it(is_loss_later, status):
    host = Host(2).join()
    if not is_loss_later:
        host.end(KILLED, 0)
    host.report(1, Event.LEAVING)
    if is_loss_later:
        host.end(KILLED, 0)
    host.exit(0, 1)
    assert host.status() == status and host.has_said("rank 1 has left")


def test_after_a_signal_nothing_is_replaced_and_every_rank_must_end_well():
    host = Host(2, restarts=1).join()
    host.roster.stop()
    host.end(-15, 1)
    assert not (host.start() or host.roster.expects_newcomer)
    host.exit(0, 0)
    assert host.status() == 143


def test_a_newcomer_that_the_signal_kills_does_not_count():
    host = Host(2, restarts=1).join()
    host.end(KILLED, 1)
    host.start()
    host.roster.stop()
    host.end(-15, 2)
    host.exit(0, 0)
    assert host.status() == 0
