"""The package's own threads, and how code can tell that it runs on one."""

import threading
from collections.abc import Callable
from contextlib import suppress


class _ThisThread(threading.local):
    is_ours = False


this_thread = _ThisThread()

#: What each new thread does first, by topic.
at_start: dict[str, Callable[[], object]] = {}


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """A daemon, so that it never holds up the end of the process."""

    def run() -> None:
        this_thread.is_ours = True
        for action in list(at_start.values()):
            with suppress(Exception):  # whoever needs what has failed will say so
                action()
        target()

    thread = threading.Thread(target=run, name=f"collectives-{name}", daemon=True)
    thread.start()
    return thread
