"""The hook in a Python server, such as vLLM: a rank logs its imports, and a spare makes them."""

from __future__ import annotations

import multiprocessing.util
import os
import sys
from collections.abc import Callable, Sequence

from . import PARKED, SERVER, fast_load, import_log, launch


def start() -> None:
    # Otherwise `torch.cuda.is_available()`, which many modules call at import, starts CUDA.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    if PARKED in os.environ:
        _become_spare()
    # A server that this one starts is not the rank.
    del os.environ[SERVER]
    import_log.begin()
    follow()
    fast_load.apply()


def follow() -> None:
    """Logs the imports of this process, and of the children that it spawns."""
    import_log.Recorder()
    intercept_spawning(lambda *_: None)


def intercept_spawning(fork: Callable[[Sequence[str], Sequence[int]], int | None]) -> None:
    """Has `multiprocessing` offer each child to `fork`, and log the imports of those it spawns."""
    spawn = multiprocessing.util.spawnv_passfds
    prelude = (
        f"import sys; sys.path.insert(0, {launch.HOOK_FOLDER!r}); import ringkeeper_hook.server; "
        "del sys.path[0]; ringkeeper_hook.server.follow(); "
    )

    def start_child(path: bytes, args: Sequence[str], passfds: Sequence[int]) -> int:
        if list(args[-3::2]) != ["-c", "--multiprocessing-fork"]:
            return spawn(path, args, passfds)
        return fork(args, passfds) or spawn(
            path, [*args[:-2], prelude + args[-2], args[-1]], passfds
        )

    multiprocessing.util.spawnv_passfds = start_child  # type: ignore[assignment]


def _become_spare() -> None:
    """Runs `spare.py` in place of the server, since a child forked here would be inside `site`."""
    words = launch.command_line()
    program = len(words) - len(sys.argv) - (sys.argv[0] == "-m")
    spare = os.path.join(launch.HOOK_FOLDER, "spare.py")
    os.execv(sys.executable, [sys.executable, *words[1:program], spare, *words[program:]])
