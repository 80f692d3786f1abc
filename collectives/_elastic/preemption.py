"""Turns SIGTERM into a flag."""

import os
import signal
import threading
from types import FrameType
from typing import Any


class Preemption:
    """Only the main thread can catch signals. A handler of the user's still runs."""

    def __init__(self) -> None:
        self.is_asked = False
        self._pid = os.getpid()
        self._previous: Any = None

    def listen(self) -> None:
        if _is_main_thread() and self._previous is None:
            self._previous = signal.signal(signal.SIGTERM, self._on_signal) or signal.SIG_DFL

    def stop_listening(self) -> None:
        """After a SIGTERM it goes on, since a second one must not cut the saving short."""
        if self._previous is not None and not self.is_asked and _is_main_thread():
            if signal.getsignal(signal.SIGTERM) == self._on_signal:
                signal.signal(signal.SIGTERM, self._previous)
            self._previous = None

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.is_asked = True
        if callable(self._previous):
            self._previous(number, frame)
        elif os.getpid() != self._pid:  # a forked worker, which is meant to end
            signal.signal(number, self._previous)
            signal.raise_signal(number)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
