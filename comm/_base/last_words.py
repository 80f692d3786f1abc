"""Running code at the very end of a process, and being heard there."""

import atexit
import sys
from collections.abc import Callable
from contextlib import suppress

OUTPUT_DELAY = 0.2  # seconds for the launcher to forward a rank's last words before the job ends


class AfterAtexit:
    """Calls a function once all `atexit` handlers have run, which is when Python drops their arguments.
    Users' handlers may communicate, whenever they were registered."""

    def __init__(self, function: Callable[[bool], None]) -> None:
        self._function = function
        atexit.register(id, self)

    def __del__(self) -> None:
        self._function(sys._getframe().f_back is None)  # multiprocessing drops them too, from Python code


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def announce(rank: int, text: str) -> None:
    """Last words, in one write, which keeps the ranks' apart. They also go to the real stderr, because
    some hooks (torch.distributed's) collect `sys.stderr` to print it later, and there is no later."""
    flush_output()
    text = "".join(f"[rank {rank}] {line}\n" for line in text.splitlines())
    for stream in {sys.stderr, sys.__stderr__}:
        with suppress(Exception):
            if stream:
                stream.write(text)
                stream.flush()
