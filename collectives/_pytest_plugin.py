"""The `comm` fixture: no-op in plain pytest, and the job's ranks under `mpirun -n 4 pytest --with-mpi`.

Under MPI, the ranks pool each test's outcome and rank 0 reports it, so all agree on when to stop.
"""

import os
from collections.abc import Generator, Iterator
from typing import Any

import pytest

import collectives as cc
from collectives.comm._backend import Backend
from collectives.comm._errors import name_ranks

_ECHOES = (cc.PeerLostError, cc.CollectiveTimeoutError, cc.MismatchError)  # faults that begin elsewhere


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("collectives_timeout", "seconds that the comm fixture waits for other ranks", default="60")
    parser.addini("collectives_backend", "the comm fixture's back end under --with-mpi", default="mpi")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, parser: pytest.Parser) -> None:
    if not early_config.pluginmanager.has_plugin("pytest_mpi"):
        parser.addoption("--with-mpi", action="store_true", help="give the comm fixture all MPI ranks")


def _open(config: pytest.Config) -> Backend:
    backend = config.getini("collectives_backend") if config.getoption("--with-mpi") else "noop"
    return cc.init(backend, timeout=float(config.getini("collectives_timeout")))


@pytest.fixture
def comm(request: pytest.FixtureRequest) -> Iterator[Backend]:
    """A communicator of this test's own."""
    with _open(request.config) as opened:
        request.node.stash[_COMM] = opened
        yield opened


_COMM = pytest.StashKey[Backend]()


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    """Pooling starts with the first test that uses `comm`; suites without one are left alone."""
    if session.config.getoption("--with-mpi"):
        session.config.pluginmanager.register(_Pooling(), "collectives-pooling")


class _Pooling:
    _world: Backend | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not any("comm" in getattr(item, "fixturenames", ()) for item in session.items):
            return
        self._world = world = cc.init("mpi", timeout=None)
        terminal: Any = session.config.pluginmanager.get_plugin("terminalreporter")
        if world.rank and terminal:
            terminal._tw._file = open(os.devnull, "w")  # noqa: SIM115 (pytest writes to it until exit)
        collected = cc.all_gather_object(world, [item.nodeid for item in session.items])
        if odd := [rank for rank, names in enumerate(collected) if names != collected[0]]:
            pytest.exit(f"{name_ranks(odd)} collected other tests than rank 0, or in another order", 4)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._world is None:
            return report
        if _COMM in item.stash and (call.when == "call" or not report.passed):
            item.stash[_COMM].close()  # ranks that still wait for this one learn that it is not coming
        echo = call.excinfo is not None and call.excinfo.errisinstance(_ECHOES)
        outcomes = cc.all_gather_object(self._world, (report.outcome, echo, _portable(report)))
        failed = [rank for rank, (outcome, _, _) in enumerate(outcomes) if outcome == "failed"]
        skipped = [rank for rank, (outcome, _, _) in enumerate(outcomes) if outcome == "skipped"]
        causes = [rank for rank in failed if not outcomes[rank][1]]
        if causes or (failed and not skipped):
            shown = (causes or failed)[0]
            report.outcome = "failed"
            report.longrepr = (
                f"failed on {name_ranks(causes or failed)}; rank {shown} says:\n{outcomes[shown][2]}"
            )
            vars(report).pop("wasxfail", None)
        elif skipped and not report.skipped:
            report.outcome = "skipped"
            report.longrepr = (str(item.path), 0, f"skipped on {name_ranks(skipped)}")
        return report

    def pytest_unconfigure(self) -> None:
        if self._world:
            self._world.close()


def _portable(report: pytest.TestReport) -> str:
    return f"{report.longreprtext}\n{report.capstdout}{report.capstderr}".rstrip() if report.failed else ""
