"""Notes what a spare's imports have read of its variables and arguments.

A module keeps what it read when it was imported. So the spare's modules serve only a process that
would have given them the same values.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from . import launch

#: Prefixes of the variables that are read by the loader, the interpreter or a native library.
_READ_NATIVELY = ("LD_", "PYTHON", "OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "MALLOC_")
#: A child gets its `sys.path` from its parent, and its number of threads from the fork server.
_APPLIED_LATER = ("PYTHONPATH", "OMP_NUM_THREADS")
#: Preloading one of these allocators changes only a program's speed.
_ALLOCATORS = ("libtcmalloc", "libjemalloc")


class ImportInputs:
    def __init__(self) -> None:
        self.has_read_arguments = False
        #: The values that each variable was seen to have.
        self._seen: dict[str, set[str | None]] = {}
        self._environment: dict[str, str] = {}

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        """Notes what is read within the block."""
        environ_type, arguments = type(os.environ), sys.argv
        os.environ.__class__ = _watching_environ(environ_type, self._seen)
        sys.argv = watched = _WatchedArguments(arguments)
        try:
            yield
        finally:
            self.has_read_arguments |= watched.was_read
            os.environ.__class__, sys.argv = environ_type, list(watched)

    def freeze(self) -> None:
        """Notes the environment that the imports have left."""
        self._environment = dict(os.environ)

    def find_stale(self, environment: Mapping[str, str]) -> str | None:
        """A variable of `environment` under which the imports might have turned out otherwise."""
        for name, value in launch.differences(self._environment, environment).items():
            if name in _APPLIED_LATER or (name == "LD_PRELOAD" and _is_preloaded(value or "")):
                continue
            if name.startswith(_READ_NATIVELY) or value not in self._seen.get(name, {value}):
                return name
        return None


def _is_preloaded(libraries: str) -> bool:
    with open("/proc/self/maps") as file:
        mapped = file.read()
    paths = libraries.replace(":", " ").split()
    return all(
        os.path.basename(it).startswith(_ALLOCATORS) or os.path.realpath(it) in mapped
        for it in paths
    )


def _watching_environ(base: Any, seen: dict[str, set[str | None]]) -> Any:
    class WatchingEnviron(base):  # type: ignore[misc]
        """A copy of the whole environment, as for a subprocess, does not count as reading it."""

        #: The names that a copy under way would ask for next, last first.
        being_copied: list[str] = []  # noqa: RUF012

        def __iter__(self) -> Iterator[str]:
            names = list(super().__iter__())
            self.being_copied[:] = reversed(names)
            return iter(names)

        def __getitem__(self, name: str) -> str:
            value = None
            try:
                value = super().__getitem__(name)
                return str(value)
            finally:
                if self.being_copied[-1:] == [name]:
                    self.being_copied.pop()
                else:
                    self.being_copied.clear()
                    seen.setdefault(name, set()).add(value)

    return WatchingEnviron


class _WatchedArguments(list):  # type: ignore[type-arg]
    was_read = False

    def __getitem__(self, index: Any) -> Any:
        self.was_read |= index != 0
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        self.was_read = True
        return super().__iter__()
