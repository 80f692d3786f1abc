"""The same programs on processes, where the fast path runs too, and with real signals."""

import json
from pathlib import Path

import handlers
import programs
import pytest
from support import jobs

EVERY_PROGRAM = [program.__name__ for program in (*programs.PROGRAMS, programs.deferred_receives)]


def assert_holds(intruder, handler, rounds, names, env=None):
    job = Path(__file__).with_name("job.py")
    done = jobs.run(2, job, intruder, handler.__name__, rounds, *names, env=env, timeout=900)
    endings = json.loads(done.stdout.partition("endings")[2])
    assert sum(endings.values()) > 50 and endings.keys() == handler.endings


def test_ctrl_c_at_a_random_moment():
    assert_holds("Timer", handlers.Raises, 30, EVERY_PROGRAM)


@pytest.mark.slow
@pytest.mark.parametrize("handler", handlers.HANDLERS[1:])
def test_other_handlers_at_a_random_moment(handler):
    assert_holds("Timer", handler, 30, EVERY_PROGRAM)


@pytest.mark.slow
@pytest.mark.parametrize("env", [{}, jobs.TCP], ids=["over MPI", "over TCP"])
def test_ctrl_c_without_shared_memory(env):
    assert_holds("Timer", handlers.Raises, 30, EVERY_PROGRAM, env | {"COLLECTIVES_SHARED_MEMORY": "0"})


@pytest.mark.slow
def test_ctrl_c_at_each_line_of_a_send():
    """On the general path, since the fast one has no lines."""
    assert_holds("EachLine", handlers.Raises, 10_000, ["send"], {"COLLECTIVES_FAST_PATH": "0"})


@pytest.mark.slow
def test_ctrl_c_at_each_line_that_the_fast_path_runs():
    assert_holds("EachLine", handlers.Raises, 10_000, ["deferred_receives", "background_collective"])
