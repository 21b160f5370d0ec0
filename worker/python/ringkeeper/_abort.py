"""Aborts an epoch's process groups, so that every thread that waits in one is released."""

import contextlib
import gc
import os
import socket
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from . import _native

#: How long each part of an abort may take, as in the Rust SDK.
_DEADLINE_SECONDS = 10


@contextlib.contextmanager
def deadline(action: str, cause: BaseException | None = None) -> Iterator[None]:
    """Kills the process if the block hangs. Nothing else would print `cause` then."""
    last_words = "".join(traceback.format_exception(cause)) if cause else ""
    last_words += f"ringkeeper: {action} has hung for {_DEADLINE_SECONDS} s; killing this rank\n"
    timer = _native.KillTimer(_DEADLINE_SECONDS, last_words)
    try:
        yield
    finally:
        timer.cancel()


class NcclAborts:
    """The aborts of NCCL groups, which all run at once, each on a thread of its own.

    One by one they can deadlock, since an abort waits for the GPU, on which another group's kernel
    may hang. An abort also waits until the CUDA graphs that captured its group are destroyed, so
    the thread that holds them must stay free. torch's `_abort_process_group` gives neither: it
    blocks, and its `ncclGroupStart` does not reach the aborts.
    """

    def __init__(self, distributed: Any) -> None:
        self._world = distributed.distributed_c10d._world
        self._threads: dict[Any, threading.Thread] = {}

    @property
    def have_started(self) -> bool:
        return bool(self._threads)

    def start(self, cause: BaseException | None) -> None:
        """Starts to abort the groups that are not being aborted yet."""
        for group, backends in list(self._world.pg_backend_config.items()):
            if "nccl" in backends and group not in self._threads:
                thread = threading.Thread(target=_abort, args=(group, cause), daemon=True)
                thread.start()
                self._threads[group] = thread

    def join(self) -> None:
        while self._threads:
            self._threads.popitem()[1].join()


def _abort(group: Any, cause: BaseException | None) -> None:
    with deadline("NCCL's abort, which waits until no CUDA graph uses the group,", cause):
        group.abort()


def release_frames(error: BaseException) -> None:
    """Frees the variables that `error` and its causes keep alive. The tracebacks still print."""
    errors, seen = [error], set()
    while errors:
        error = errors.pop()
        if id(error) not in seen:
            seen.add(id(error))
            traceback.clear_frames(error.__traceback__)
            errors.extend(it for it in (error.__cause__, error.__context__) if it)
    gc.collect()


class Connections:
    """The sockets of gloo and of the store, which can be aborted only by shutting them down."""

    def __init__(self) -> None:
        self._known: set[tuple[int, str]] = set()
        self._before: set[tuple[int, str]] | None = None

    @property
    def is_collecting(self) -> bool:
        return self._before is not None

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        before = self._before = _sockets()
        try:
            yield
        finally:
            self._known, self._before = self._known | (_sockets() - before), None

    def shut_down(self) -> None:
        before, present = self._before, _sockets()
        for descriptor, name in (
            present & self._known if before is None else present - (before - self._known)
        ):
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as copy:
                # The descriptor's number may have been reused for another socket meanwhile.
                if (
                    os.readlink(f"/proc/self/fd/{copy.fileno()}") == name
                    and copy.family != socket.AF_UNIX
                ):
                    copy.getpeername()  # Fails for a listener, which is left alone.
                    copy.shutdown(socket.SHUT_RDWR)


def _sockets() -> set[tuple[int, str]]:
    found = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            name = os.readlink(f"/proc/self/fd/{descriptor}")
            if name.startswith("socket:"):
                found.add((int(descriptor), name))
    return found
