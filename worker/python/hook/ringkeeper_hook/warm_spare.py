"""A warm spare: a second copy of the rank, which makes its slow imports before any fault.

It waits inside `sitecustomize`, so once it is woken Python runs the script as it always does. It is
a process of its own and no fork, so it shares no random state, OpenMP pool or CUDA context. It
imports only what the rank has, under the variables that the rank had then. Where that cannot be
made the same as a cold start, it starts cold.
"""

from __future__ import annotations

import json
import os
import select
import sys
import time
from collections.abc import Mapping
from typing import Any

from .launch import assign, receive_environment, report_start

_IMPORT_LIST_VERSION = 1
#: The memory that must be free for each rank of the node. A spare with torch takes about 0.4 GiB.
_MIN_FREE_BYTES = 1 << 30
_STORE_TIMEOUT = 0.5
#: Prefixes of the variables that differ between launches. None is read at import.
_PER_LAUNCH = ("MASTER_", "TORCHELASTIC_", "RINGKEEPER_", "NCCL_RAS_ADDR")


def _import_list_path(environment: Mapping[str, str]) -> str:
    folder, rank = environment["RINGKEEPER_SHARED_MEMORY"], environment["RANK"]
    return os.path.join(folder, f"python-imports-{rank}.json")


def save_import_list(environment: Mapping[str, str], imports: list[dict[str, object]]) -> None:
    try:
        path = _import_list_path(environment)
        with open(f"{path}.{os.getpid()}", "w") as temporary:
            json.dump({"version": _IMPORT_LIST_VERSION, "imports": imports}, temporary)
        os.replace(temporary.name, path)
    except (KeyError, OSError):
        pass  # With no list, a spare preloads nothing.


def _load_import_list() -> list[Any]:
    try:
        with open(_import_list_path(os.environ)) as file:
            saved = json.load(file)
    except (KeyError, OSError):
        return []
    return list(saved["imports"]) if saved["version"] == _IMPORT_LIST_VERSION else []


def park() -> None:
    """Preloads modules until this process is told to become the rank, and then returns."""
    import subprocess

    original, imports = dict(os.environ), _Preloader()
    while not select.select([0], [], [], 0 if imports.import_next() else 1)[0]:
        pass
    order = receive_environment()

    describe = json.loads(original["RINGKEEPER_PARKED"])
    launch = json.loads(subprocess.check_output(describe, env=order, timeout=60))
    command, wanted = launch["command"], launch["environment"]
    cold_reason = imports.cold_reason or _find_difference(original, wanted)
    if cold_reason:
        report_start(is_warm=False, warning=f"this restart is cold, since {cold_reason}")
        os.execvpe(command[0], command, wanted)
    assign({key: wanted.get(key) for key in {*original, *wanted} if key.startswith(_PER_LAUNCH)})
    if os.environ["RANK"] != "0" and "torch" in sys.modules:
        _await_store()


def _await_store() -> None:
    """Waits for rank 0's store, since torch sleeps half a second after a refused connection."""
    import socket

    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    deadline = time.monotonic() + _STORE_TIMEOUT
    while time.monotonic() < deadline:
        try:
            return socket.create_connection(address, _STORE_TIMEOUT).close()
        except OSError:
            time.sleep(0.005)


def _find_difference(original: Mapping[str, str], wanted: Mapping[str, str]) -> str | None:
    for key, value in wanted.items():
        # Version managers change PATH before Python starts, and the hook has changed PYTHONPATH.
        if original.get(key) != value and not key.startswith((*_PER_LAUNCH, "PATH", "PYTHONPATH")):
            return f"{key} has changed"
    return None


class _Preloader:
    def __init__(self) -> None:
        #: Why the restart must be cold, once this process differs from a fresh one.
        self.cold_reason: str | None = None
        self._tried: set[str] = set()

    def import_next(self) -> bool:
        """Preloads one module. Returns False if there is none to load for now."""
        step = next((it for it in _load_import_list() if it["module"] not in self._tried), None)
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        if not step or self.cold_reason or _free_bytes() < ranks * _MIN_FREE_BYTES:
            return False
        module, changes = step["module"], step["environment"]
        self._tried.add(module)
        # Restore the variables afterwards, so the script finds what it would after a cold start.
        undo = {key: os.environ.get(key) for key in changes}
        assign(changes)
        try:
            __import__(module)
            self.cold_reason = _find_hidden_module(step["folders"]) or _find_cuda()
        except Exception as error:
            self.cold_reason = f"importing {module} ahead failed: {error!r}"
        assign(undo)
        return True


def _find_hidden_module(folders: list[str]) -> str | None:
    """Finds a preloaded module that shadows one in the script's folders, not yet on the path."""
    for folder in filter(os.path.isdir, folders):
        for entry in os.listdir(folder):
            name, path = entry.partition(".")[0], os.path.join(folder, entry)
            is_module = entry.endswith((".py", ".so")) or os.path.exists(f"{path}/__init__.py")
            loaded = getattr(sys.modules.get(name), "__file__", None)
            if is_module and loaded and not loaded.startswith(path) and name != "sitecustomize":
                return f"{path} has the name of another module"
    return None


def _find_cuda() -> str | None:
    cuda = sys.modules.get("torch.cuda")
    return "an import started CUDA" if cuda and cuda.is_initialized() else None


def _free_bytes() -> int:
    """The memory that is free on the machine and under this process's cgroup limits."""
    free = _read_number("/proc/meminfo", "MemAvailable:") * 1024
    try:
        with open("/proc/self/cgroup") as file:
            group = "/sys/fs/cgroup" + file.read().rpartition("0::")[2].strip()
        if os.path.basename(group).startswith("ringkeeper-"):
            group = os.path.dirname(group)  # The rank's own cgroup has no file for a limit.
        while group.startswith("/sys/fs/cgroup"):
            with open(f"{group}/memory.max") as file:
                limit = file.read().strip()
            if limit != "max":
                used = sum(_read_number(f"{group}/memory.stat", it) for it in ("anon", "shmem"))
                free = min(free, int(limit) - used)
            group = os.path.dirname(group)
    except OSError:
        pass  # The root group has no limit.
    return free


def _read_number(path: str, name: str) -> int:
    with open(path) as file:
        return next((int(words[1]) for words in map(str.split, file) if words[0] == name), 0)
