"""The `comm` fixture: no-op in plain pytest, and a launcher's ranks with `--all-ranks` or `--with-mpi`."""

from collections.abc import Generator, Iterator
from typing import Any

import pytest

import collectives as cc
from collectives._pytest_pooling import Pooling
from collectives.comm._api.group import Backend
from collectives.comm._api.system import launchers

_POOLING = "collectives-pooling"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--all-ranks", action="store_true", help="give the comm fixture all the job's ranks")
    parser.addini("collectives_timeout", "seconds that the comm fixture waits for other ranks", default="60")
    parser.addini("collectives_backend", "the comm fixture's back end on all ranks", default="")


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(parser: pytest.Parser) -> Generator[None, None, None]:
    yield
    if not hasattr(parser.parse_known_args([]), "with_mpi"):  # pytest-mpi has it, and so may a conftest.py
        parser.addoption("--with-mpi", action="store_true", help="the same as --all-ranks")


def _on_all_ranks(config: pytest.Config) -> bool:
    return any(config.getoption(name, False) for name in ("all_ranks", "with_mpi", "only_mpi"))


def _timeout(config: pytest.Config) -> float:
    text = config.getini("collectives_timeout")
    try:
        return float(text)
    except ValueError:
        raise pytest.UsageError(f"collectives_timeout must be a number of seconds, not {text!r}") from None


def _networks(config: pytest.Config) -> list[str]:
    """The back ends, in order of preference, over which the ranks meet."""
    backend, launcher = config.getini("collectives_backend"), launchers.detect()
    if backend in ("mpi", "tcp"):
        return [backend]
    if launcher:
        return launcher.networks
    if launchers.has_meeting_point() and launchers.number("WORLD_SIZE") == 1:  # torchrun with one process
        return ["tcp"]
    return ["mpi", *["tcp"] * config.getoption("all_ranks")]


def _backend(config: pytest.Config) -> str | list[str]:
    backend: str = config.getini("collectives_backend")
    launcher = launchers.detect()
    if _on_all_ranks(config) or backend == "noop":
        return backend or _networks(config)
    if launcher and launcher.started_several:
        option, remedy = "--all-ranks", "Add it"
        if launcher.starts_mpi:
            option, remedy = "--with-mpi", f"Run `mpirun -n {launcher.size or 'N'} pytest --with-mpi`"
        pytest.exit(
            f"{launcher.describe()}, but without {option} the comm fixture is rank 0 of 1 in each. "
            f"{remedy}, or add `-o collectives_backend=noop` if each process is meant to be alone",
            pytest.ExitCode.USAGE_ERROR,
        )
    if launcher:
        launchers.warn_if_not_alone()
    return "noop"


class _MarkersWithoutMPI:
    """Takes the place of pytest-mpi's hooks, which start MPI to ask its size and to print its version."""

    def __init__(self, original: Any, size: int) -> None:
        self._original, self._size = original, size

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        self._original.pytest_collection_modifyitems(config, items)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        for mark in item.iter_markers("mpi"):
            if (least := mark.kwargs.get("min_size") or 0) > self._size:
                pytest.skip(f"it needs {least} ranks, and the job has {self._size}")


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    timeout, launcher, plugins = _timeout(config), launchers.detect(), config.pluginmanager
    if not _on_all_ranks(config):
        return
    networks = _networks(config)
    if launcher and launcher.size != 1:
        plugins.register(Pooling(networks, timeout), _POOLING)
    if "mpi" not in networks:
        for plugin in plugins.get_plugins():
            if (type(plugin).__module__, type(plugin).__name__) == ("pytest_mpi", "MPIPlugin"):
                plugins.unregister(plugin)
                plugins.register(_MarkersWithoutMPI(plugin, (launcher and launcher.size) or 1))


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
