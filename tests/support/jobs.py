"""Start real ranks from a test. Every job has a deadline, and none outlives it."""

import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
MPIRUN = shutil.which("mpirun", path=PATH)
_VERSION = subprocess.run([MPIRUN, "--version"], capture_output=True, text=True).stdout if MPIRUN else ""
VENDOR = "openmpi" if "Open MPI" in _VERSION else "intel" if "Intel" in _VERSION else "mpich"

#: Makes MPICH put even and odd ranks on two hosts. Other MPIs ignore it.
TWO_HOSTS = {"MPIR_CVAR_NUM_CLIQUES": "2"}
#: A job with this in its environment is started by plain_launcher.py, and cannot load MPI.
TCP = {"TEST_WITHOUT_MPI": "1"}


def launcher(ranks, env=None):
    if ranks is None:
        return []
    if TCP.keys() <= (env or {}).keys():
        return [sys.executable, str(Path(__file__).with_name("plain_launcher.py")), str(ranks)]
    return [MPIRUN, "-n", str(ranks)]


def environment(extra=None):
    return (
        os.environ
        | {
            "PATH": PATH,
            "PYTHONPATH": str(ROOT / "tests"),
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        }
        | (extra or {})
    )


def start(ranks, *arguments, env=None, cwd=None):
    """Start `python arguments...` on that many ranks, or with no launcher for None."""
    return subprocess.Popen(
        [*launcher(ranks, env), sys.executable, *map(str, arguments)],
        env=environment(env),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(job, timeout=120):
    """The job's CompletedProcess. A job that hangs is killed, and fails the test."""
    try:
        stdout, stderr = job.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        parent = psutil.Process(job.pid)
        for process in [*parent.children(recursive=True), parent]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        stdout, stderr = job.communicate()
        raise AssertionError(f"the job still ran after {timeout} s:\n{stdout}\n{stderr}") from None
    return subprocess.CompletedProcess(job.args, job.returncode, stdout, stderr)


def run(ranks, *arguments, env=None, cwd=None, timeout=120, check=True):
    done = finish(start(ranks, *arguments, env=env, cwd=cwd), timeout)
    assert not check or done.returncode == 0, f"status {done.returncode}:\n{done.stdout}\n{done.stderr}"
    return done


def write_script(folder, source, name="job.py"):
    path = Path(folder) / name
    path.write_text(textwrap.dedent(source))
    return path
