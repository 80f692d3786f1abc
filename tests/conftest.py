def pytest_addoption(parser):
    parser.addoption(
        "--libraries", default="numpy,torch", help="the array libraries that tests/suite runs on"
    )


def pytest_itemcollected(item):
    """pytest-mpi takes the parameter id "mpi" for its marker, and would skip the test."""
    assert getattr(getattr(item, "callspec", None), "id", None) != "mpi", f"{item.nodeid} needs another id"
