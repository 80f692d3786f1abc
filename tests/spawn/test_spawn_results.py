"""What goes to the ranks, and what comes back."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support import jobs

import collectives as cc
from collectives._spawn.environment import local_job
from collectives.comm._system import launchers


def test_a_closure_gets_its_arguments_and_large_arrays_come_back():
    base = np.arange(3_000_000.0)
    results = cc.spawn(3, lambda comm, x: cc.all_reduce(comm, base + x) + comm.rank, np.ones_like(base))
    assert len(results) == 3
    for rank, result in enumerate(results):
        assert result.flags.writeable and np.array_equal(result, 3 * (base + 1) + rank)


def test_jobs_from_two_threads_stay_apart_and_leave_nothing_open():
    def job(n):
        return cc.spawn(n, lambda comm: (cc.all_reduce(comm, n), os.environ["COLLECTIVES_SECRET"]))

    me = psutil.Process()
    before = me.num_fds(), me.children()
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(job, [1, 2, 2, 3]))
    assert [[total for total, _ in each] for each in results] == [[1], [4, 4], [4, 4], [9, 9, 9]]
    assert len({secret for each in results for _, secret in each}) == 4
    assert me.num_fds() <= before[0] and set(me.children()) <= set(before[1])


def test_ranks_get_the_callers_surroundings_but_not_its_job(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "only_here.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path / "code")
    monkeypatch.chdir(tmp_path)
    outer = {"PMI_RANK": "3", "PMI_SIZE": "8", "RANK": "3", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    for name, value in outer.items():
        monkeypatch.setenv(name, value)

    def look(comm):
        import only_here

        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
        second = cc.init()
        found = only_here.VALUE, os.getcwd(), sys.argv, second.backend, cc.all_reduce(second, 1)
        return found, " ".join(os.environ[name] for name in names)

    found = 7, str(tmp_path), sys.argv, "tcp", 2
    assert cc.spawn(2, look) == [(found, "0 0 2 2"), (found, "1 1 2 2")]


def test_no_variable_of_a_known_launcher_reaches_the_ranks(monkeypatch):
    rows = (*launchers._WITH_SIZE, *launchers._WITHOUT_SIZE, *launchers._TORCH)
    for name in {name for row in rows for name in row[1:] if name}:
        monkeypatch.setenv(name, "inherited")
    with local_job(1) as (environment,):
        assert [name for name, value in environment.items() if value == "inherited"] == []


SCRIPT = """
    import dataclasses, sys
    import collectives as cc

    @dataclasses.dataclass
    class Point:
        x: int
        def scaled(self):
            return self.x * SCALE

    def work(comm):
        for number in range(300):
            print("rank", comm.rank, "line", number)
        return cc.all_gather_object(comm, Point(comm.rank))

    SCALE = 1
    print("before")
    first, second = cc.spawn(2, work)
    SCALE = 10
    assert first == second == [Point(0), Point(1)] and first[1].scaled() == 10
    assert not {"mpi4py", "torch", "psutil", "collectives._init"} & set(sys.modules)
    print("after")
"""


def test_a_script_without_a_guard_keeps_its_classes_and_its_output(tmp_path):
    done = jobs.run(None, jobs.write_script(tmp_path, SCRIPT), env={"PYTHONUNBUFFERED": ""})
    first, *lines, last = done.stdout.splitlines()
    assert (first, last, done.stderr) == ("before", "after", "")
    assert sorted(lines) == sorted(f"rank {rank} line {number}" for rank in (0, 1) for number in range(300))


def test_an_interactive_interpreter():
    typed = "import collectives as cc\ncc.spawn(2, lambda comm: 1 / 0)\ncc.spawn(2, lambda comm: comm.rank)\n"
    done = subprocess.run([sys.executable, "-i"], input=typed, capture_output=True, text=True, timeout=120)
    assert done.stdout == "[0, 1]\n" and "ZeroDivisionError" in done.stderr


def test_output_goes_to_streams_that_have_been_replaced(capsys):
    def talk(comm):
        print("é" * 100_000)
        os.write(2, b"from C")

    cc.spawn(1, talk)
    assert capsys.readouterr() == ("é" * 100_000 + "\n", "from C")


@pytest.mark.slow
def test_torch_starts_in_the_ranks_and_tensors_come_back():
    torch = pytest.importorskip("torch")

    def work(comm, x):
        torch.distributed.init_process_group("gloo")
        torch.distributed.all_reduce(x)
        torch.distributed.destroy_process_group()
        return cc.all_reduce(comm, x)

    for result in cc.spawn(2, work, torch.ones(1000, dtype=torch.bfloat16)):
        assert result.dtype == torch.bfloat16 and result.tolist() == [4] * 1000


@pytest.mark.slow
def test_sixteen_ranks():
    assert cc.spawn(16, lambda comm: cc.all_reduce(comm, comm.rank)) == [120] * 16


def test_the_caller_may_have_no_standard_descriptors(tmp_path):
    source = """
        import os
        import collectives as cc

        os.closerange(0, 3)
        results = cc.spawn(2, lambda comm: [os.write(1, b"out"), os.write(2, b"error"), comm.rank])
        assert results == [[3, 5, 0], [3, 5, 1]]
        assert os.open(os.devnull, os.O_RDONLY) == 0
    """
    jobs.run(None, jobs.write_script(tmp_path, source))
