"""However the call or its caller ends, no process is left."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from leftovers import eventually, running_in, wait_until_ready
from support import jobs

import collectives as cc

#: Each rank has a child in a session of its own. Rank 1 holds the GIL, and ignores polite signals.
STUBBORN = """
    import ctypes, os, signal, subprocess, threading, time
    import collectives as cc

    def work(comm):
        if comm.rank:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
        subprocess.Popen(["sleep", "1000"], start_new_session=True)
        open(f"ready-{comm.rank}", "w").close()
        (ctypes.PyDLL(None) if comm.rank else time).sleep(1000)

"""
DIRECTLY = "cc.spawn(2, work)"
ON_A_THREAD = "threading.Thread(target=cc.spawn, args=(2, work)).start()"
#: The fork inherits the caller's sockets, and outlives it.
WITH_A_FORK = f"""{ON_A_THREAD}
    while not (os.path.exists("ready-0") and os.path.exists("ready-1")):
        time.sleep(0.01)
    if not os.fork():
        os.chdir("/")
        os.read(0, 1)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize(
    ("call", "send", "number"),
    [
        pytest.param(DIRECTLY, os.killpg, signal.SIGINT, id="ctrl-c"),
        pytest.param(ON_A_THREAD, os.kill, signal.SIGKILL, id="killed, on a thread"),
        pytest.param(DIRECTLY, os.killpg, signal.SIGKILL, id="group killed"),
        pytest.param(DIRECTLY, os.kill, signal.SIGINT, id="caller interrupted", marks=pytest.mark.slow),
        pytest.param(ON_A_THREAD, os.killpg, signal.SIGINT, id="ctrl-c, on a thread", marks=pytest.mark.slow),
        pytest.param(WITH_A_FORK, os.kill, 0, id="killed, with a fork", marks=pytest.mark.slow),
    ],
)
def test_the_callers_end(tmp_path, call, send, number):
    script = jobs.write_script(
        tmp_path, f"{STUBBORN}    signal.signal(2, signal.default_int_handler)\n    {call}"
    )
    with subprocess.Popen(
        [sys.executable, script], cwd=tmp_path, stdin=subprocess.PIPE, process_group=0
    ) as caller:
        try:
            wait_until_ready(tmp_path)
            send(caller.pid, number)
            caller.wait(60)
            has_waited = (call, number) == (DIRECTLY, signal.SIGINT)
            assert eventually(lambda: not running_in(tmp_path), 0 if has_waited else 30)
        finally:
            for process in running_in(tmp_path):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def test_ctrl_c_while_a_rank_is_being_started_leaves_no_zombie(monkeypatch):
    started = []

    class Interrupted(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            started.append(self)
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(subprocess, "Popen", Interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            cc.spawn(2, print)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert [psutil.pid_exists(each.pid) for each in started] == [False]


def test_a_ranks_orphans_end_with_a_call_that_succeeds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cc.spawn(1, lambda _: subprocess.call("sleep 1000 &", shell=True, start_new_session=True)) == [0]
    assert running_in(tmp_path) == []


def test_ranks_that_end_well_finish_their_threads(tmp_path):
    def work(comm):
        import threading

        threading.Thread(target=lambda: (time.sleep(0.3), (tmp_path / "saved").touch())).start()

    cc.spawn(1, work)
    assert (tmp_path / "saved").exists()
