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
import resource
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
    umask: int
    processors: set[int]
    limits: dict[int, tuple[int, int]]
    descriptors: list[int]

    @classmethod
    def of_this_process(cls, arguments: Sequence[str], descriptors: Sequence[int]) -> Child:
        # `os.umask` can be read only by setting it, which other threads would notice.
        with open("/proc/self/status", errors="replace") as status:
            umask = next(int(line.split()[1], 8) for line in status if line.startswith("Umask:"))
        limits = [value for name, value in vars(resource).items() if name.startswith("RLIMIT_")]
        return cls(
            arguments=list(arguments),
            environment=dict(os.environ),
            folder=os.getcwd(),
            umask=umask,
            processors=os.sched_getaffinity(0),
            limits={limit: resource.getrlimit(limit) for limit in limits},
            descriptors=sorted({0, 1, 2, *map(int, descriptors)}),
        )


class ForkServer:
    def __init__(self, inputs: ImportInputs) -> None:
        self._inputs = inputs
        self._connection: Connection | None = None
        self._owner = 0
        self._lock = threading.Lock()

    def start(self) -> Child | None:
        """Forks the fork server, and returns None. Each child returns from here too, as itself."""
        sys.stdout.flush()
        child: Child | None = None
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
            return _decline(f"the imports were made under another {stale}")
        child = Child.of_this_process(arguments[1:], descriptors)
        with self._lock, _Subreaper():
            try:
                self._connection.send(child)
                for number in child.descriptors:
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
    while True:
        try:
            child: Child = connection.recv()
            received = [recv_handle(connection) for _ in child.descriptors]
            if not (pid := _fork_orphan()):
                break
            for descriptor in received:
                os.close(descriptor)
            connection.send(pid)
        except BaseException:
            os._exit(0)
    connection.close()
    _take_over(child, received)
    return child


def _fork_orphan() -> int:
    """Like `os.fork`, but the child belongs to the nearest subreaper once the caller has its pid."""
    reader, writer = Pipe(duplex=False)
    with reader, writer:
        if not (between := os.fork()):
            if pid := os.fork():
                writer.send(pid)
                os._exit(0)
            return 0
        writer.close()
        os.waitpid(between, 0)
        return int(reader.recv())


def _take_over(child: Child, received: list[int]) -> None:
    launch.assign(launch.differences(os.environ, child.environment))
    os.chdir(child.folder)
    os.umask(child.umask)
    os.sched_setaffinity(0, child.processors)
    for limit, values in child.limits.items():
        resource.setrlimit(limit, values)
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
