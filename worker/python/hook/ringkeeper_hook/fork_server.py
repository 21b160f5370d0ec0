"""Gives the children that `multiprocessing` spawns the imports of a spare.

The server itself is never forked for this, since it has threads and may have started CUDA. Before
it runs any code of its own it forks a fork server, which has one thread and only waits. Asked for a
child, that forks twice, and the asking process adopts the orphan as a subreaper. So the child has
the parent, environment and descriptors that spawning would have given it, and its own fork server.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import sys
import threading
from collections.abc import Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import NamedTuple

from . import launch
from .import_inputs import ImportInputs

_SET_CHILD_SUBREAPER, _GET_CHILD_SUBREAPER = 36, 37


class Child(NamedTuple):
    """What a spawned interpreter would have been started with."""

    #: Python's own arguments, which end with `-c`, the code and `--multiprocessing-fork`.
    arguments: list[str]
    environment: dict[str, str]
    folder: str
    processors: set[int]
    descriptors: list[int]


class ForkServer:
    def __init__(self, inputs: ImportInputs) -> None:
        self._inputs = inputs
        self._connection: Connection | None = None
        self._owner = 0
        self._lock = threading.Lock()

    def start(self) -> Child | None:
        """Forks the fork server, and returns None. Each child returns from here too, as itself."""
        child = None
        while True:
            ours, theirs = Pipe()
            if os.fork():
                theirs.close()
                self._connection, self._owner = ours, os.getpid()
                return child
            ours.close()
            # A pipe that stayed open here would hide the child's death from its parent.
            for number in child.descriptors[3:] if child else []:
                os.close(number)
            child = _serve(theirs)

    def fork(self, arguments: Sequence[str], descriptors: Sequence[int]) -> int | None:
        """Starts a child and returns its pid. Returns None if it has to be spawned after all."""
        if not self._connection or self._owner != os.getpid():
            return None
        if os.fsdecode(arguments[0]) != sys.executable:
            return _decline("it runs another program than its parent's Python")
        if stale := self._inputs.find_stale(os.environ):
            return _decline(f"its {stale} differs from the one that the imports saw")
        numbers = sorted({0, 1, 2, *map(int, descriptors)})
        processors = os.sched_getaffinity(0)
        child = Child(list(arguments[1:]), dict(os.environ), os.getcwd(), processors, numbers)
        with self._lock, _Subreaper():
            try:
                self._connection.send(child)
                for number in numbers:
                    send_handle(self._connection, number, 0)
                return int(self._connection.recv())
            except (OSError, EOFError):
                self._connection = None
                return _decline("the fork server has gone")


def _decline(reason: str) -> int | None:
    launch.report_start(is_warm=True, warning=f"a child process starts cold, since {reason}")
    return None


def _serve(connection: Connection) -> Child:
    """Forks a child for each request. Returns only in a child, and exits when the owner has."""
    try:
        while True:
            child: Child = connection.recv()
            received = [recv_handle(connection) for _ in child.descriptors]
            pid_reader, pid_writer = os.pipe()
            if not (between := os.fork()):
                if pid := os.fork():
                    os.write(pid_writer, str(pid).encode())
                    os._exit(0)
                connection.close()
                os.close(pid_reader)
                os.close(pid_writer)
                _take_over(child, received)
                return child
            for descriptor in (*received, pid_writer):
                os.close(descriptor)
            # Once the process in between has been reaped, the child has its new parent.
            os.waitpid(between, 0)
            with open(pid_reader, "rb", buffering=0) as pipe:
                connection.send(int(pipe.read(32)))
    except BaseException:
        os._exit(0)


def _take_over(child: Child, received: list[int]) -> None:
    launch.assign(launch.differences(os.environ, child.environment))
    os.chdir(child.folder)
    os.sched_setaffinity(0, child.processors)
    # The descriptors first move out of the way, since one may have the number that another needs.
    moved = [fcntl.fcntl(it, fcntl.F_DUPFD, max(child.descriptors) + 1) for it in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(moved, child.descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)


class _Subreaper:
    """Makes this process the parent of the descendants that are orphaned within the block."""

    def __enter__(self) -> None:
        self._prctl, self._before = ctypes.CDLL(None).prctl, ctypes.c_int()
        self._prctl(_GET_CHILD_SUBREAPER, ctypes.byref(self._before))
        self._prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))

    def __exit__(self, *_: object) -> None:
        self._prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(self._before.value))
