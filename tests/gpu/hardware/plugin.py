"""A rank's side of a job. Each rank runs a pytest of its own, and logs every report as it comes."""

import faulthandler
import json
import os
import sys
import time
from pathlib import Path

import psutil
import pytest

import collectives as cc

from .kits import KITS

CHECK_SECONDS = 60


def pytest_addoption(parser):
    parser.addoption("--kit", choices=KITS)
    parser.addoption("--without", action="append", default=[], help="a package to treat as not installed")
    parser.addoption("--logs", type=Path, help="the folder for each rank's reports")


def pytest_configure(config):
    sys.modules.update(dict.fromkeys(config.option.without))
    config.addinivalue_line("markers", "ruins_cuda: the process can use no GPU afterwards")
    KITS[config.option.kit].load()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    faulthandler.dump_traceback_later(CHECK_SECONDS, exit=True, file=sys.__stderr__)
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    text = report.longrepr[2].removeprefix("Skipped: ") if report.skipped else report.longreprtext
    with open(item.config.option.logs / os.environ["RANK"], "a") as log:
        print(json.dumps([item.name, report.when, report.outcome, text]), file=log)
    if report.failed and (report.when != "call" or _a_rank_has_gone()):
        item.session.shouldstop = "CUDA or a peer may be lost, so the other checks need new processes"
    return report


def _a_rank_has_gone():
    time.sleep(0.2)  # for the launcher to notice
    return len(psutil.Process().parent().children()) < int(os.environ["WORLD_SIZE"])


@pytest.fixture
def start():
    """Starts a communicator as a user would. A lone process has to ask for NCCL."""
    return lambda: cc.init(["nccl", "tcp"] if os.environ["WORLD_SIZE"] == "1" else "auto", timeout=30)


@pytest.fixture
def comm(start):
    with start() as comm:
        yield comm


@pytest.fixture
def kit(request, comm):
    kit = KITS[request.config.option.kit](comm)
    yield kit
    if not request.node.get_closest_marker("ruins_cuda"):
        kit.synchronize()
