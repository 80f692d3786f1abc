import pytest
from small_limits import shrink


@pytest.fixture(params=range(3), ids="seed {}".format)
def seed(request, monkeypatch):
    """Runs a test on a few schedules, with short pieces."""
    shrink(monkeypatch)
    return request.param
