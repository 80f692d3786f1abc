"""The package's own threads, and how code can tell that it runs on one."""

import threading
from collections.abc import Callable
from contextlib import suppress


class _ThisThread(threading.local):
    is_ours = False
    has_done: tuple[object, ...] = ()  # of `at_start`


this_thread = _ThisThread()

#: What each new thread does first, by topic.
at_start: dict[str, Callable[[], object]] = {}


def catch_up() -> None:
    """Do `at_start`, if that has changed. A thread that is older than its entries calls it again."""
    if (actions := (*at_start.values(),)) != this_thread.has_done:
        this_thread.has_done = actions
        for action in actions:
            with suppress(Exception):  # whoever needs what has failed will say so
                action()


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """A daemon, so that it never holds up the end of the process."""

    def run() -> None:
        this_thread.is_ours = True
        catch_up()
        target()

    thread = threading.Thread(target=run, name=f"collectives-{name}", daemon=True)
    thread.start()
    return thread
