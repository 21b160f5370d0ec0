"""Writes the counter page, whose layout is in worker/page/src/lib.rs."""

from __future__ import annotations

import fcntl
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager

_VERSION = 1
_BYTES = 32 * 1024
_BUSY = 4
_SLOT_WORDS = 32
#: The first word of each slot that is taken under a lock: the last 31.
_SLOTS = range(97 * _SLOT_WORDS, 128 * _SLOT_WORDS, _SLOT_WORDS)
_OWNER, _SEQUENCE, _COMMUNICATOR, _LATEST, _LABEL, _ENTERED, _FINISHED = 0, 1, 2, 3, 6, 8, 20
#: Labels a slot as the hook's, whose counts follow the host and may be ahead of the GPU.
_SOURCE_HOOK = 3
#: What a slot counts: a group's collectives, or other waits under an id that no peer shares.
COLLECTIVES, OTHER_WAITS = 0, 3


class Page:
    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_RDWR)
        memory = mmap.mmap(self._file, _BYTES)
        self._words = memoryview(memory).cast("Q")
        if memory[:8] != b"RINGPAGE" or self._words[1] != _VERSION:
            raise ValueError(f"{path} is not a counter page of version {_VERSION}")
        self._slots: dict[int, int] = {}
        self._is_busy = False

    def count(self, kind: int, communicator: int, entered: int, finished: int) -> bool:
        """Publishes a communicator's counts. Returns False if no slot is free."""
        slot = self._slots.get(communicator) or self._take(kind, communicator)
        for word, count in ((_ENTERED, entered), (_FINISHED, finished)):
            # In a container the page is a file, and any write counts as the rank's own I/O.
            if slot and self._words[slot + word] != count:
                self._words[slot + word] = count
        return bool(slot)

    def forget(self, communicator: int) -> None:
        slot = self._slots.pop(communicator, None)
        if slot:
            self._words[slot + _SEQUENCE] += 1
            self._words[slot + _OWNER] = 0

    def set_busy(self, is_busy: bool) -> None:
        if is_busy != self._is_busy:
            self._is_busy = is_busy
            with self._lock():
                self._words[_BUSY] = max(0, self._words[_BUSY] + (1 if is_busy else -1))

    def clear(self) -> None:
        self.set_busy(False)
        for communicator in list(self._slots):
            self.forget(communicator)

    def _take(self, kind: int, communicator: int) -> int | None:
        words = self._words
        with self._lock():
            # A shell script may run several programs in turn, and each leaves its last counts.
            for slot in _SLOTS:
                if words[slot + _OWNER] and not os.path.exists(f"/proc/{words[slot + _OWNER]}"):
                    words[slot + _SEQUENCE] += words[slot + _SEQUENCE] % 2
                    words[slot + _OWNER] = 0
            free = next((slot for slot in _SLOTS if not words[slot + _OWNER]), None)
            if free is None:
                return None
            words[free + _OWNER] = os.getpid()
        for word in range(_LATEST, _SLOT_WORDS):
            words[free + word] = 0
        words[free + _COMMUNICATOR] = communicator
        words[free + _LABEL] = _SOURCE_HOOK | kind << 8
        words[free + _SEQUENCE] |= 1
        self._slots[communicator] = free
        return free

    @contextmanager
    def _lock(self) -> Iterator[None]:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)
