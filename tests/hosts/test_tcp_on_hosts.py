"""The TCP back end between virtual hosts, which have networks of their own that a test may change."""

import re
import textwrap

import pytest
from support import jobs

TWO_BY_TWO = ("--tcp", "--hosts", 2, "--ranks-per-host", 2, "--rate", 10_000)
PRELUDE = """\
import os, subprocess, sys, time
import numpy as np
import collectives as cc
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
def ip(words):
    subprocess.run(["ip", *words.split()], check=True)
"""


@pytest.fixture
def run(on_hosts, tmp_path):
    def run(layout, source):
        return on_hosts(layout, jobs.write_script(tmp_path, PRELUDE + textwrap.dedent(source))).lines

    return run


@pytest.mark.slow
def test_the_suite(on_hosts):
    options = ["--all-ranks", "--libraries=numpy", "--ignore-glob=*training*", "-q", "-p", "no:cacheprovider"]
    ran = on_hosts(TWO_BY_TWO, "-m", "pytest", "tests/suite", *options, cwd=jobs.ROOT)
    assert int(re.search(r"(\d+) passed", ran.lines[-1])[1]) > 150


@pytest.mark.slow
def test_the_faults(on_hosts):
    lines = on_hosts(TWO_BY_TWO, "-c", "import faults; faults.main()", cwd=jobs.ROOT / "tests/failures").lines
    assert len(lines) > 10 and all(line.endswith(" ok") for line in lines), "\n".join(lines)


@pytest.mark.slow
def test_the_soak(on_hosts):
    lines = on_hosts(TWO_BY_TWO, jobs.ROOT / "tests/soak/soak.py", "--operations=1500", "--cycles=50").lines
    assert lines[-1].startswith("1500 operations, 50 cycles")


def test_a_host_that_goes_silent_is_named_on_both_sides(run):
    source = """
        comm, x = cc.init(timeout=None, heartbeat_timeout=2), np.ones(1 << 20)
        try:
            for step in range(1000):
                cc.all_reduce(comm, x, "max")
                if step == 3 and RANK == 3:
                    ip("link set nic down")
        except cc.PeerLostError as error:
            say(RANK, error.lost_ranks, "silent for 2 s" in str(error) or "cannot be reached" in str(error))
    """
    assert sorted(run(TWO_BY_TWO, source)) == [
        "0 [2, 3] True",
        "1 [2, 3] True",
        "2 [0, 1] True",
        "3 [0, 1] True",
    ]


def test_addresses_of_every_kind(run):
    source = """
        import psutil
        from contextlib import suppress
        def attempt(label, host, timeout=60, **env):
            usual = os.environ.copy()
            os.environ.update(env)
            try:
                with cc.init("tcp", address=f"{host}:29501", timeout=timeout) as comm:
                    cc.barrier(comm)
                    mine = psutil.Process().net_connections()
                    listening = {each.laddr.ip for each in mine if each.status == "LISTEN"}
                    say(label, RANK, cc.all_reduce(comm, RANK + 1), *listening - {f"192.0.2.{RANK + 1}"})
            except cc.DistributedError as error:
                say(label, RANK, type(error).__name__, error)
            os.environ.clear(), os.environ.update(usual)
            time.sleep(0.3), cc.barrier(world), cc.barrier(world), time.sleep(0.1)

        world = cc.init()
        ip(f"address add 198.51.100.{RANK + 1}/24 dev nic label nic:fast")
        ip(f"address add 2001:db8::{RANK + 1}/64 dev nic nodad")
        with open(f"hosts{RANK}", "w") as names:  # as on Debian, a host's own name is a loopback address
            names.write(f"{'192.0.2.1' if RANK else '127.0.1.1'} node0\\n")
        subprocess.run(["mount", "--bind", f"hosts{RANK}", "/etc/hosts"], check=True)
        cc.barrier(world)

        attempt("second", "198.51.100.1")
        attempt("chosen", "192.0.2.1", COLLECTIVES_INTERFACE="nic:fast")
        attempt("six", "[2001:db8::1]")
        attempt("name", "node0")
        attempt("open", "192.0.2.1", COLLECTIVES_SECRET="")
        attempt("loopback", "192.0.2.1", COLLECTIVES_INTERFACE="lo" * RANK)
        attempt("no route", "203.0.113.1", timeout=0.5)
        attempt("no name", "no..name", timeout=0.5)
    """
    lines = run(("--tcp", "--hosts", 2), source)

    def said(label, rank):
        (line,) = (line for line in lines if line.startswith(f"{label} {rank} "))
        return line.removeprefix(f"{label} {rank} ")

    for rank in (0, 1):
        assert said("second", rank) == said("chosen", rank) == f"3 198.51.100.{rank + 1}"
        assert said("six", rank).startswith("3 ") and f"2001:db8::{rank + 1}" in said("six", rank)
        assert said("open", rank).startswith("LaunchError init: 192.0.2.1 is not a loopback address")
        assert "Set COLLECTIVES_SECRET" in said("open", rank)
        assert said("loopback", rank).startswith("LaunchError init: rank 1 would listen only on loopback")
        assert said("no name", rank).startswith("LaunchError") and "no host name" in said("no name", rank)
    assert "0.0.0.0" in said("name", 0) and said("name", 1).startswith("3")
    assert "The address must be one of rank 0's host" in said("no route", 0)
    assert "cannot be reached at 203.0.113.1:29501: Network is unreachable" in said("no route", 1)


@pytest.mark.slow
def test_a_setting_that_keeps_the_hosts_apart_is_named(run):
    source = """
        os.environ["LOCAL_WORLD_SIZE"] = "2"
        try:
            cc.init(timeout=1)
        except cc.CollectiveTimeoutError as error:
            say(error)
    """
    lines = run(("--tcp", "--hosts", 2), source)
    for rank in (0, 1):
        cause = f"Rank {rank} can meet no rank of another host, since LOCAL_WORLD_SIZE equals WORLD_SIZE."
        assert sum(cause in line for line in lines) == 1, lines
