"""Topologies from standard input and pipes, and ones that are too large to show whole."""

import json
import os
import resource
import socket
import subprocess
import sys
import threading

import pytest
from support import jobs

from collectives.topology import Place, Topology

SMI = "\tGPU0\tGPU1\tCPU Affinity\tNUMA Affinity\nGPU0\t X \tNV2\t0-5\t0\nGPU1\tNV2\t X \t6-9\t1\n"
BENCH = ("bench", "--sizes=8", "-n1", "--json", "--topology")


def piped(ranks, *words, text="", stdin=subprocess.PIPE, **options):
    """Runs the command with `text` as its standard input, or its launcher's."""
    launcher = [] if ranks is None else [jobs.MPIRUN, "-n", str(ranks)]
    if stdin == subprocess.PIPE:
        stdin, end = os.pipe()
        os.write(end, text.encode())
        os.close(end)
    process = subprocess.Popen(
        [*launcher, sys.executable, "-m", "collectives", *map(str, words)],
        env=jobs.environment({"OPENBLAS_NUM_THREADS": "1"}),
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )
    os.close(stdin)
    return jobs.finish(process)


@pytest.mark.parametrize(
    ("ranks", "command", "name"),
    [(None, "topo", "-"), (None, "plan", "/dev/stdin"), (2, "topo", "/dev/stdin"), (2, "plan", "-")],
)
def test_standard_input_gives_what_the_file_does(cli, tmp_path, ranks, command, name):
    (tmp_path / "standard input").write_text(SMI)
    done = piped(ranks, command, name, text=SMI)
    assert (done.returncode, done.stdout) == (0, cli(command, "standard input").stdout), done.stderr


def test_standard_input_may_be_a_socket():
    ours, theirs = socket.socketpair()
    with ours:
        ours.sendall(SMI.encode())
    assert "nvlink: 2 links at 40 GB/s" in piped(None, "topo", "/dev/stdin", stdin=theirs.detach()).stdout


@pytest.mark.parametrize("source", ["-", "named pipe"])
def test_every_rank_of_a_benchmark_gets_rank_0s_topology(tmp_path, source):
    Topology.cluster(2, 1).save(tmp_path / "t.json")
    text = (tmp_path / "t.json").read_text()
    if source != "-":
        os.mkfifo(source := tmp_path / source)
        threading.Thread(target=source.write_text, args=(text,), daemon=True).start()
    done = piped(2, *BENCH, source, text=text if source == "-" else "")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["hosts"] == 2


@pytest.mark.parametrize("words", [("topo",), BENCH], ids=["topo", "bench"])
def test_empty_standard_input_ends_every_rank(words):
    done = piped(2, *words, "-")
    assert (done.returncode, done.stderr.count("standard input: the file is empty")) == (2, 1)


def test_closed_standard_input(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert "standard input is closed" in cli("plan", "-", status=2).stderr


def test_long_names_are_clipped(cli):
    Topology.from_places([Place("h" * 10**6, None, "cuda:" + "0" * 10**6)] * 17).save("t.json")
    shown = cli("topo", "t.json").stdout
    assert "hhh...hhh" in shown
    assert len(shown) < 10_000


@pytest.mark.parametrize("line", ["topo {}", "topo -o {}", "plan --shape {}", "plan --sizes {}", "{}"])
def test_long_arguments_are_clipped(cli, line):
    assert len(cli(*line.format("x" * 10_000).split(), status=2).stderr) < 900


@pytest.mark.slow
def test_the_most_ranks_under_a_memory_cap(tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

    places = [Place(f"h{host}", host + seat % 2) for host in range(16) for seat in range(4096)]
    Topology.from_places(places).save(tmp_path / "t.json")
    shown, planned = (piped(None, name, tmp_path / "t.json", preexec_fn=cap) for name in ("topo", "plan"))
    assert "65536 ranks on 16 hosts" in shown.stdout, shown.stderr
    assert "cross_numa: 128 links at 5 GB/s" in shown.stdout
    assert (planned.returncode, "of memory to plan" in planned.stderr) == (2, True), planned.stderr


def test_running_out_of_memory_is_one_line(cli, monkeypatch):
    def exhaust(*arguments, **options):
        raise MemoryError

    monkeypatch.setattr("collectives._cli.plan.candidates", exhaust)
    assert cli("plan", status=1).stderr == "collectives: error: this process ran out of memory.\n"
