"""launch.sh, on the environment that runs these tests."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import jobs


def launch(*arguments, cwd):
    command = [jobs.ROOT / "launch.sh", *arguments]
    env = jobs.environment({"COLLECTIVES_VENV": sys.prefix})
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)


def test_a_users_script_gets_its_arguments_and_passes_on_its_status(tmp_path):
    if not (Path(sys.prefix) / ".installed-run").exists():
        pytest.skip("launch.sh did not make this environment, and would install into it")
    source = """
        import sys, collectives as cc
        comm = cc.init()
        if comm.rank == 0:
            print(comm.size, sys.argv[1:])
        sys.exit(7)
    """
    jobs.write_script(tmp_path, source, "my job.py")
    done = launch("-n", "3", "my job.py", "-n", "two words", "$HOME", cwd=tmp_path)
    assert (done.returncode, done.stdout.splitlines()[0]) == (7, "3 ['-n', 'two words', '$HOME']")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-n"], "number of ranks"),
        (["-n", "0"], "not '0'"),
        (["--fast"], "unknown option"),
        (["x.py"], "no such script"),
    ],
)
def test_bad_arguments(tmp_path, arguments, words):
    done = launch(*arguments, cwd=tmp_path)
    assert done.returncode == 2 and words in done.stderr


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def plain_system(tmp_path):
    """A checkout with spaces in its path, and a PATH of a few tools that take no options at all."""
    checkout, tools = tmp_path / "my checkout", tmp_path / "tools"
    (checkout / "comm/csrc/python").mkdir(parents=True)
    for name in ("setup.cfg", "setup.py", "constraints.txt", "comm/csrc/python/module.c"):
        (checkout / name).touch()
    shutil.copy(jobs.ROOT / "launch.sh", checkout)
    for name in ("cat", "cksum", "dirname", "readlink", "realpath"):
        refusal = f'case $1 in -*) echo "{name}: illegal option $1" >&2; exit 64;; esac'
        write_program(tools / name, f'{refusal}\nexec "{shutil.which(name)}" "$@"')
    (tools / "bash").symlink_to(shutil.which("bash"))
    for name in ("pip", "mpirun", "python"):
        write_program(tmp_path / "template/bin" / name, 'printf "%s|" "$0" "$@"; echo')
    write_program(tools / "python3", f'exec "{shutil.which("cp")}" -R "{tmp_path}/template" "$3"')

    def run(*command, **env):
        env |= {"PATH": str(tools), "CDPATH": str(tmp_path)}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done

    return checkout, run


@pytest.mark.parametrize("path", ["my checkout/launch.sh", "./relative", "far away/absolute", "linked/chain"])
def test_it_finds_its_checkout_without_gnu_options(plain_system, tmp_path, path):
    checkout, run = plain_system
    (tmp_path / "far away/deep").mkdir(parents=True)
    (tmp_path / "relative").symlink_to("my checkout/launch.sh")
    (tmp_path / "far away/absolute").symlink_to(checkout / "launch.sh")
    (tmp_path / "linked").symlink_to("far away/deep")
    (tmp_path / "far away/deep/chain").symlink_to("../../relative")
    done = run("bash", path)
    assert f"|--editable|{checkout}[mpich,torch]|" in done.stderr
    assert done.stdout == f"{checkout}/.venv/bin/mpirun|-n|4|python|{checkout}/examples/train.py|\n"
    assert run("bash", path).stderr == ""  # it installs once


def test_a_relative_environment_is_made_where_the_caller_is(plain_system, tmp_path):
    checkout, run = plain_system
    done = run(checkout / "launch.sh", "--test", COLLECTIVES_VENV="new env")
    assert done.stdout == f"{tmp_path}/new env/bin/python|-m|pytest|\n"
