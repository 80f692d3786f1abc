"""A pytest plugin that leaves the fast path on for rank 1 only."""

import os

from collectives.comm._system.launchers import detect

os.environ["COLLECTIVES_FAST_PATH"] = str(int(detect().rank == 1))
