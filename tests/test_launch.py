"""launch.sh, on the environment that runs these tests."""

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
