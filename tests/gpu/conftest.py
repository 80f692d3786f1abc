import pytest

_FIGURES = pytest.StashKey[dict]()


@pytest.fixture(scope="session")
def figures(pytestconfig):
    """Texts by their titles, which are shown at the end of the run."""
    return pytestconfig.stash.setdefault(_FIGURES, {})


def pytest_terminal_summary(terminalreporter, config):
    for title, text in config.stash.get(_FIGURES, {}).items():
        terminalreporter.section(title)
        terminalreporter.line(text.rstrip())
