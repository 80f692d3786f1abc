"""examples/halo.py and examples/pipeline.py give one process's results."""

import numpy as np
import pytest
from support import jobs

HALO, PIPELINE = (jobs.ROOT / "examples" / name for name in ("halo.py", "pipeline.py"))


def test_halo(tmp_path):
    def solve(ranks, env=None):
        path = tmp_path / f"{ranks}.npy"
        done = jobs.run(ranks, HALO, "--size=11", "--tolerance=1e-9", f"--output={path}", env=env)
        return done.stdout, np.load(path)

    (text, plate), (text_of_3, plate_of_3) = solve(None), solve(3, jobs.TWO_HOSTS)
    assert text_of_3 == text
    np.testing.assert_array_equal(plate_of_3, plate)
    means = (plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]) / 4
    assert plate.min() > 0
    assert means == pytest.approx(plate[1:-1, 1:-1], abs=1e-8)


def test_pipeline():
    alone, staged = (jobs.run(ranks, PIPELINE).stdout for ranks in (None, 2))
    assert staged == alone
    losses = [float(line.split()[-1]) for line in staged.splitlines()]
    assert losses[-1] < losses[0] / 3
