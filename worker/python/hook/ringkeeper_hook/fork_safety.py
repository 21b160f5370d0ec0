"""Tells whether this process may be forked.

A fork copies only the calling thread. So a lock that another thread holds stays locked in the
child, and a pool that the child believes to have never answers. CUDA cannot be used after a fork.
"""

from __future__ import annotations

import ctypes
import os
import sys
import time

#: jemalloc hands over its locks at a fork, and the child does without the thread.
_HARMLESS_THREADS = ("jemalloc_bg_thd",)
#: How long the kernel may still list a thread that has been joined.
_THREAD_EXIT_SECONDS = 0.2


def has_started_cuda() -> bool:
    if getattr(sys.modules.get("torch.cuda"), "_initialized", False):
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        # This fails until `cuInit` has been called, and does not call it.
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
    except (OSError, AttributeError):
        return False


def find_hazard() -> str | None:
    """What has been started that makes a fork unsafe, if anything has."""
    if has_started_cuda():
        return "CUDA"
    if _other_threads() and len(sys._current_frames()) == 1:
        _stop_cooperative_pools()
    deadline = time.monotonic() + _THREAD_EXIT_SECONDS
    while _other_threads():
        if time.monotonic() > deadline:
            return "a thread"
        time.sleep(0.001)
    return None


def _stop_cooperative_pools() -> None:
    """Runs the handlers by which libraries such as OpenBLAS stop their pools before a fork.

    Only a fork runs them. Its child exits at once, so it cannot hang.
    """
    libc = ctypes.PyDLL(None)
    fork, leave = libc.fork, libc._exit
    pid = fork()
    if pid == 0:
        leave(0)
    elif pid > 0:
        os.waitpid(pid, 0)


def _other_threads() -> bool:
    threads = (it for it in os.listdir("/proc/self/task") if it != str(os.getpid()))
    return any(_thread_name(it) not in (None, *_HARMLESS_THREADS) for it in threads)


def _thread_name(thread: str) -> str | None:
    try:
        with open(f"/proc/self/task/{thread}/comm") as file:
            return file.read().strip()
    except OSError:
        return None
