"""A journal: a file in one process's memory, to which the other processes of its host append entries.

An entry is there as soon as it is written, even if the owner is stopped. The file goes with its owner, so it
also shows whether that is still there.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from collectives.comm._base.extension import core


class JournalAddress(NamedTuple):
    pid: int
    descriptor: int
    inode: int

    @property
    def _path(self) -> str:
        return f"/proc/{self.pid}/fd/{self.descriptor}"

    def is_gone(self) -> bool:
        """Whether its owner has closed it or exited. The caller must share the owner's process namespace."""
        try:
            return os.stat(self._path).st_ino != self.inode
        except PermissionError:  # as for a process that awaits its parent, which also has no command line
            with suppress(FileNotFoundError, ProcessLookupError):
                return not Path(f"/proc/{self.pid}/cmdline").read_bytes()
            return True
        except (FileNotFoundError, ProcessLookupError):
            return True

    def append(self, **entry: Any) -> None:
        """If the journal is gone, nobody would read the entry."""
        with suppress(OSError), open(os.open(self._path, os.O_PATH), "rb", buffering=0) as found:
            if os.fstat(found.fileno()).st_ino == self.inode:  # its descriptor may be another file's by now
                with open(f"/proc/self/fd/{found.fileno()}", "ab", buffering=0) as file:
                    file.write(json.dumps(entry).encode() + b"\n")


class Journal:
    def __init__(self) -> None:
        self._file = open(core.memfd_create(), "rb", buffering=0)  # noqa: SIM115 (it lasts until `close`)
        descriptor = self._file.fileno()
        self.address = JournalAddress(os.getpid(), descriptor, os.fstat(descriptor).st_ino)
        self._text = b""
        self._entries: list[dict[str, Any]] = []

    def entries(self) -> list[dict[str, Any]]:
        """All of them, oldest first. One thread at a time may call it."""
        *lines, self._text = (self._text + self._file.readall()).split(b"\n")
        self._entries += map(json.loads, lines)
        return self._entries

    def close(self) -> None:
        self._file.close()
