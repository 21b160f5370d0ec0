"""Reports the progress of an unmodified torch script to the supervisor, and parks warm spares.

In a server, `server.py` takes over. In a script nothing is patched or wrapped. Until the script
imports torch, the hook only notes imports; from then on a thread reads what torch records anyway.
It needs Python 3.8, and no other package.
"""

from __future__ import annotations

import os
import sys

PARKED = "RINGKEEPER_PARKED"
#: Set for a Python server that restarts warm. It holds the launch's command, as a JSON list.
SERVER = "RINGKEEPER_PYTHON_SERVER"
#: If this is 1, `fast_load.py` completes the arguments of an engine.
FAST_LOAD = "RINGKEEPER_FAST_LOAD"
#: The modules that a warm spare preloads if its rank imported them. An optimizer imports dynamo.
SLOW_MODULES = ("numpy", "torch", "torch._dynamo")


def start() -> None:
    if SERVER in os.environ:
        from . import server

        return server.start()
    if FAST_LOAD in os.environ and PARKED not in os.environ:
        from . import fast_load

        if fast_load.apply():
            return
    if PARKED in os.environ:
        from .warm_spare import park

        park()
    if "torch" in sys.modules:
        _watch()
    else:
        sys.meta_path.insert(0, _ImportObserver())


def _watch() -> None:
    from .watcher import Watcher

    Watcher().start()


class _ImportObserver:
    """An import finder that finds nothing, but records the environment of each slow import."""

    def __init__(self) -> None:
        extra = os.environ.get("RINGKEEPER_PRELOAD", "").split(",")
        self._awaited = {*SLOW_MODULES, *extra}
        self._environment = dict(os.environ)
        self._path = list(sys.path)
        self._pid = os.getpid()
        self._imports: list[dict[str, object]] = []

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name not in self._awaited or os.getpid() != self._pid:
            return
        self._awaited.remove(name)
        try:
            self._note(name)
            if name == "torch":
                _watch()
        except Exception as error:
            sys.stderr.write(f"ringkeeper: the Python hook steps aside: {error!r}\n")

    def _note(self, name: str) -> None:
        from .warm_spare import save_import_list

        before, now = self._environment, os.environ
        changes = {key: now.get(key) for key in {*before, *now} if before.get(key) != now.get(key)}
        folders = [os.path.abspath(entry) for entry in sys.path if entry not in self._path]
        self._imports.append({"module": name, "environment": changes, "folders": folders})
        save_import_list(before, self._imports)
