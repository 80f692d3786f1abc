"""Runs tests/suite on real ranks, in each configuration that changes the code path."""

import re

import pytest
from support import jobs

SMALL_PIECES = {"COLLECTIVES_SLOT_BYTES": "4096", "COLLECTIVES_SEGMENT_BYTES": "65536"}
NUMPY_ONLY = ["--libraries=numpy", "--ignore-glob=*training*"]
CONFIGURATIONS = {
    "1 rank": (1, {}, NUMPY_ONLY),
    "2 ranks": (2, {}, []),
    "3 ranks, small pieces": (3, SMALL_PIECES, []),
    "4 ranks": (4, {}, NUMPY_ONLY),
    "no single copy": (3, SMALL_PIECES | {"COLLECTIVES_SINGLE_COPY": "0"}, NUMPY_ONLY),
    "fast path off": (2, {"COLLECTIVES_FAST_PATH": "0"}, NUMPY_ONLY),
    "fast path on one rank": (3, {}, ["-p", "support.fast_on_one_rank", *NUMPY_ONLY]),
    "no C core": (3, {}, ["-p", "support.no_core", *NUMPY_ONLY]),
    "3 ranks on 2 hosts": (3, jobs.TWO_HOSTS | SMALL_PIECES, NUMPY_ONLY),
    "2 hosts, fast path on one rank": (2, jobs.TWO_HOSTS, ["-p", "support.fast_on_one_rank", *NUMPY_ONLY]),
    "4 ranks on 2 hosts": (4, jobs.TWO_HOSTS, []),
    "tcp, 2 ranks": (2, jobs.TCP, []),
    "tcp, 3 ranks on 2 hosts": (3, jobs.TCP | jobs.TWO_HOSTS | SMALL_PIECES, NUMPY_ONLY),
}
QUICK = {"2 ranks", "tcp, 3 ranks on 2 hosts"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in CONFIGURATIONS]
)
def test_the_suite(name):
    ranks, env, options = CONFIGURATIONS[name]
    if "hosts" in name and "tcp" not in name and jobs.VENDOR != "mpich":
        pytest.skip("only MPICH can pretend to have two hosts")
    arguments = ["-m", "pytest", "tests/suite", "--all-ranks", "-q", "-p", "no:cacheprovider", *options]
    done = jobs.run(ranks, *arguments, env=env, cwd=jobs.ROOT, timeout=900)
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 150
