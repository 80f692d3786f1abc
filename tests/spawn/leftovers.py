"""Finds the processes that a test has started, wherever they have gone since: they share its folder."""

import os
import time

import psutil


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return met


def running_in(folder):
    found = psutil.process_iter(["cwd"])
    return [each for each in found if each.info["cwd"] == str(folder) and each.pid != os.getpid()]


def wait_until_ready(folder, ranks=2):
    assert eventually(lambda: len(list(folder.glob("ready-*"))) == ranks)
