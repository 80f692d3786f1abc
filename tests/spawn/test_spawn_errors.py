"""The one error that the caller gets."""

import os
import signal
import sys
import threading
import time

import pytest
from leftovers import running_in
from support import jobs

import collectives as cc
from collectives._spawn.failure import Failure


def test_the_cause_is_raised_with_its_rank_and_traceback():
    class OwnError(Exception):
        pass

    def work(comm):
        if comm.rank == 1:
            comm.close()  # so that the others fail first
            time.sleep(0.1)
            raise OwnError("the cause")
        cc.barrier(comm)

    with pytest.raises(OwnError) as raised:
        cc.spawn(3, work)
    rank, traceback = raised.value.__notes__
    assert (str(raised.value), rank) == ("the cause", "(raised on rank 1 of 3)")
    assert __file__ in traceback and 'raise OwnError("the cause")' in traceback


def test_a_later_error_of_another_rank_is_noted():
    def work(comm):
        try:
            return cc.barrier(comm) if comm.rank == 0 else {}["first"]
        except cc.PeerLostError:
            raise ValueError("second") from None

    with pytest.raises(KeyError, match=r"rank 0 failed too, with ValueError: second"):
        cc.spawn(2, work)


@pytest.mark.parametrize(
    ("end", "text"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 1 was killed by signal 9 (SIGKILL"),
        (lambda: os._exit(0), "rank 1 exited with status 0 before fn had returned"),
        (lambda: sys.exit(3), "rank 1 called sys.exit(3)"),
        (lambda: __import__("atexit").register(os._exit, 4), "rank 1 exited with status 4 after"),
    ],
    ids=["killed", "os._exit", "sys.exit", "at exit"],
)
def test_a_rank_that_dies_is_named(end, text):
    with pytest.raises(cc.PeerLostError) as raised:
        cc.spawn(2, lambda comm: end() if comm.rank else cc.recv(comm, 1))
    assert text in str(raised.value) and raised.value.lost_ranks == [1]


def test_a_stopped_rank_is_named_and_ended_though_the_others_catch_its_loss(tmp_path, monkeypatch):
    def work(comm):
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(cc.PeerLostError):
            cc.barrier(comm)

    monkeypatch.chdir(tmp_path)
    with pytest.raises(cc.PeerLostError, match="spawn: rank 1 was silent") as raised:
        cc.spawn(2, work, heartbeat_timeout=2)
    assert raised.value.lost_ranks == [1] and not running_in(tmp_path)


def test_a_rank_that_sleeps_is_named_by_the_timeout_and_ended(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(cc.CollectiveTimeoutError) as raised:
        cc.spawn(2, lambda comm: time.sleep(10_000) if comm.rank else cc.barrier(comm, timeout=0.2))
    assert raised.value.missing_ranks == [1] and running_in(tmp_path) == []


def test_a_background_call_that_nobody_waits_for_fails_the_job():
    def work(comm):
        cc.all_reduce(comm, 1.0, ["sum", "max"][comm.rank], async_op=True)

    with pytest.raises(cc.MismatchError):
        cc.spawn(2, work)


class TwoArgumentsError(Exception):
    def __init__(self, code, text):
        super().__init__(f"{code}: {text}")
        self.code = code


class RewordingError(Exception):
    def __init__(self, code):
        super().__init__(f"code {code}")
        self.code = code


class LockedError(Exception):
    def __init__(self, code):
        super().__init__(threading.Lock())
        self.code, self.lock = code, threading.Lock()


@pytest.mark.parametrize("error", [TwoArgumentsError(5, "text"), RewordingError(5), LockedError(5)])
def test_errors_that_pickle_would_lose_or_garble_keep_their_class(error):
    rebuilt = Failure.of(error, ()).rebuild(())
    assert (type(rebuilt), str(rebuilt), rebuilt.code) == (type(error), str(error), 5)


def test_an_error_whose_class_only_the_rank_has(tmp_path):
    (tmp_path / "ranks_own.py").write_text("class HiddenError(Exception): pass")

    def work(comm):
        sys.path.append(str(tmp_path))
        raise __import__("ranks_own").HiddenError("the cause")

    with pytest.raises(cc.DistributedError, match=r"cannot be loaded here\. HiddenError: the cause"):
        cc.spawn(1, work)


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


@pytest.mark.parametrize(
    ("arguments", "options", "text"),
    [
        ((0, print), {}, "n must be an integer from 1"),
        ((print, 2), {}, "n must be an integer"),
        ((2, "work"), {}, "fn must be a function"),
        ((2, print), {"rate": 1}, "rate is not one of its options.*functools.partial"),
        ((2, print), {"rank": 1}, "rank is not one of its options"),
        ((2, print), {"backend": "noop"}, "backend must be"),
        ((1, print), {"timeout": "soon"}, "timeout must be seconds"),
        ((2, print, threading.Lock()), {}, "an argument cannot be pickled.*lock"),
        ((1, print, Unloadable()), {}, "cannot unpickle fn or an argument.*no number"),
        ((1, lambda _: threading.Lock()), {}, "result of fn cannot be pickled.*lock"),
        ((1, lambda _: Unloadable()), {}, "result of rank 0 cannot be unpickled.*no number"),
    ],
)
def test_bad_input_is_named(arguments, options, text):
    with pytest.raises(cc.UsageError, match=text):
        cc.spawn(*arguments, **options)


def test_a_module_that_spawns_when_imported_does_not_do_so_without_end(tmp_path):
    source = """
        import os, collectives as cc
        def work(comm): pass
        os.environ["DEPTH"] = os.getenv("DEPTH", "") + "I"
        assert len(os.environ["DEPTH"]) < 4
        cc.spawn(1, work)
    """
    jobs.write_script(tmp_path, source, "eager.py")
    done = jobs.run(None, "-c", "import eager", cwd=tmp_path, check=False)
    assert "called while a rank imported the module" in done.stderr


def test_running_out_of_descriptors_ends_the_ranks_that_have_started(tmp_path):
    source = """
        import resource, collectives as cc
        resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))
        cc.spawn(16, print)
    """
    done = jobs.run(None, jobs.write_script(tmp_path, source), cwd=tmp_path, check=False)
    assert "LaunchError: spawn: cannot start 16 processes" in done.stderr and running_in(tmp_path) == []
