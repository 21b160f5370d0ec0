"""Looks at what the script's threads are doing, without touching their variables."""

from __future__ import annotations

import dis
import functools
import os
import sys
import threading
import time
import traceback
from types import CodeType, FrameType

STACK_HEADING = "Python stack at"
_MAX_FRAMES_SHOWN = 12
_MAX_MESSAGE_LINES = 4
#: A chain of exceptions may be a loop.
_MAX_EXCEPTIONS_FOLLOWED = 16
#: Code that may take long without using the processor: it waits for a compiler, or for storage.
_LONG_WORK = (
    "/torch/_dynamo/convert_frame.py",
    "/torch/_inductor/async_compile.py",
    "/torch/_inductor/compile_fx.py",
    "/torch/utils/cpp_extension.py",
    "/torch/serialization.py",
    "/torch/distributed/checkpoint/",
    "/safetensors/",
)
#: The number of the system call `futex`.
_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(os.uname().machine)


def is_at_long_work(thread: int) -> bool:
    frames = traceback.walk_stack(sys._current_frames().get(thread))
    return any(part in it.f_code.co_filename for it, _ in frames for part in _LONG_WORK)


def is_in_rendezvous(thread: int) -> bool:
    codes = (it.f_code for it, _ in traceback.walk_stack(sys._current_frames().get(thread)))
    return any(
        it.co_name == "init_process_group" and "/torch/distributed/" in it.co_filename
        for it in codes
    )


def describe_stack(thread: int) -> list[str]:
    frame = sys._current_frames().get(thread)
    lines = [f"{STACK_HEADING} {time.strftime('%H:%M:%SZ', time.gmtime())}, innermost last:"]
    frames = traceback.extract_stack(frame, _MAX_FRAMES_SHOWN) if frame else ()
    return [*lines, *(f"  {_describe_frame(it)}" for it in frames)]


def describe_exception(thread: int) -> list[str]:
    """The first of the exceptions that a thread is handling, as in a `finally`.

    It needs Python 3.10. The controller looks for the words that the first line starts with.
    """
    handled: object = sys._current_exceptions().get(thread) if sys.version_info >= (3, 10) else None
    error = handled[1] if isinstance(handled, tuple) else handled
    if not isinstance(error, Exception):
        return []
    for _ in range(_MAX_EXCEPTIONS_FOLLOWED):
        if error.__context__ is not None and not error.__suppress_context__:
            error = error.__context__
    first, *rest = "".join(traceback.format_exception_only(type(error), error)).splitlines()
    raised_at = traceback.extract_tb(error.__traceback__, -1)
    return [
        f"is handling an exception: {first}",
        *(f"  {line}" for line in rest[:_MAX_MESSAGE_LINES]),
        *(f"  raised at {_describe_frame(it)}" for it in raised_at),
    ]


def _describe_frame(frame: traceback.FrameSummary) -> str:
    file = frame.filename.rpartition("/site-packages/")[2]
    return f"{file}:{frame.lineno} in {frame.name}: {frame.line}"


def awaiting_gloo_message() -> set[int]:
    """The ids of the threads that seem to be blocked in `wait` of a gloo send or receive.

    Such a thread is in a native method named `wait`, and sleeps on a futex with a timeout. A store's
    `wait` sleeps on a socket, and that of a future or a collective has no timeout. A thread that
    only waits for the GIL can look the same for a moment, so the caller must ask twice.
    """
    calling = {ident for ident, frame in sys._current_frames().items() if _calls_wait(frame)}
    threads = (it.native_id for it in threading.enumerate() if it.ident in calling)
    return {it for it in threads if it and _may_be_in_timed_futex(it)}


def _calls_wait(frame: FrameType) -> bool:
    return "wait" in frame.f_code.co_names and frame.f_lineno in _lines_with_wait(frame.f_code)


@functools.lru_cache
def _lines_with_wait(code: CodeType) -> set[int | None]:
    starts = dict(dis.findlinestarts(code))
    lines: set[int | None] = set()
    line = None
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset, line)
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and instruction.argval == "wait":
            lines.add(line)
    return lines


def _may_be_in_timed_futex(native_id: int) -> bool:
    """Asks the kernel. Where it does not tell, as in some sandboxes, the answer is yes."""
    try:
        with open(f"/proc/self/task/{native_id}/syscall", encoding="ascii") as file:
            number, *arguments = file.read().split()
    except (OSError, ValueError):
        return True
    return not _FUTEX or (number == _FUTEX and arguments[3] != "0x0")
