import os
import signal

import pytest
from support import elastic, jobs

EXAMPLE = jobs.ROOT / "examples/elastic.py"


@pytest.mark.slow
def test_a_kill_and_a_stop_leave_the_checksum_of_one_process(tmp_path):
    arguments = EXAMPLE, "--steps", 400, "--checkpoint", tmp_path / "checkpoint.pt"
    job = jobs.start(None, *elastic.run_command(3), *arguments, "--pause", 0.02)
    for line in job.stdout:
        if "is rank 0 of 3" in line:
            first = int(line.split()[1])
        elif line.endswith("ranks 3\n"):
            os.kill(first, signal.SIGKILL)
        elif line.endswith("ranks 2\n"):
            job.terminate()
            break
    stopped = jobs.finish(job)
    assert stopped.returncode == 0 and "stopped after" in stopped.stdout, stopped.stderr
    resumed = jobs.run(None, *arguments, "--pause", 0).stdout.splitlines()
    alone = jobs.run(None, EXAMPLE, "--steps", 400, "--pause", 0).stdout.splitlines()
    assert len(resumed) < len(alone) and resumed[-1] == alone[-1]
