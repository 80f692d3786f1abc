"""Import this first to run as an installation without a C compiler does."""

import sys

sys.modules["collectives.comm._core"] = None
