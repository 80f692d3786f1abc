"""Ctrl-C and SIGTERM, and whether the ranks have had them already.

The ranks share the launcher's process group, so a terminal or a scheduler signals them too, while `kill PID`
does not. A signal does not tell to whom else it was sent. So the launcher keeps an idle process in its group,
which blocks these signals, and asks that whether it has one pending.
"""

import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

_STOPS = (signal.SIGINT, signal.SIGTERM)
_BYSTANDER = "import signal, sys; sys.stdin.read(); sys.exit(signal.SIGINT * bool(signal.sigpending()))"
_SAME_WITHIN = 0.1  # seconds. `timeout` and its kind signal their child, and then its whole group
_ANSWER_SECONDS = 5.0


class Signals:
    """Until `resources` closes, they are only noted."""

    def __init__(self, resources: ExitStack) -> None:
        self.first: signal.Signals | None = None
        self.has_second = False
        for number in _STOPS:
            resources.callback(signal.signal, number, signal.signal(number, self._note))
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
        try:
            self._bystander = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _BYSTANDER], stdin=subprocess.PIPE
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        resources.enter_context(self._bystander)
        resources.callback(self._bystander.kill)

    def _note(self, number: int, _: object) -> None:
        if self.first is None:
            self._came_at, self.first = time.monotonic(), signal.Signals(number)
        elif time.monotonic() > self._came_at + _SAME_WITHIN:
            self.has_second = True

    def has_reached_group(self) -> bool:
        """Whether the first was sent to the whole process group. It can be asked only once."""
        time.sleep(max(self._came_at + _SAME_WITHIN - time.monotonic(), 0))
        with suppress(subprocess.TimeoutExpired):
            self._bystander.communicate(timeout=_ANSWER_SECONDS)
        return self._bystander.returncode == signal.SIGINT
