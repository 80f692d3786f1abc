import pytest


@pytest.fixture(autouse=True)
def _without_mpi(monkeypatch):
    monkeypatch.setenv("MPI4PY_LIBMPI", "no-such-library")
