"""A script that runs one command, and sees to it that no process of that command is left behind.

    python -I -S keeper.py LAUNCHER_PID LINK COMMAND...

LINK is the descriptor of a socket to the launcher, which is sent the command's status. When the command has
ended, or the launcher has shut the socket or died, the keeper ends all its descendants and exits. Linux hands
it the orphans among them, so a new session hides none.

To signal the command, the launcher sends two bytes: the signal, and whether its process group has had it.

It is a process because a thread can do nothing while the command holds the GIL, or after `kill -9`. It
imports little, since every rank waits for one to start.
"""

import ctypes
import os
import select
import signal
import sys
import time

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LOOK_EVERY = 0.25  # seconds. A fork of the launcher may hold the socket open after the launcher has died
_KILL_AFTER = 1.0  # seconds from SIGTERM to SIGKILL
_GIVE_UP_AFTER = 10.0  # on a process that is another user's, or is stuck in a driver


class Keeper:
    def __init__(self, link: int, command: list[str]) -> None:
        self._link = link
        os.set_inheritable(link, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self._launchers_group = os.getpgrp()
        self._command: int | None = _start(command)
        # The command stays in the launcher's process group, where Ctrl-C and Ctrl-Z reach it. The keeper
        # leaves, to outlive what is sent to that group.
        os.setpgid(0, 0)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        os.closerange(3, link)
        os.closerange(link + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        self._signals, writer = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])

    def watch(self, launcher: int) -> None:
        while self._reap() and self._command and os.getppid() == launcher:
            if self._link in self._sleep(_LOOK_EVERY, self._link) and not self._obey(self._command):
                break

    def _obey(self, command: int) -> bool:
        """Returns whether the launcher is still there."""
        try:
            number, has_reached_group = os.read(self._link, 2)
        except (ConnectionError, ValueError):
            return False
        if not (has_reached_group and os.getpgid(command) == self._launchers_group):
            _signal(command, number)
        return True

    def end_descendants(self) -> None:
        """It signals only its own children, whose ids cannot be reused. Theirs are its own in turn."""
        start, warned = time.monotonic(), set[int]()
        while self._reap() and (waited := time.monotonic() - start) < _GIVE_UP_AFTER:
            for child in _children():
                if waited > _KILL_AFTER:
                    _signal(child, signal.SIGKILL)
                elif child not in warned:
                    _signal(child, signal.SIGTERM)
                warned.add(child)
            self._sleep(_LOOK_EVERY)

    def _reap(self) -> bool:
        """Returns whether any child is left."""
        while True:
            try:
                child, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not child:
                return True
            if child == self._command:
                self._command = None
                try:  # noqa: SIM105 (contextlib is slow to import)
                    os.write(self._link, b"%d" % os.waitstatus_to_exitcode(status))
                except OSError:
                    pass

    def _sleep(self, seconds: float, *descriptors: int) -> list[int]:
        """Until a child ends, at the latest. Returns the descriptors that can be read."""
        poller = select.poll()
        for descriptor in (self._signals, *descriptors):
            poller.register(descriptor, select.POLLIN)
        ready = [descriptor for descriptor, _ in poller.poll(seconds * 1000)]
        if self._signals in ready:
            os.read(self._signals, 1 << 12)
        return ready


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _signal(child: int, number: int) -> None:
    try:  # noqa: SIM105
        os.kill(child, number)
    except PermissionError:
        pass


def _start(command: list[str]) -> int:
    keeper = os.getpid()
    if child := os.fork():
        return child
    try:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # Python ignores these, and a command would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        if os.getppid() == keeper:
            os.execv(command[0], command)
    except OSError as error:
        print(f"collectives: cannot run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)


def _children() -> list[int]:
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        try:
            os.waitid(os.P_PID, int(name), os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            continue
        found.append(int(name))
    return found


if __name__ == "__main__":
    keeper = Keeper(int(sys.argv[2]), sys.argv[3:])
    keeper.watch(int(sys.argv[1]))
    keeper.end_descendants()
    os._exit(0)
