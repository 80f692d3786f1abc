"""The suite that every back end runs.

A test takes `comm`, and `lib` if it is for every array library. In plain pytest it runs on the no-op
communicator and on 2 to 4 threads. Under a launcher, `pytest --all-ranks` runs it on the job's ranks;
test_real_ranks.py starts those jobs. A module's `SLOW_THREADS` are counts that are marked slow.
"""

import inspect

import pytest
from support.libraries import LIBRARIES
from support.paths import on_real_ranks

import collectives as cc


def pytest_generate_tests(metafunc):
    if "lib" in metafunc.fixturenames:
        names = metafunc.config.getoption("--libraries").split(",")
        metafunc.parametrize("lib", [LIBRARIES[name] for name in names], ids=names)
    if not on_real_ranks(metafunc.config):
        slow = getattr(metafunc.module, "SLOW_THREADS", ())
        counts = [pytest.param(count, marks=[pytest.mark.slow] * (count in slow)) for count in (0, 2, 3, 4)]
        metafunc.parametrize("threads", counts, ids=["noop", "2", "3", "4"])


@pytest.fixture(autouse=True)
def threads():
    return 0


def pytest_pyfunc_call(pyfuncitem):
    threads = pyfuncitem.funcargs.get("threads")
    if not threads:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    cc.testing.run(threads, lambda comm: pyfuncitem.obj(**arguments | {"comm": comm}), timeout=60)
    return True
