"""torch.compile runs our calls as graph breaks, and never traces into them."""

from pathlib import Path

import pytest
from support import jobs

pytest.importorskip("torch")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("order", "env"), [("early", {}), ("late", jobs.TWO_HOSTS)], ids=["one host", "two hosts"]
)
def test_compiled_functions_match_eager_ones(order, env):
    done = jobs.run(2, Path(__file__).with_name("compiled_job.py"), order, env=env, timeout=300)
    assert done.stdout.count("compiled") == 2
    assert "Traceback" not in done.stderr
