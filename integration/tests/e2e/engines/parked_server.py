"""A server like vLLM: it has a thread, spawns a core that spawns a worker, and plays `stand_in.py`.

Each process imports a module of its own from the job's folder, and the server prints which process
had made each import. A file `fail` or `stall` there ends or blocks a start that is warm.
"""

import importlib
import json
import multiprocessing
import os
import runpy
import signal
import sys
import threading
from pathlib import Path

SPAWN = multiprocessing.get_context("spawn")


def describe(part):
    module = importlib.import_module(f"{part}_module")
    return {
        "pid": os.getpid(),
        "parent": os.getppid(),
        "imported_by": module.IMPORTED_BY,
    }


def run_worker(parent):
    parent.send([describe("worker")])
    signal.pause()


def run_core(parent):
    parent.send([describe("core"), *start(run_worker)])
    signal.pause()


def start(target):
    ours, theirs = SPAWN.Pipe()
    SPAWN.Process(target=target, args=(theirs,)).start()
    return ours.recv()


if __name__ == "__main__":
    sys.path.append(os.getcwd())
    server = describe("server")
    is_warm = "spare.py" in Path("/proc/self/cmdline").read_text()
    if is_warm and os.path.exists("fail"):
        os._exit(3)
    if is_warm and os.path.exists("stall"):
        signal.pause()
    threading.Thread(target=signal.pause, daemon=True).start()
    print("processes:", json.dumps([server, *start(run_core)]))
    runpy.run_path(os.path.join(os.path.dirname(__file__), "stand_in.py"))
