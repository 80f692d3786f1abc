"""The command line, and what the ranks are given."""

import json
import shlex
import sys

import pytest

from collectives._cli import _parser, main
from collectives._cli.run import EXAMPLES

OUTER_JOB = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "RANK": "1", "WORLD_SIZE": "2"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("job.py", "required: -n"),
        ("-n 2", "name a script"),
        ("-n 0 job.py", "from 1"),
        ("-n 99999 job.py", "-n must be"),
        ("-n 2 --restarts -1 job.py", "from 0"),
        ("-n 2 absent.py", "cannot run absent.py: No such file"),
        ("-n 2 sh -c true", "add --no-python"),
        ("-n 2 -m absent.train", "no module named 'absent'"),
        ("-n 2 -m __main__", "no module named '__main__'"),
        ("-n 2 --no-python ./job.py", "not executable"),
        ("-n 2 -m --no-python job", "not allowed with"),
        ("-n 2 --hosts 2 job.py", "--hosts needs --address"),
        ("-n 2 --address localhost:1 job.py", "need --hosts"),
        ("-n 2 --hosts 2 --address localhost job.py", '"host:port"'),
        ("-n 2 --hosts 2 --address localhost:1 --timeout 0 job.py", "above 0"),
        ("-n 2 --hosts 2 --address 192.0.2.1:29400 job.py", "Set COLLECTIVES_SECRET"),
    ],
)
def test_bad_input_is_named(tmp_path, monkeypatch, capsys, line, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLLECTIVES_SECRET", raising=False)
    (tmp_path / "job.py").touch()
    assert main(["run", *line.split()]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("example", EXAMPLES.strip().splitlines())
def test_the_examples_in_the_help_parse(example):
    assert "train" in _parser(["run"]).parse_args(shlex.split(example)[1:]).words[0]


def test_ranks_meet(launchers):
    launchers.write("comm = cc.init(); say(comm.rank, comm.backend, cc.all_reduce(comm, rank + 1))")
    done = launchers.run("-n 2 job.py", env=OUTER_JOB)
    assert (sorted(done.stdout.splitlines()), done.stderr) == (["0 tcp 3", "1 tcp 3"], "")


@pytest.mark.parametrize(
    "start", [["job.py"], ["--", "job.py"], ["-m", "job"], ["--no-python", sys.executable, "job.py"]]
)
def test_all_after_the_script_is_the_scripts(launchers, start):
    launchers.write("say(sys.argv[1:])")
    own = ["-n", "3", "--help", "--", "--prefix", "", "a b"]
    assert launchers.run(["-n", "1", *start, *own]).stdout == f"{own}\n"


@pytest.mark.slow
def test_the_ranks_variables(launchers):
    launchers.write("import json; print(json.dumps(dict(os.environ)))")

    def variables(env):
        lines = sorted(launchers.run("-n 2 --prefix job.py", env=env).stdout.splitlines())
        return [json.loads(line.partition("] ")[2]) for line in lines]

    first, second = variables(OUTER_JOB | {"COLLECTIVES_INTERFACE": "lo"})
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
    assert [second[name] for name in names] == ["1", "1", "2", "2", "127.0.0.1"]
    assert not {"SLURM_PROCID", "COLLECTIVES_INTERFACE"} & first.keys()
    assert (
        first["COLLECTIVES_SECRET"] == second["COLLECTIVES_SECRET"] != variables({})[0]["COLLECTIVES_SECRET"]
    )
    assert variables({"COLLECTIVES_SECRET": "mine"})[0]["COLLECTIVES_SECRET"] == "mine"


def test_it_speaks_on_any_rank_of_an_outer_job(launchers):
    assert "absent.py" in launchers.run("-n 1 absent.py", 2, OUTER_JOB).stderr
    assert "--restarts" in launchers.run("--help", 0, OUTER_JOB).stdout


def test_it_loads_no_library_that_it_does_not_need(launchers):
    report = launchers.run("-n 1 --no-python true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    loaded = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "collectives._launch.roster" in loaded and not loaded & {"torch", "mpi4py", "rich"}


@pytest.mark.slow
def test_what_a_rank_spawns_is_none_of_the_launchers(launchers):
    launchers.write("say(cc.spawn(1, lambda comm: LauncherLink.of_this_process()))")
    assert launchers.run("-n 1 job.py").stdout == "[None]\n"


@pytest.mark.slow
def test_torch_meets_too(launchers):
    pytest.importorskip("torch")
    launchers.write("""
        import torch, torch.distributed as dist

        dist.init_process_group("gloo")
        dist.all_reduce(x := torch.ones(1))
        say(x.item())
        dist.destroy_process_group()
    """)
    assert launchers.run("-n 2 job.py", env={"GLOO_SOCKET_IFNAME": "lo"}).stdout == "2.0\n2.0\n"
