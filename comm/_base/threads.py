"""The package's own threads, and how code can tell that it runs on one."""

import threading
from collections.abc import Callable


class _ThisThread(threading.local):
    is_ours = False
    works_for: object = None  # on a worker's thread, that worker's id


this_thread = _ThisThread()


def adopt_thread(works_for: object = None) -> None:
    this_thread.is_ours, this_thread.works_for = True, works_for


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """A daemon, so that it never holds up the end of the process."""

    def run() -> None:
        adopt_thread()
        target()

    thread = threading.Thread(target=run, name=f"collectives-{name}", daemon=True)
    thread.start()
    return thread
