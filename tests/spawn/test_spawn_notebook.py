"""`spawn` in a real Jupyter kernel."""

import re

import pytest
from leftovers import running_in, wait_until_ready

jupyter = pytest.importorskip("jupyter_client.manager")
pytest.importorskip("ipykernel")

DEFINITIONS = """
import sys, time, collectives as cc
class Answer:
    def __init__(self, value):
        self.value = value
def work(comm):
    print("hello from", comm.rank)
    print("careful", file=sys.stderr)
    return Answer(cc.all_reduce(comm, 21))
def fail(comm):
    return 1 / comm.rank
def sleep(comm):
    print("going to sleep")
    open(f"ready-{comm.rank}", "w").close()
    time.sleep(1000)
"""


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # with it, the kernel captures less than it does for users
    manager = jupyter.KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel(cwd=str(tmp_path))
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        yield manager, client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def run_cell(client, code, on_output=lambda: None):
    """What the cell shows, by stream or as "error"."""
    shown = {"stdout": "", "stderr": "", "error": ""}

    def note(message):
        content = message["content"]
        if message["msg_type"] == "stream":
            shown[content["name"]] += content["text"]
            on_output()
        elif message["msg_type"] == "error":
            shown["error"] = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))

    client.execute_interactive(code, output_hook=note, timeout=120, stop_on_error=False)
    return shown


def test_output_results_errors_and_an_interrupt(kernel, tmp_path):
    manager, client = kernel
    run_cell(client, DEFINITIONS)
    shown = run_cell(client, "print([(type(each) is Answer, each.value) for each in cc.spawn(2, work)])")
    *greetings, last = shown["stdout"].splitlines()
    assert (sorted(greetings), last) == (["hello from 0", "hello from 1"], "[(True, 42), (True, 42)]"), shown
    assert shown["stderr"] == "careful\n" * 2

    error = run_cell(client, "cc.spawn(2, fail)")["error"]
    assert all(text in error for text in ("ZeroDivisionError", "rank 0 of 2", "return 1 / comm.rank")), error

    interrupts = [manager.interrupt_kernel]

    def interrupt():  # output arrives while the cell still runs
        wait_until_ready(tmp_path)
        while interrupts:
            interrupts.pop()()

    assert "KeyboardInterrupt" in run_cell(client, "cc.spawn(2, sleep)", interrupt)["error"]
    assert [process.pid for process in running_in(tmp_path)] == [manager.provisioner.pid]
    assert run_cell(client, "print(cc.spawn(1, lambda comm: comm.size))")["stdout"] == "[1]\n"
