"""The log of the modules that a server's processes have imported, from which its spare learns.

Each line is a JSON object. A module is logged once its import has succeeded, and only while its
process has not started CUDA. So the log lacks the main program, and all that needs a GPU.
"""

from __future__ import annotations

import importlib._bootstrap
import json
import os
import sys
import time
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from . import fork_safety, launch

_FILE = "imports.jsonl"


class Import(NamedTuple):
    module: str
    #: How the environment differed from the launch's, and `sys.path`, when the import began.
    environment: dict[str, str | None]
    path: list[str]


def begin() -> None:
    """Empties the log, and notes the environment that the server was launched with."""
    with open(launch.shared_file(_FILE), "w") as file:
        print(json.dumps({"launch": dict(os.environ)}), file=file)


def note_launch(environment: dict[str, str]) -> None:
    """Notes the environment that a spare was woken with."""
    _append(launch.shared_file(_FILE), {"launch": environment})


def read() -> list[Import]:
    """The logged modules, in the order in which their imports began."""
    launched: dict[str, str] = {}
    contexts, found = {}, []
    with open(launch.shared_file(_FILE)) as file:
        # The last line is cut short if the log was copied while it was written.
        for entry in (json.loads(line) for line in file if line.endswith("\n")):
            if "launch" in entry:
                launched = entry["launch"]
            elif "module" not in entry:
                changes = launch.differences(launched, entry["environment"])
                contexts[entry["context"]] = changes, entry["path"]
            elif entry["context"] in contexts:
                found.append((entry["began"], Import(entry["module"], *contexts[entry["context"]])))
    imports: dict[str, Import] = {}
    for _, step in sorted(found, key=lambda it: it[0]):
        imports.setdefault(step.module, step)
    # Importing a module also imports its packages, so they must have succeeded too.
    return [it for it in imports.values() if all(name in imports for name in _packages(it.module))]


def _packages(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts))]


class Recorder:
    """Logs this process's imports. Python has no public hook for the end of an import."""

    def __init__(self) -> None:
        #: Called with the name of each module that has been imported, before it is logged.
        self.inspect: Callable[[str], None] | None = None
        self._file = launch.shared_file(_FILE)
        self._is_stopped = False
        self._context = ""
        self._state: tuple[object, object] | None = None
        bootstrap: Any = importlib._bootstrap
        self._load, bootstrap._load_unlocked = bootstrap._load_unlocked, self._load_and_log

    def _load_and_log(self, spec: ModuleSpec) -> object:
        if self._is_stopped:
            return self._load(spec)
        began, context = time.monotonic_ns(), self._log_context()
        module = self._load(spec)
        if self.inspect:
            self.inspect(spec.name)
        elif fork_safety.has_started_cuda():
            self._is_stopped = True
        if not self._is_stopped:
            _append(self._file, {"module": spec.name, "began": began, "context": context})
        return module

    def _log_context(self) -> str:
        # Comparing the encoded variables is a hundred times as fast as decoding them.
        variables = getattr(os.environ, "_data", os.environ)
        if self._state != (variables, sys.path):
            self._state = dict(variables), list(sys.path)
            self._context = f"{os.getpid()}-{time.monotonic_ns()}"
            environment = {os.fsdecode(key): os.fsdecode(it) for key, it in variables.items()}
            path = [entry for entry in sys.path if isinstance(entry, str)]
            _append(
                self._file, {"context": self._context, "environment": environment, "path": path}
            )
        return self._context


def _append(path: str, entry: dict[str, object]) -> None:
    """Opens the log anew each time, since a server may close descriptors that it does not know."""
    try:
        with open(path, "ab", buffering=0) as file:
            file.write(json.dumps(entry).encode() + b"\n")
    except OSError:
        pass  # A module that is not logged is imported at the restart.
