"""Scripted time, and the threads that take turns in it.

One thread runs at a time, and time passes only while all of them sleep. So nothing depends on the machine.
"""

import threading
from heapq import heappop, heappush
from itertools import count

_REAL_SECONDS = 60  # only a loop that never sleeps takes this long


class Stopped(BaseException):
    """Unwinds the other threads once one has raised."""


class Sleeper:
    """One thread. It runs while it has the baton."""

    def __init__(self):
        self.baton = threading.Lock()
        self.baton.acquire()
        self.alarm = None  # the number of the event that will wake it


class Clock:
    def __init__(self, most_events):
        self.now = 0.0
        self._suspended_for = 0.0
        self._events, self._numbers, self._most_events = [], count(), most_events
        self._error = None
        self._running = set()
        self._caller = Sleeper()

    def read(self):
        """The time that the runtime sees."""
        return self.now + self._suspended_for

    def suspend(self, seconds):
        """Let time pass in which nothing at all happens, as in a job that is stopped and continued."""
        self._suspended_for += seconds

    def at(self, time, event):
        """Call `event` at that time. Events of the same time keep their order."""
        number = next(self._numbers)
        heappush(self._events, (time, number, event))
        return number

    def wake(self, sleeper, seconds):
        """Set the sleeper's alarm, in place of any that it had."""
        sleeper.alarm = self.at(self.now + seconds, sleeper)

    def sleep(self, sleeper, seconds):
        if not self._error:
            self.wake(sleeper, seconds)
            if (following := self._advance()) is not sleeper:
                following.baton.release()
                sleeper.baton.acquire()
        if self._error:
            raise Stopped

    def run(self, mains):
        """Call each sleeper's main on a thread of its own, and raise the first error."""
        self._running = set(mains)
        for sleeper, main in mains.items():
            threading.Thread(target=self._play, args=(sleeper, main), daemon=True).start()
        self._advance().baton.release()
        if not self._caller.baton.acquire(timeout=_REAL_SECONDS):
            self._error = AssertionError("a rank neither ends nor sleeps")
        if self._error:
            raise self._error

    def _play(self, sleeper, main):
        sleeper.baton.acquire()
        try:
            if not self._error:
                main()
        except BaseException as error:
            self._error = self._error or error
        self._running.remove(sleeper)
        sleeper.alarm = None
        (self._advance() if self._running else self._caller).baton.release()

    def _advance(self):
        """Go through the events until one wakes a thread, and return that thread's sleeper."""
        while not self._error:
            self.now, number, event = heappop(self._events)
            if number > self._most_events:
                self._error = AssertionError(f"the job has not ended after {self.now:.1f} s")
            elif not isinstance(event, Sleeper):
                self._call(event)
            elif event.alarm == number:
                return event
        return next(iter(self._running))

    def _call(self, event):
        try:
            event()
        except Exception as error:
            self._error = error
