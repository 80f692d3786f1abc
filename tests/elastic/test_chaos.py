from pathlib import Path

import pytest
from support import jobs


@pytest.mark.slow
def test_thirty_kills_change_nothing():
    done = jobs.run(None, Path(__file__).with_name("chaos.py"), "--kills", 30, timeout=600)
    assert done.stdout.startswith("30 kills")
