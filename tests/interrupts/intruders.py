"""Ways to break into a call of the package, and run a handler there."""

import operator
import os
import random
import signal
import sys
from collections import Counter
from traceback import walk_stack

import collectives as cc
from collectives.comm._group.guard import Guard
from collectives.comm._transport import threads

_PACKAGE = os.path.dirname(cc.__file__) + os.sep
# The planners only compute. No signal reaches a rank that is a thread, so its transport need not expect one.
_LEFT_OUT = _PACKAGE + "topology", threads.__file__
_VISITS = 2  # to one line from one caller, so that a loop's second turn is tried too


class EachLine:
    """In each round, it breaks in before the first line of the package that it has not tried yet."""

    def __init__(self):
        self.tried, self.where, self.wants_more = set(), None, True

    def begin_round(self, handler):
        self._handler, self._visits, self.wants_more = handler, Counter(), False

    def run(self, call, results):
        sys.settrace(self._trace_frame)
        try:
            results.append(call())
        finally:
            sys.settrace(None)

    def _trace_frame(self, frame, event, argument):
        file = frame.f_code.co_filename
        is_ours = file.startswith(_PACKAGE) and not file.startswith(_LEFT_OUT)
        return self._trace_line if is_ours and not self.wants_more else None

    def _trace_line(self, frame, event, argument):
        if event == "line" and not self.wants_more:
            place = _line_of(frame), _line_of(frame.f_back)
            self._visits[place] = min(self._visits[place] + 1, _VISITS)
            if (place, self._visits[place]) not in self.tried and not _is_in_destructor(frame):
                self.tried.add((place, self._visits[place]))
                self.wants_more, self.where = True, place
                self._handler()
        return self._trace_line


def _is_in_destructor(frame):
    """Python ignores exceptions there, and 3.11 can crash if a trace function raises one."""
    return any(each.f_code.co_name == "__del__" for each, _ in walk_stack(frame))


def _line_of(frame):
    return f"{frame.f_code.co_filename.removeprefix(_PACKAGE)}:{frame.f_lineno}"


class Timer:
    """In each round, a real signal at a seeded moment, which reaches the C core and Python's library too."""

    wants_more = True

    def __init__(self):
        self.where, self._random = None, random.Random(0)

    def begin_round(self, handler):
        self._handler, self._has_fired = handler, False
        signal.signal(signal.SIGALRM, self._on_signal)

    def run(self, call, results):
        """If the signal comes after the call has returned, its result is in `results` all the same."""
        signal.setitimer(signal.ITIMER_REAL, 10 ** self._random.uniform(-5.5, -2.5))
        try:
            results.extend(map(operator.call, [call]))
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _on_signal(self, number, frame):
        codes = [each.f_code for each, _ in walk_stack(frame)]
        if not self._has_fired and (codes[0] is Timer.run.__code__ or Guard.run.__code__ in codes):
            self._has_fired, self.where = True, _line_of(frame)
            self._handler()
