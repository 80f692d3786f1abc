import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from support import jobs

BUILDER = Path(__file__).with_name("virtual_hosts.py")
UNAVAILABLE = 77


class Ran(NamedTuple):
    lines: list[str]
    sent: np.ndarray  # the bytes that each host sent to each


@pytest.fixture
def on_hosts(tmp_path):
    """Runs Python on every rank, and asserts that the job ends well."""

    def run(layout, *arguments, cwd=tmp_path):
        traffic = tmp_path / "traffic.json"
        command = (BUILDER, *layout, "--traffic", traffic, "--", sys.executable, *arguments)
        done = jobs.run(None, *command, cwd=cwd, timeout=600, check=False)
        if done.returncode == UNAVAILABLE:
            pytest.skip(done.stderr.strip())
        assert done.returncode == 0, done.stdout + done.stderr
        return Ran(done.stdout.splitlines(), np.array(json.loads(traffic.read_text())))

    return run
