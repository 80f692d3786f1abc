from types import SimpleNamespace

import pytest
from support import jobs

from collectives._cli import main


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    for name in ("COLUMNS", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run(*words, status=0):
        try:
            returned = main([str(word) for word in words])
        except SystemExit as ending:
            returned = ending.code
        stdout, stderr = capsys.readouterr()
        assert returned == status, stdout + stderr
        return SimpleNamespace(stdout=stdout, stderr=stderr)

    return run


@pytest.fixture
def torchrun(tmp_path):
    """Runs the command on two ranks of torchrun, which cannot load MPI."""
    pytest.importorskip("torch")

    def run(*words):
        start = ("-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
        start += ("--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "collectives")
        return jobs.run(None, *start, *words, env={"MPI4PY_LIBMPI": "no-such-library"}, cwd=tmp_path)

    return run


@pytest.fixture
def job(cli, tmp_path):
    """Runs the command on real ranks, or alone for None. `prelude` is Python that each runs first."""

    def run(ranks, *words, status=0, env=None, prelude=None):
        start = ("-m", "collectives")
        if prelude:
            start = ("-c", f"{prelude}\nimport sys, collectives._cli\nsys.exit(collectives._cli.main())")
        done = jobs.run(ranks, *start, *words, env=env, cwd=tmp_path, check=False)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stdout + done.stderr
        return done

    return run
