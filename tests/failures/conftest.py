from concurrent.futures import ThreadPoolExecutor

import pytest

_AT_ONCE = 5


@pytest.fixture(scope="module")
def _playing(request, tmp_path_factory):
    """Starts the scenes of all this module's selected tests."""
    scenes = [
        item.callspec.params["ran"]
        for item in request.session.items
        if item.path == request.path and "ran" in item.fixturenames
        if not any(mark.args[0] for mark in item.iter_markers("skipif"))
    ]
    pool = ThreadPoolExecutor(_AT_ONCE)
    yield {scene: pool.submit(scene.play, tmp_path_factory.mktemp("job")) for scene in dict.fromkeys(scenes)}
    pool.shutdown(cancel_futures=True)


@pytest.fixture
def ran(request, _playing):
    return _playing[request.param].result()
