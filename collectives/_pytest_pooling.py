"""pytest on several ranks: they pool each outcome and rank 0 reports it, so all agree on when to stop."""

import os
import sys
from collections.abc import Generator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import pytest

import collectives as cc
from collectives.comm._api.base import ECHOES, announce, name_ranks
from collectives.comm._api.group import PROGRESS, Backend, Polled

T = TypeVar("T")


class _Outcome(NamedTuple):
    """One rank's result of a test's setup, call or teardown."""

    kind: str  # pytest's outcome, or "echo" for a failure that may have begun on another rank
    text: str
    xfail: str | None


class Pooling:
    def __init__(self, networks: list[str], timeout: float) -> None:
        self.comm: Backend | None = None  # the running test's
        self._networks, self._timeout = networks, timeout
        self._world: Backend | None = None
        self._parting: Backend | None = None  # for the last barrier, which must match no other
        self._collection_errors: list[str] = []
        self._older_endpoints: list[Polled] | None = None  # than the running test's own

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._collection_errors.append(report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Pooling is for suites that use `comm`; others go on as if this plugin were not there."""
        wanted = any("comm" in getattr(item, "fixturenames", ()) for item in session.items)
        mine = wanted, [item.nodeid for item in session.items], self._collection_errors
        try:
            world = cc.init(self._networks, timeout=None)
            wishes, names, errors = zip(*cc.all_gather_object(world, mine), strict=True)
            if world.backend == "tcp":
                self._parting = world.split(0)
        except cc.DistributedError as error:
            pytest.exit(f"{type(error).__name__}: {error}", pytest.ExitCode.USAGE_ERROR)
        if not any(wishes):
            world.close()
            self._close_parting()
            return
        self._world = world
        terminal: Any = session.config.pluginmanager.get_plugin("terminalreporter")
        if world.rank and terminal:
            terminal._tw._file = open(os.devnull, "w")  # noqa: SIM115 (pytest writes to it until exit)
        if odd := [r for r in range(world.size) if (names[r], len(errors[r])) != (names[0], len(errors[0]))]:
            causes = [f"\nrank {r} says:\n{errors[r][0]}" for r in (0, odd[0]) if errors[r]]
            text = f"{name_ranks(odd)} collected other tests than rank 0, or in another order"
            pytest.exit(text + "".join(causes), pytest.ExitCode.USAGE_ERROR)

    def before_opening(self) -> None:
        """Collective: raise if a rank will not reach the fixture, since its setup has failed or skipped."""
        if self._world:
            words = self._gather(None)
            if absent := [rank for rank, word in enumerate(words) if word is not None]:
                raise cc.PeerLostError(f"{name_ranks(absent)} did not reach the comm fixture", absent)
            self._older_endpoints = list(PROGRESS.endpoints)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if self._older_endpoints is None:
            self._older_endpoints = list(PROGRESS.endpoints)
        yield
        # Ranks that still wait for this one must learn that it is not coming.
        if self.comm and not _has_fixture_on_comm(item):
            self.comm.close()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._world is None:
            return report
        if (
            call.excinfo and self._older_endpoints is not None
        ):  # the other ranks must stop waiting for this one
            for endpoint in list(PROGRESS.endpoints):
                if endpoint not in self._older_endpoints:
                    endpoint.close(f"has left the test after {call.excinfo.typename}")
        if call.when == "teardown":
            self.comm = self._older_endpoints = None

        mine = _outcome(report, call)
        try:
            while None in (outcomes := self._gather(mine, self._timeout if report.failed else None)):
                pass  # some ranks were about to open `comm`, and now report instead
        except (cc.PeerLostError, cc.CollectiveTimeoutError) as error:
            text = f"{item.nodeid}: cannot go on, as the ranks did not all finish this test. {error}"
            if self._world.rank and report.failed:
                announce(self._world.rank, f"{text}\n{mine.text}")
            self._world, item.session.shouldfail = None, text
            self._close_parting()
            report.outcome, report.longrepr = "failed", f"{mine.text}\n{text}"
            vars(report).pop("wasxfail", None)
        else:
            _merge(report, outcomes, item)
        return report

    def _gather(self, word: T, timeout: float | None = None) -> list[T]:
        assert self._world
        cc.barrier(self._world, timeout=timeout)
        return cc.all_gather_object(self._world, word)

    def pytest_unconfigure(self) -> None:
        if self._world:
            self._world.close()
        if self._parting:  # torchrun ends the job at the first bad status, and rank 0 may still be printing
            sys.stdout.flush()
            with suppress(cc.PeerLostError, cc.CollectiveTimeoutError):
                cc.barrier(self._parting, timeout=self._timeout)
            self._close_parting()

    def _close_parting(self) -> None:
        if self._parting:
            self._parting.close()
            self._parting = None


def _has_fixture_on_comm(item: Any) -> bool:
    """Whether a teardown may yet use `comm`."""
    definitions = item._fixtureinfo.name2fixturedefs.values()
    return any("comm" in definition.argnames for overrides in definitions for definition in overrides)


def _outcome(report: pytest.TestReport, call: pytest.CallInfo[None]) -> _Outcome:
    xfail = getattr(report, "wasxfail", None)
    if report.failed:
        # Without an exception, it is a strict xfail that passed here, which says little of the other ranks.
        echo = call.excinfo is None or call.excinfo.errisinstance(ECHOES)
        text = f"{report.longreprtext}\n{report.capstdout}{report.capstderr}".rstrip()
        return _Outcome("echo" if echo else "failed", text, None)
    return _Outcome(report.outcome, report.longrepr[2] if isinstance(report.longrepr, tuple) else "", xfail)


def _merge(report: pytest.TestReport, outcomes: list[_Outcome], item: pytest.Item) -> None:
    """A real failure outranks a skip, which outranks the errors that either causes on other ranks."""
    for kind in ("failed", "skipped", "echo"):
        if ranks := [rank for rank, outcome in enumerate(outcomes) if outcome.kind == kind]:
            break
    else:
        return
    first = outcomes[ranks[0]]
    if kind == "skipped" and len(ranks) == len(outcomes):
        return
    vars(report).pop("wasxfail", None)
    if kind != "skipped":
        report.outcome = "failed"
        report.longrepr = f"failed on {name_ranks(ranks)}; rank {ranks[0]} says:\n{first.text}"
        return
    report.outcome = "skipped"
    reason = f"on {name_ranks(ranks)}: {first.text.removeprefix('Skipped: ')}"
    report.longrepr = (str(item.path), (item.location[1] or 0) + 1, reason)
    if first.xfail is not None:
        report.wasxfail = first.xfail
