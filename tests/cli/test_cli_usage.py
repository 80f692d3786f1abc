"""Help, bad input, units, and who prints."""

import os
import pty
import subprocess
import sys
import termios
from contextlib import suppress

import pytest
from support import jobs

from collectives._cli import units

COMMANDS = ["doctor", "bench", "topo", "calibrate", "plan"]


def test_help_lists_the_commands(cli):
    assert cli().stdout == cli("--help").stdout
    assert all(name in cli().stdout for name in COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_examples_in_the_help_parse(cli, command):
    from collectives._cli import _parser

    examples = cli(command, "--help").stdout.partition("examples:\n")[2].splitlines()
    assert examples
    for example in examples:
        assert _parser().parse_args(example.partition("collectives ")[2].split()).command in COMMANDS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("benchmark", "invalid choice"),
        ("calibrate", "-o"),
        ("calibrate -o missing/a.json", "cannot write missing/a.json: No such file"),
        ("calibrate -o .", "not a regular file"),
        ("topo absent.json", "absent.json: No such file"),
        ("topo a.json --hosts 2", "either a file or a made-up cluster"),
        ("topo --hosts 0", "from 1"),
        ("topo --hosts 99999", "number of hosts"),
        ("topo --plot a.png", "no links to draw"),
        ("plan --bandwidth fast", "a rate such as"),
        ("plan --bandwidth 0", "above 0"),
        ("plan --latency nan", "a time such as"),
        ("plan --sizes 1M,,2M", "a size such as"),
        ("plan --sizes 1e99", "a size from"),
        ("plan --hosts 2 --root 2", "root must be"),
        ("plan --plot a.doc", ".png"),
        ("plan --plot missing/a.png", "cannot write"),
        ("bench -b 1M -e 1K", "above --max-bytes"),
        ("bench -b 1K --sizes 8", "either --sizes"),
        ("bench -f 1", "from 2"),
        ("bench -e 100T", "Choose a smaller one"),
        ("bench --dtype float128", "bfloat16"),
        ("bench --dtype int8 --op mean", "not defined for int8"),
        ("bench broadcast --op max", "--op does not apply to broadcast"),
        ("bench broadcast --root 1", "from 0 to 0"),
        ("bench gather --algorithm ring", "--algorithm does not apply"),
        ("bench --compare mpi,ucx", "mpi, gloo"),
        ("bench --json missing/a.json", "cannot write"),
        ("bench --topology absent.json", "absent.json"),
        ("doctor --timeout 0", "above 0"),
    ],
)
def test_bad_input_is_named(cli, tmp_path, line, cause):
    assert cause in cli(*line.split(), status=2).stderr
    assert not list(tmp_path.iterdir())


def test_a_plot_without_matplotlib_names_the_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "tensor-collectives[plot]" in cli("plan", "--plot", "a.png", status=2).stderr


def test_units():
    assert [*map(units.parse_size, ["8", "64k", "1.5MiB", "2 MB", "1e3"])] == [8, 65536, 3 << 19, 2e6, 1000]
    assert [*map(units.parse_rate, ["1gbit", "8Mb/s", "8MB/s", "1e9"])] == [125e6, 1e6, 8e6, 1e9]
    assert [*map(units.parse_time, ["5us", "0.2ms", "3"])] == [5e-6, 2e-4, 3]
    assert [*map(units.size, [8, 1023, 1536, 1 << 30])] == ["8 B", "1023 B", "1.5 KiB", "1 GiB"]


def test_only_rank_0_complains(job):
    done = job(2, "bench", "--dtype", "float128", status=2)
    assert done.stderr.count("collectives: error") == 1


def test_a_terminal_behind_the_launcher_gets_a_live_bar(tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    command = [jobs.MPIRUN, "-n", "2", sys.executable, "-m", "collectives", "bench", "--sizes=8,1K", "-n1"]
    environment = jobs.environment({"TERM": "xterm"})
    process = subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs
    )
    os.close(theirs)
    assert jobs.finish(process).returncode == 0
    shown = b""
    with suppress(OSError):  # how a terminal reports its end
        while piece := os.read(ours, 1 << 16):
            shown += piece
    os.close(ours)
    assert shown.index(b"timing 8 B") < shown.index(b"timing 1 KiB") < shown.index(b"#wrong")
