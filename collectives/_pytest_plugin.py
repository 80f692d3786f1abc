"""The `comm` fixture: no-op in plain pytest, and the job's ranks under `mpirun -n 4 pytest --with-mpi`."""

from collections.abc import Generator, Iterator

import pytest

import collectives as cc
from collectives._pytest_pooling import Pooling, network
from collectives.comm._api.group import Backend
from collectives.comm._api.system import launchers

_POOLING = "collectives-pooling"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--all-ranks", action="store_true", help="give the comm fixture all the job's ranks")
    parser.addini("collectives_timeout", "seconds that the comm fixture waits for other ranks", default="60")
    parser.addini("collectives_backend", "the comm fixture's back end under --with-mpi", default="")


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(parser: pytest.Parser) -> Generator[None, None, None]:
    yield
    if not hasattr(parser.parse_known_args([]), "with_mpi"):  # pytest-mpi has it, and so may a conftest.py
        parser.addoption("--with-mpi", action="store_true", help="give the comm fixture all MPI ranks")


def _with_mpi(config: pytest.Config) -> bool:
    return any(config.getoption(name, False) for name in ("all_ranks", "with_mpi", "only_mpi"))


def _timeout(config: pytest.Config) -> float:
    text = config.getini("collectives_timeout")
    try:
        return float(text)
    except ValueError:
        raise pytest.UsageError(f"collectives_timeout must be a number of seconds, not {text!r}") from None


def _backend(config: pytest.Config) -> str:
    backend: str = config.getini("collectives_backend")
    launcher = launchers.detect()
    if _with_mpi(config) or backend == "noop":
        return backend or network()
    if launcher and launcher.started_several:
        pytest.exit(
            f"{launcher.describe()}, but without --with-mpi the comm fixture is rank 0 of 1 in each. "
            f"Run `mpirun -n {launcher.size or 'N'} pytest --with-mpi`, or add `-o collectives_backend=noop` "
            "if each process is meant to be alone",
            pytest.ExitCode.USAGE_ERROR,
        )
    if launcher:
        launchers.warn_if_not_alone()
    return "noop"


def pytest_configure(config: pytest.Config) -> None:
    timeout, launcher = _timeout(config), launchers.detect()
    if _with_mpi(config) and launcher and launcher.size != 1:
        config.pluginmanager.register(Pooling(timeout), _POOLING)


@pytest.fixture
def comm(request: pytest.FixtureRequest) -> Iterator[Backend]:
    """A communicator of this test's own."""
    config = request.config
    pooling = config.pluginmanager.get_plugin(_POOLING)
    if isinstance(pooling, Pooling):
        pooling.before_opening()
    with cc.init(_backend(config), timeout=_timeout(config)) as opened:
        if isinstance(pooling, Pooling):
            pooling.comm = opened
        yield opened
