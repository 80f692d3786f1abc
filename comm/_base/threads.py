"""The package's own threads, and how code can tell that it runs on one."""

import threading
from collections.abc import Callable


class _ThisThread(threading.local):
    is_ours = False


this_thread = _ThisThread()


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """A daemon, so that it never holds up the end of the process."""

    def run() -> None:
        this_thread.is_ours = True
        target()

    thread = threading.Thread(target=run, name=f"collectives-{name}", daemon=True)
    thread.start()
    return thread
