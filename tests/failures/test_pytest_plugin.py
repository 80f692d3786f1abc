"""The `comm` fixture, in a user's own test suite."""

import atexit
import re
import socket
from importlib.util import find_spec

import pytest
from scenes import scene
from support import jobs

SUITE = """
    import os
    import pytest
    import collectives as cc

    RANK = int(next(filter(None, map(os.getenv, ["PMI_RANK", "OMPI_COMM_WORLD_RANK", "RANK"])), 0))

    @pytest.fixture
    def early():
        assert RANK != 1, "early cause"

    @pytest.fixture
    def late(comm):
        yield
        assert cc.all_reduce(comm, 1) == comm.size

    def test_first(comm):
        assert (comm.rank, comm.size) == (RANK, int(os.environ["SIZE"]))

    def test_fails_on_one(comm):
        assert comm.rank != 1, "plain cause"
        cc.barrier(comm)

    def test_fails_with_others_on_a_split(comm):
        sub = comm.split(0)
        assert comm.rank != 2, "split cause"
        cc.barrier(sub)

    def test_fails_without_the_fixture():
        own = cc.init()
        assert own.rank != 1, "own cause"
        cc.barrier(own)

    def test_returns_early(comm):
        if comm.rank != 1:
            cc.barrier(comm)

    def test_setup_fails_on_one(early, comm):
        cc.barrier(comm)

    def test_skips_on_one(comm):
        if comm.rank == 1:
            pytest.skip("no such device")
        cc.barrier(comm)

    @pytest.mark.skipif(RANK == 2, reason="marked")
    def test_marked_on_one(comm):
        cc.barrier(comm)

    @pytest.mark.xfail(strict=True)
    def test_expected_on_one(comm):
        assert comm.rank != comm.size - 1

    def test_teardown_communicates(late):
        pass

    def test_last(comm):
        assert cc.all_gather_object(comm, RANK) == list(range(comm.size))
"""
PYTEST = ("-m", "pytest", "-v", "-rs", "--color=no", "-p", "no:cacheprovider", "-p", "no:hypothesispytest")
WITHOUT_PYTEST_MPI = ("-p", "no:pytest_mpi")


def suite(ranks, *options, tests=SUITE, conftest="", env=None, before=()):
    files = {"test_user.py": tests, "conftest.py": conftest, "pytest.ini": "[pytest]"}
    env = {"SIZE": str(ranks or 1), **(env or {})}
    return scene("", ranks, command=(*before, *PYTEST, *options), files=files, env=env)


def verdicts(ran):
    return dict(re.findall(r"^test_user.py::test_(\w+) ([A-Z]+)", ran.stdout, re.MULTILINE))


@suite(None, conftest="import sys; sys.modules['mpi4py'] = None")
def test_plain_pytest_gives_no_op_and_needs_no_mpi(ran):
    ran.ended_well()
    assert "10 passed, 1 xfailed" in ran.stdout


def check_pooled(ran):
    assert verdicts(ran) == {
        "first": "PASSED",
        "fails_on_one": "FAILED",
        "fails_with_others_on_a_split": "FAILED",
        "fails_without_the_fixture": "FAILED",
        "returns_early": "FAILED",
        "setup_fails_on_one": "ERROR",
        "skips_on_one": "SKIPPED",
        "marked_on_one": "SKIPPED",
        "expected_on_one": "XFAIL",
        "teardown_communicates": "PASSED",
        "last": "PASSED",
    }, repr(ran)
    assert ran.status == 1
    for phrase in [
        *(f"AssertionError: {which} cause" for which in ("plain", "split", "own", "early")),
        "failed on rank 2; rank 2 says",
        "rank 1 has closed the communicator",
        "on rank 1: no such device",
        "on rank 2: marked",
        "4 failed, 3 passed, 2 skipped, 1 xfailed, 1 error",
    ]:
        assert phrase in ran.stdout, repr(ran)
    assert ran.stdout.count(" passed") == 1


NO_DEADLINE = ("-o", "collectives_timeout=10000")


@suite(3, "--with-mpi", *NO_DEADLINE)
def test_one_ranks_outcome_is_reported_once_and_hangs_nobody(ran):
    check_pooled(ran)


@suite(3, "--with-mpi", *NO_DEADLINE, *WITHOUT_PYTEST_MPI)
def test_the_same_without_pytest_mpi(ran):
    check_pooled(ran)


@suite(3, "--all-ranks", *NO_DEADLINE, env=jobs.TCP)
def test_the_same_without_mpi(ran):
    check_pooled(ran)


NO_MPI = {"MPI4PY_LIBMPI": "no-such-library"}
TORCHRUN = ("-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
RESERVED = socket.socket()  # rank 0 can listen on its port, and no other job is given it
RESERVED.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
RESERVED.bind(("127.0.0.1", 0))
atexit.register(RESERVED.close)
SLOW_REPORT = """
    import os, time
    def pytest_terminal_summary():
        time.sleep(2 * (os.environ["RANK"] == "0"))
"""


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
@suite(
    None,
    "--with-mpi",
    *NO_DEADLINE,
    conftest=SLOW_REPORT,
    env=NO_MPI | {"SIZE": "3"},
    before=(*TORCHRUN, "--local-addr=127.0.0.1", "--nproc-per-node=3"),
)
def test_under_torchrun_the_job_lasts_until_rank_0_has_reported(ran):
    check_pooled(ran)


MARKED = """
    import pytest
    @pytest.mark.mpi(min_size=2)
    def test_fits(comm): assert (comm.backend, comm.size) == ("tcp", 2)
    @pytest.mark.mpi(min_size=3)
    def test_too_few(comm): pass
    @pytest.mark.mpi_skip
    def test_alone_only(comm): pass
"""


@suite(2, "--with-mpi", tests=MARKED, env=jobs.TCP)
def test_pytest_mpis_markers_work_without_mpi(ran):
    ran.ended_well()
    assert verdicts(ran) == {"fits": "PASSED", "too_few": "SKIPPED", "alone_only": "SKIPPED"}


@suite(
    2,
    "--with-mpi",
    "-o",
    "collectives_backend=tcp",
    tests=MARKED,
    env=NO_MPI | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(RESERVED.getsockname()[1])},
)
def test_the_ranks_pool_over_the_fixtures_back_end(ran):
    ran.ended_well()
    assert ran.stdout.count("1 passed, 2 skipped") == 1


@suite(
    2,
    "--with-mpi",
    "-x",
    *WITHOUT_PYTEST_MPI,
    conftest="def pytest_addoption(parser): parser.addoption('--with-mpi', action='store_true')",
)
def test_all_ranks_stop_together_and_a_conftest_may_own_the_option(ran):
    assert verdicts(ran) == {"first": "PASSED", "fails_on_one": "FAILED"}, repr(ran)
    assert ran.status == 1


@suite(2, "--with-mpi", tests=SUITE + "\n    assert RANK != 1, 'import cause'")
def test_a_module_that_fails_to_import_on_one_rank_stops_the_run(ran):
    ran.ended_badly()
    assert "rank 1 collected other tests" in ran.stdout + ran.stderr
    assert "import cause" in ran.stdout + ran.stderr


STUCK = """
    import time, pytest, collectives as cc
    def test_stuck(comm):
        if comm.rank == {}:
            {}
        cc.barrier(comm)
    def test_next(comm):
        pass
"""


@suite(2, "--with-mpi", "-o", "collectives_timeout=2", tests=STUCK.format(0, "time.sleep(10_000)"))
def test_a_rank_that_never_finishes_a_test_ends_the_run(ran):
    ran.ended_badly("test_stuck: cannot go on", "rank 0 did not arrive")


@suite(2, "--with-mpi", *NO_DEADLINE, tests=STUCK.format(1, "pytest.exit('enough')"))
def test_a_rank_that_quits_ends_the_run(ran):
    ran.ended_badly()
    assert "INTERNALERROR" not in ran.stdout + ran.stderr


ONE_TEST = "def test_size(comm): assert comm.size == 1"


@suite(2, tests=ONE_TEST)
def test_the_fixture_refuses_a_launcher_without_the_option(ran):
    ran.ended_badly()
    assert "Run `mpirun -n 2 pytest --with-mpi`" in ran.stdout + ran.stderr
    assert "passed" not in ran.stdout


@suite(2, tests=ONE_TEST, env=jobs.TCP)
def test_without_mpi_the_refusal_names_the_other_option(ran):
    ran.ended_badly()
    assert "without --all-ranks" in ran.stdout + ran.stderr


@suite(None, "--all-ranks", tests=ONE_TEST, env=NO_MPI)
def test_all_ranks_may_be_one_process_without_mpi(ran):
    ran.ended_well()


@suite(2, "--all-ranks", *NO_DEADLINE, tests=STUCK.format(1, "pytest.exit('enough')"), env=jobs.TCP)
def test_a_rank_that_quits_ends_a_run_without_mpi(ran):
    ran.ended_badly()
    assert "INTERNALERROR" not in ran.stdout + ran.stderr


@suite(2, "-o", "collectives_backend=noop", tests=ONE_TEST)
def test_each_process_may_be_alone_on_purpose(ran):
    ran.ended_well()
    assert ran.stdout.count("1 passed") == 2


@suite(2, tests="import pytest\n@pytest.fixture\ndef comm(): return 1\ndef test_own(comm): assert comm == 1")
def test_a_suite_with_its_own_comm_fixture_is_left_alone(ran):
    ran.ended_well()
    assert ran.stdout.count("1 passed") == 2
