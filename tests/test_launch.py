"""launch.sh, on the environment that runs these tests."""

import re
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
    if not any(Path(sys.prefix).glob(".installed-run*")):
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
    for name in ("setup.cfg", "setup.py", "comm/csrc/python/module.c"):
        (checkout / name).touch()
    for name in ("launch.sh", "constraints.txt"):
        shutil.copy(jobs.ROOT / name, checkout)
    for name in ("cat", "cksum", "dirname", "readlink", "realpath"):
        refusal = f'case $1 in -*) echo "{name}: illegal option $1" >&2; exit 64;; esac'
        write_program(tools / name, f'{refusal}\nexec "{shutil.which(name)}" "$@"')
    (tools / "bash").symlink_to(shutil.which("bash"))
    for name in ("pip", "mpirun", "python"):
        write_program(tmp_path / "template/bin" / name, 'printf "%s|" "$0" "$@"; echo')
    write_program(tools / "python3", f'exec "{shutil.which("cp")}" -R "{tmp_path}/template" "$3"')

    def run(*command, status=0, **env):
        env |= {"PATH": str(tools), "CDPATH": str(tmp_path)}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60)
        assert done.returncode == status, done.stderr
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


@pytest.mark.parametrize(
    ("answer", "processor", "cuda"),
    [
        ("echo 580.65.06, 9.0; echo 580.65.06, 9.0", "x86_64", 13),
        ("echo 610.10, 12.0", "aarch64", 13),
        ("echo 535.104.05, 8.0", "x86_64", 12),
        ("echo 580.65.06, 7.0", "x86_64", 12),
        ("echo 570.86.15, 9.0", "aarch64", None),
        ("echo 580.65.06, 6.1", "x86_64", None),
        ("echo 520.61.05, 8.0", "x86_64", None),
        ("echo NVIDIA-SMI has failed; exit 9", "x86_64", None),
    ],
)
def test_it_installs_what_the_driver_can_run(plain_system, tmp_path, answer, processor, cuda):
    checkout, run = plain_system
    write_program(tmp_path / "tools/nvidia-smi", answer)
    said = run(checkout / "launch.sh", "--test", HOSTTYPE=processor).stderr
    assert (f"[mpich,torch,cuda{cuda}]|" if cuda else "[mpich,torch]|") in said
    assert re.findall(r"cupy-cuda(\d+)x", said) == [str(cuda or 13)]
    assert ("for the CPU" in said) == (not cuda and "failed" not in answer)
    pins = (checkout / ".venv/constraints.txt").read_text()
    assert [pin == "2.10.0" for pin in re.findall("^torch==(.*)", pins, re.MULTILINE)] == [cuda == 12]


def test_an_environment_never_gets_a_second_cupy(plain_system, tmp_path):
    checkout, run = plain_system
    launch, smi = checkout / "launch.sh", tmp_path / "tools/nvidia-smi"
    run(launch)
    cupy = checkout / ".venv/lib/python3.11/site-packages/cupy_cuda13x-14.2.0.dist-info"
    cupy.mkdir(parents=True)
    write_program(smi, "echo 535.104.05, 8.0")
    assert "COLLECTIVES_VENV" in run(launch, status=2, HOSTTYPE="x86_64").stderr

    cupy.rename(str(cupy).replace("13x", "12x"))
    for answer in "exit 9", "echo 580.65.06, 9.0":  # a login node, and a newer driver
        write_program(smi, answer)
        assert "cuda13" not in run(launch, "--test").stderr
