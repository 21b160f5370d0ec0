"""The thread that turns torch's records into counters, and keeps notes for an incident."""

from __future__ import annotations

import _thread
import atexit
import os
import sys
import time
from typing import Callable

from . import threads
from .flight_recorder import Group, Recorder
from .page import COLLECTIVES, OTHER_WAITS, Page

_POLL_EVERY = 0.1
_CONFIRM_AFTER = 0.02
#: How often notes are written. A rank that is stopped or holds the GIL cannot be asked for them.
_NOTE_EVERY = 2.0


class Watcher:
    def __init__(self) -> None:
        self._page = Page(os.environ["RINGKEEPER_PAGE"])
        self._notes = os.environ.get("RINGKEEPER_NOTES")
        #: How long a group is still before its entries are read. It is well within the timeout, so
        #: that the node does not mistake the reading for the rank's own work.
        self._entries_after = int(os.environ.get("RINGKEEPER_COLLECTIVE_TIMEOUT_MS", "1000")) / 4000
        self._main_thread = _thread.get_ident()
        self._pid = os.getpid()
        #: The id of a made-up communicator that shows any wait which no group's counters do, so
        #: that this rank is not blamed for it.
        self._other_wait = int.from_bytes(os.urandom(8), "big")
        self._counted: set[int] = set()
        #: The threads that seemed to wait for a gloo message at the last poll.
        self._blocked_threads: set[int] = set()
        self._reported_unseen: set[str] = set()
        self._recorder: Recorder | None = None
        self._noted_at = 0.0
        self._noted: list[str] = []
        self._is_in_rendezvous = False
        self._lock = _thread.allocate_lock()
        self._has_stopped = False

    def start(self) -> None:
        atexit.register(self._stop)
        # Avoid `threading`, where the script could see the thread.
        _thread.start_new_thread(self._run, ())

    def _run(self) -> None:
        is_confirming = False
        while not self._has_stopped:
            time.sleep(_CONFIRM_AFTER if is_confirming else _POLL_EVERY)
            with self._lock:
                self._run_guarded(self._poll, self._poll_before_init)
            groups = self._recorder.groups if self._recorder else []
            is_confirming = not is_confirming and any(it.may_be_waiting for it in groups)

    def _stop(self) -> None:
        """Stops polling at exit. A thread that is inside torch at shutdown aborts the process."""
        if os.getpid() == self._pid and self._lock.acquire(timeout=5):
            self._run_guarded(self._poll_at_exit, self._withdraw)
            self._has_stopped = True
            self._lock.release()

    def _run_guarded(self, poll: Callable[[Recorder], None], otherwise: Callable[[], None]) -> None:
        """Calls `poll` once the script has made a process group, and `otherwise` until then."""
        torch = sys.modules.get("torch")
        if self._has_stopped or not torch:
            return
        try:
            distributed = sys.modules.get("torch.distributed")
            if not self._recorder and getattr(distributed, "is_initialized", bool)():
                self._recorder, self._noted_at = Recorder(torch), 0.0
            if self._recorder:
                poll(self._recorder)
                self._report_unseen(self._recorder, torch.__version__)
            else:
                otherwise()
        except Exception as error:
            self._has_stopped = True
            self._withdraw()
            version = getattr(torch, "__version__", "of this version")
            sys.stderr.write(
                f"ringkeeper: the Python hook does not know torch {version}, and steps "
                f"aside ({error!r}). Exits and freezes are still seen, but a stuck rank is not.\n"
            )

    def _report_unseen(self, recorder: Recorder, version: str) -> None:
        for backend in sorted(recorder.unseen_backends - self._reported_unseen):
            self._reported_unseen.add(backend)
            sys.stderr.write(
                f"ringkeeper: the Python hook cannot see the collectives of a {backend} group in "
                f"torch {version}, so it cannot name a rank that is stuck there. It reads gloo and "
                "NCCL outside CUDA graphs, and needs TORCH_FR_BUFFER_SIZE to be above 0.\n"
            )

    def _withdraw(self) -> None:
        """Takes back all that the hook has said, since nothing will keep it true."""
        self._page.clear()
        self._note([])

    def _poll_before_init(self) -> None:
        now, is_waiting = time.monotonic(), threads.is_in_rendezvous(self._main_thread)
        self._page.set_busy(threads.is_at_long_work(self._main_thread))
        if is_waiting != self._is_in_rendezvous or now - self._noted_at >= _NOTE_EVERY:
            self._is_in_rendezvous, self._noted_at = is_waiting, now
            lines = threads.describe_stack(self._main_thread)
            # The controller looks for this line.
            lines += ["waits in init_process_group"] if is_waiting else []
            self._note([*lines, *threads.describe_exception(self._main_thread)])

    def _poll(self, recorder: Recorder) -> None:
        now = time.monotonic()
        recorder.read_totals(now)
        groups = recorder.groups
        still_for = min((now - group.moved_at for group in groups), default=0.0)
        needs_entries = any(
            (now - group.moved_at if group.is_waiting else still_for) >= self._entries_after
            for group in groups
            if not group.is_exact
        )
        if needs_entries:
            recorder.read_entries(now)
        awaits_message = self._awaits_message(groups, is_still=still_for > 0)
        self._publish(groups, awaits_message)
        self._page.set_busy(still_for > 0 and threads.is_at_long_work(self._main_thread))
        if needs_entries or now - self._noted_at >= _NOTE_EVERY:
            self._noted_at = now
            lines = [*threads.describe_stack(self._main_thread), *_describe_collectives(groups)]
            lines += ["waits for a message"] if awaits_message else []
            self._note([*lines, *threads.describe_exception(self._main_thread)])

    def _poll_at_exit(self, recorder: Recorder) -> None:
        recorder.read_totals(0.0)
        recorder.read_entries(time.monotonic())
        self._publish(recorder.groups, awaits_message=False)
        self._page.set_busy(False)
        self._note(_describe_collectives(recorder.groups))

    def _awaits_message(self, groups: list[Group], is_still: bool) -> bool:
        """Whether the rank is held up by a send or a receive.

        NCCL waits on the GPU, so an open message is a wait. gloo's stays open until the script waits
        for it, even once it has arrived, so it counts only while a thread is blocked there.
        """
        may_await_gloo = any(it.backend == "gloo" and it.may_have_open_message for it in groups)
        blocked = threads.awaiting_gloo_message() if is_still and may_await_gloo else set()
        blocked_before, self._blocked_threads = self._blocked_threads, blocked
        awaits_nccl = any(it.backend != "gloo" and it.has_open_message for it in groups)
        return awaits_nccl or bool(blocked & blocked_before)

    def _publish(self, groups: list[Group], awaits_message: bool) -> None:
        uncounted = (it for it in groups if it.communicator not in self._counted)
        waits_otherwise = awaits_message or any(it.is_waiting for it in uncounted)
        # Messages that torch does not record show as progress here. The last may still be open.
        finished = sum(max(0, it.operations - 1) for it in groups if not it.records_messages)
        # Count this one first, so that it has a slot however many groups there are.
        self._page.count(OTHER_WAITS, self._other_wait, finished + waits_otherwise, finished)
        counted = {
            it.communicator
            for it in groups
            if self._page.count(COLLECTIVES, it.communicator, it.entered, it.finished)
        }
        for communicator in self._counted - counted:
            self._page.forget(communicator)
        self._counted = counted

    def _note(self, lines: list[str]) -> None:
        # Writing counts as the rank's own I/O, so notes that differ only in time are kept.
        content = [line for line in lines if not line.startswith(threads.STACK_HEADING)]
        if not self._notes or content == self._noted:
            return
        text = "".join(f"{line[:200]}\n" for line in lines).encode(errors="replace")
        try:
            # Overwrite and then truncate, so that a reader never finds the file empty.
            with open(os.open(self._notes, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(text)
                file.truncate()
            self._noted = content
        except OSError:
            pass  # A full disk costs the evidence, and nothing else.


def _describe_collectives(groups: list[Group]) -> list[str]:
    lines = []
    for group in sorted(groups, key=lambda it: (it.is_waiting, it.moved_at))[-4:]:
        state = "waits in" if group.is_waiting else "has entered"
        lines.append(f"{state} collective {group.entered} of {group.backend} group {group.name}")
        lines.extend(f"  {collective}" for collective in group.latest)
    return lines
