"""The warm spare of a Python server. It imports what the rank's processes did, and then waits.

It never holds CUDA or a second thread. If an import starts either, the spare starts over, and
leaves that import and all later ones to the restart.
"""

from __future__ import annotations

import builtins
import gc
import importlib
import json
import os
import runpy
import sys
import time
from importlib.machinery import SourceFileLoader
from typing import NoReturn

from . import PARKED, SERVER, fast_load, fork_safety, import_log, launch, server
from .fork_server import Child, ForkServer
from .import_inputs import ImportInputs

#: Holds why the spare has started over, as a JSON list.
_RETRIES = "RINGKEEPER_SPARE_RETRIES"
_MAX_RETRIES = 3
#: Wrappers such as version managers change these between the launch and Python's start.
_SEARCH_PATHS = ("PATH", "PYTHONPATH")


def main() -> None:
    spare = _Spare()
    spare.preload()
    spare.wake(launch.receive_environment())
    threads = os.environ.get("OMP_NUM_THREADS")
    forks = ForkServer(spare.inputs)
    server.intercept_spawning(forks.fork)
    if child := forks.start():
        _run_child(child, threads)
    else:
        fast_load.apply()
        _run_server(spare.program)


class _Spare:
    def __init__(self) -> None:
        self.inputs = ImportInputs()
        self._retries: list[str] = json.loads(os.environ.pop(_RETRIES, "[]"))
        self._launched = dict(os.environ)
        #: The server's script, or `-m` and its module.
        self.program = sys.argv[1 : 3 if sys.argv[1] == "-m" else 2]
        sys.argv[:] = [self.program[0], *sys.argv[1 + len(self.program) :]]
        script_folder = os.path.dirname(os.path.realpath(self.program[0]))
        first = os.getcwd() if self.program[0] == "-m" else script_folder
        sys.path[:] = [entry for entry in sys.path if entry != launch.HOOK_FOLDER]
        if not getattr(sys.flags, "safe_path", False):
            sys.path.insert(0, first)

    def preload(self) -> None:
        began, known = time.monotonic(), len(sys.modules)
        imports = import_log.read() if len(self._retries) < _MAX_RETRIES else []
        import_log.begin()
        recorder = import_log.Recorder()
        recorder.inspect = self._inspect
        gc.disable()
        for step in imports:
            if step.module not in sys.modules:
                self._import(step)
        recorder.inspect = None
        self.inputs.freeze()
        # The server's collections then skip these objects, and do not copy their pages.
        gc.collect()
        gc.freeze()
        gc.enable()
        count, took = len(sys.modules) - known, time.monotonic() - began
        launch.log(f"a replacement is parked, with {count} modules imported in {took:.1f} s")

    def _import(self, step: import_log.Import) -> None:
        """Imports a module as the rank did, and keeps only the changes that the import made."""
        variables, path = {name: os.environ.get(name) for name in step.environment}, sys.path[:]
        launch.assign(step.environment)
        sys.path[:] = step.path
        try:
            with self.inputs.watch():
                importlib.import_module(step.module)
        except BaseException as error:
            # Only the code that made a module can find it again, if it is in no file.
            if not (isinstance(error, ModuleNotFoundError) and error.name == step.module):
                self._start_over(f"importing {step.module} ahead failed: {error!r}")
        unchanged = (it for it in variables if os.environ.get(it) == step.environment[it])
        launch.assign({name: variables[name] for name in unchanged})
        added = [entry for entry in sys.path if entry not in step.path and entry not in path]
        ahead = [entry for entry in added if sys.path.index(entry) < len(added)]
        sys.path[:] = [*ahead, *path, *(entry for entry in added if entry not in ahead)]

    def _inspect(self, module: str) -> None:
        if hazard := fork_safety.find_hazard():
            self._start_over(f"importing {module} starts {hazard}")

    def _start_over(self, reason: str) -> NoReturn:
        """Executes the spare again. The log now holds only the imports that came to no harm."""
        launch.log(f"the replacement starts over with fewer imports, since {reason}")
        environment = {**self._launched, _RETRIES: json.dumps([*self._retries, reason])}
        os.execve(sys.executable, launch.command_line(), environment)

    def wake(self, wanted: dict[str, str]) -> None:
        """Takes the launch's arguments and variables, or else executes its command cold."""
        wanted = {name: it for name, it in wanted.items() if name not in _SEARCH_PATHS}
        launched = {**self._launched, **wanted}
        del launched[PARKED]
        launch.assign(launch.differences(self._launched, launched))
        old, new = json.loads(self._launched[SERVER]), json.loads(launched[SERVER])
        if reason := self._find_cold_reason(old, new):
            launch.report_start(is_warm=False, warning=f"this restart is cold, since {reason}")
            path = filter(None, [launch.HOOK_FOLDER, launched.get("PYTHONPATH")])
            os.execvpe(new[0], new, {**launched, "PYTHONPATH": ":".join(path)})
        if self._retries:
            warning = f"only some imports were made ahead, since {self._retries[0]}"
            launch.report_start(is_warm=True, warning=warning)
        sys.argv[1:] = new[len(old) - len(sys.argv) + 1 :]
        _show_in_proc(old, new)
        del os.environ[SERVER], launched[SERVER]
        import_log.note_launch(launched)

    def _find_cold_reason(self, old: list[str], new: list[str]) -> str | None:
        fixed = len(old) - len(sys.argv) + 1
        if old != new and (old[:fixed] != new[:fixed] or old[fixed:] != sys.argv[1:]):
            return "the command has changed, and not only in the server's own arguments"
        if old != new and (reader := self.inputs.argument_reader):
            return f"{reader} reads the server's arguments during an import"
        if stale := self.inputs.find_stale(os.environ):
            return f"the imports were made under another {stale}"
        if hazard := fork_safety.find_hazard():
            return f"the imports have started {hazard}"
        return None


def _show_in_proc(old: list[str], new: list[str]) -> None:
    """Has `ps` show the new ports. The kernel reads a command line from the process's memory."""
    pairs = zip(map(os.fsencode, old), map(os.fsencode, new))
    changes = {before: after for before, after in pairs if len(before) == len(after)}
    words = [changes.get(word, word) for word in map(os.fsencode, launch.command_line())]
    try:
        with open("/proc/self/stat") as stat:
            address = int(stat.read().rpartition(")")[2].split()[45])  # This is `arg_start`.
        with open("/proc/self/mem", "wb", buffering=0) as memory:
            memory.seek(address)
            memory.write(b"\0".join(words))
    except OSError:
        pass  # Only `ps` is misled.


def _empty_main() -> dict[str, object]:
    variables = vars(sys.modules["__main__"])
    variables.clear()
    variables.update(__name__="__main__", __builtins__=builtins)
    variables.update(dict.fromkeys(["__doc__", "__package__", "__loader__", "__spec__"]))
    return variables


def _run_server(program: list[str]) -> None:
    """Runs the program in `__main__`, as Python itself would."""
    variables = _empty_main()
    if program[0] == "-m":
        runpy._run_module_as_main(program[1])  # type: ignore[attr-defined]
    else:
        path = os.path.abspath(program[0])
        loader = SourceFileLoader("__main__", path)
        variables.update(__file__=path, __loader__=loader)
        exec(loader.source_to_code(loader.get_data(path), path), variables)  # noqa: S102


def _run_child(child: Child, threads_at_import: str | None) -> None:
    threads, torch = os.environ.get("OMP_NUM_THREADS", ""), sys.modules.get("torch")
    if torch and threads != threads_at_import and threads.isdigit():
        torch.set_num_threads(int(threads))
    # Python reseeds only its own `random` at a fork.
    if random := sys.modules.get("numpy.random"):
        random.seed()
    sys.argv[:] = ["-c", child.arguments[-1]]
    exec(child.arguments[-2], _empty_main())  # noqa: S102
