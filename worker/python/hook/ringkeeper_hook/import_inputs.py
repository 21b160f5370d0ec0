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

from . import PARKED, launch

#: Prefixes of the variables that are read by the loader, the interpreter or a native library.
_READ_NATIVELY = ("LD_", "PYTHON", "OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "MALLOC_")
#: A child gets its `sys.path` from its parent, and its number of threads from the fork server.
_APPLIED_LATER = ("PYTHONPATH", "OMP_NUM_THREADS")
#: vLLM on a CPU sets this for its children. It changes only the speed of compiled kernels.
_ONLY_SPEED = ("TORCHINDUCTOR_CPP_DYNAMIC_THREADS",)
_ENGINES = ("vllm", "sglang", "tensorrt_llm")
#: Preloading one of these allocators changes only a program's speed.
_ALLOCATORS = ("libtcmalloc", "libjemalloc")


class ImportInputs:
    def __init__(self) -> None:
        #: A module that has read the arguments, and may have kept a port.
        self.argument_reader: str | None = None
        #: The values that each variable was seen to have. True is any value at all.
        self._seen: dict[str, set[str | bool | None]] = {}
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
            self.argument_reader = self.argument_reader or watched.reader
            os.environ.__class__, sys.argv = environ_type, list.copy(watched)

    def freeze(self) -> None:
        """Notes the environment that the imports have left."""
        self._environment = dict(os.environ)

    def find_stale(self, environment: Mapping[str, str]) -> str:
        """Names the variables under which the imports might have turned out otherwise."""
        changes = launch.differences(self._environment, environment)
        return ", ".join(name for name, value in changes.items() if self._is_stale(name, value))

    def _is_stale(self, name: str, value: str | None) -> bool:
        if name in (PARKED, *_APPLIED_LATER, *_ONLY_SPEED):
            return False
        if name == "LD_PRELOAD":
            return not _is_preloaded(value or "")
        seen = self._seen.get(name, {value})
        is_seen = value in seen or (value is not None and seen - {None} == {True})
        return name.startswith(_READ_NATIVELY) or not is_seen


def _is_preloaded(libraries: str) -> bool:
    with open("/proc/self/maps") as file:
        mapped = file.read()
    paths = libraries.replace(":", " ").split()
    return all(
        os.path.basename(it).startswith(_ALLOCATORS) or os.path.realpath(it) in mapped
        for it in paths
    )


def _watching_environ(base: Any, seen: dict[str, set[str | bool | None]]) -> Any:
    class WatchingEnviron(base):  # type: ignore[misc]
        """A copy of the whole environment, as for a subprocess, does not count as reading it."""

        #: The names that a copy under way would ask for next, last first.
        being_copied: list[str] = []  # noqa: RUF012

        def __iter__(self) -> Iterator[str]:
            names = list(super().__iter__())
            self.being_copied[:] = reversed(names)
            return iter(names)

        def __contains__(self, name: str) -> bool:
            is_set = self.encodekey(name) in self._data
            seen.setdefault(name, set()).add(is_set or None)
            return is_set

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
    reader: str | None = None

    def __getitem__(self, index: Any) -> Any:
        if index != 0:
            self._note_reader()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        self._note_reader()
        return super().__iter__()

    def _note_reader(self) -> None:
        """Libraries and engines look for flags such as `--help`, and keep no value."""
        caller = sys._getframe(2).f_globals
        module, file = str(caller.get("__name__")), str(caller.get("__file__"))
        if "-packages/" not in file and module.partition(".")[0] not in _ENGINES:
            self.reader = module
