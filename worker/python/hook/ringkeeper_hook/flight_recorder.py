"""Reads torch's flight recorder, which sees every collective, also those that DDP makes in C++.

Reading its totals takes microseconds. But they count sends and receives too, and the last
completion may be recorded out of order, so they only show that something moves. Reading the
entries gives the truth and takes tens of milliseconds, so that is done only when nothing moves.
"""

from __future__ import annotations

import hashlib
import json
import weakref
from collections import defaultdict
from typing import Any

#: The name of torch's first NCCL backend, which has a recorder of its own. Where "nccl" means a
#: newer one, that calls itself "nccl2".
_LEGACY_NCCL = "nccl"
_MAX_ENTRIES_SHOWN = 3


class Group:
    """One process group on one backend.

    `is_hooked` says that torch's `FlightRecorderHook` records it, and not the backend itself.
    """

    def __init__(
        self, backend: str, name: str, ranks: list[int], is_hooked: bool, now: float
    ) -> None:
        self.backend, self.name = backend, name
        digest = hashlib.sha256(f"torch {backend} {name} {ranks}".encode()).digest()
        #: The group's id on the counter page, which is the same on all of its ranks.
        self.communicator = int.from_bytes(digest[:8], "big")
        self.records_messages = is_hooked or backend != "gloo"
        #: The backend's own count of calls. It is read only while the recorder misses some.
        self.operations = 0
        self.entered = 0
        self.is_waiting = False
        self.has_open_message = False
        self.moved_at = now
        #: Whether the entries have been read since the totals last changed.
        self.is_exact = True
        self.latest: list[str] = []
        self._enqueued = self._completed = -1
        #: What turns the total into a count. The hook numbers from 0, and the backends from 1.
        self._offset = 1 if is_hooked else 0

    @property
    def finished(self) -> int:
        return max(0, self.entered - self.is_waiting)

    @property
    def is_recorded(self) -> bool:
        return self._enqueued >= 0

    @property
    def may_have_open_message(self) -> bool:
        return self.has_open_message or not self.is_exact or not self.records_messages

    @property
    def may_be_waiting(self) -> bool:
        return not self.is_exact and not self.is_waiting and self._completed != self._enqueued

    def take_operations(self, operations: int, now: float) -> None:
        if operations != self.operations:
            self.operations, self.moved_at = operations, now

    def take_totals(self, status: dict[str, str], now: float) -> None:
        totals = int(status["last_enqueued_collective"]), int(status["last_completed_collective"])
        if totals == (self._enqueued, self._completed):
            # Report a wait only if two reads agree. A rank may exit while a peer's counts are
            # stale.
            self.is_waiting |= self.may_be_waiting
            return
        self._enqueued, self._completed = totals
        self.entered = max(0, self._enqueued + self._offset)
        self.is_waiting = self.has_open_message = self.is_exact = False
        self.moved_at, self.latest = now, []

    def take_entries(self, entries: list[Any]) -> None:
        """Corrects the counts from entries, which must come from the same dump as the totals."""
        self.is_exact = True
        if entries:
            # The legacy NCCL backend never retires the members of a batch. An entry with the same
            # numbers follows them, and tells how the batch stands.
            calls = {(it["collective_seq_id"], it["p2p_seq_id"]): it for it in entries}
            pending = [entry for entry in calls.values() if not _is_over(entry)]
            self.entered = entries[-1]["collective_seq_id"]
            self._offset = self.entered - self._enqueued
            self.is_waiting = any(not entry["is_p2p"] for entry in pending)
            self.has_open_message = any(entry["is_p2p"] for entry in pending)
            self.latest = [_describe(entry) for entry in [*calls.values()][-_MAX_ENTRIES_SHOWN:]]


def _is_over(entry: Any) -> bool:
    return bool(entry["retired"] or entry["state"] == "completed")


def _describe(entry: Any) -> str:
    number = "" if entry["is_p2p"] else f"{entry['collective_seq_id']}: "
    inputs = zip(entry["input_dtypes"], entry["input_sizes"][:3])
    words = [entry["profiling_name"], *(f"{dtype}{shape}" for dtype, shape in inputs)]
    state = "finished" if _is_over(entry) else "open" if entry["is_p2p"] else "waiting"
    return f"{number}{' '.join(words)}, {state}"


class Recorder:
    def __init__(self, torch: Any) -> None:
        self._c10d = torch.distributed.distributed_c10d
        self._native = torch._C._distributed_c10d
        #: The backends on which a group works that the recorder does not show.
        self.unseen_backends: set[str] = set()
        #: The groups of each process group, by device. A strong reference to a process group would
        #: keep its connections open.
        self._known: weakref.WeakKeyDictionary[Any, dict[Any, Group]] = weakref.WeakKeyDictionary()
        #: The living groups by backend and name.
        self._groups: dict[tuple[str, str], Group] = {}
        #: The groups by backend and torch's local number, which only the entries map to a name.
        self._numbered: dict[tuple[str, int], Group | None] = {}

    @property
    def groups(self) -> list[Group]:
        return list(self._groups.values())

    def read_totals(self, now: float) -> None:
        self._find_groups(now)
        # A backend counts a call before it records it, so only a second call proves a gap.
        used = [group for group in self.groups if group.operations > 1]
        for backend in {backend for backend, _ in self._groups}:
            dump = self._dump(backend, with_entries=False)
            if any((backend, int(number)) not in self._numbered for number in dump["pg_status"]):
                dump = self._dump(backend, with_entries=True)
                self._find_groups(now)
                self._number_groups(backend, dump)
            self._take_totals(backend, dump, now)
            has_gap = any(it.backend == backend and not it.is_recorded for it in used)
            # gloo counts messages that it may not record. Its recorder lists no group if it is off.
            if has_gap and (backend != "gloo" or not dump["pg_config"]):
                self.unseen_backends.add(backend)

    def read_entries(self, now: float) -> None:
        for backend in {group.backend for group in self.groups if not group.is_exact}:
            dump = self._dump(backend, with_entries=True)
            self._take_totals(backend, dump, now)
            entries = defaultdict(list)
            for entry in dump.get("entries", ()):
                entries[self._numbered.get((backend, entry["pg_id"]))].append(entry)
            for group in self.groups:
                if group.backend == backend and group.moved_at < now:
                    group.take_entries(entries[group])

    def _take_totals(self, backend: str, dump: Any, now: float) -> None:
        for number, status in dump["pg_status"].items():
            group = self._numbered.get((backend, int(number)))
            if group:
                group.take_totals(status, now)

    def _number_groups(self, backend: str, dump: Any) -> None:
        new = {int(n) for n in dump["pg_status"] if (backend, int(n)) not in self._numbered}
        self._numbered.update({(backend, number): None for number in new})
        entries = [entry for entry in dump.get("entries", ()) if entry["pg_id"] in new]
        # Of several groups that had one name, the last is the living one.
        for name, number in {it["process_group"][0]: it["pg_id"] for it in entries}.items():
            group = self._groups.get((backend, name))
            self._numbered.update({key: None for key, it in self._numbered.items() if it is group})
            self._numbered[backend, number] = group

    def _find_groups(self, now: float) -> None:
        world = self._c10d._world
        ranks = dict(world.pg_group_ranks)
        self._groups = {}
        for process_group, name in list(world.pg_names.items()):
            if process_group not in self._known and process_group in ranks:
                members = sorted(ranks[process_group])
                self._known[process_group] = {
                    device: Group(backend, name, members, self._is_hooked(backend), now)
                    for backend, device in self._readable_backends(process_group).items()
                }
            for device, group in self._known.get(process_group, {}).items():
                self._groups[group.backend, name] = group
                if not group.is_recorded or not group.records_messages:
                    group.take_operations(_count_operations(process_group, device), now)

    def _readable_backends(self, process_group: Any) -> dict[str, Any]:
        """A device for each backend, by the name that it gives itself and its recorder has."""
        devices = {process_group._get_backend(it).name(): it for it in process_group._device_types}
        if not devices:
            self.unseen_backends.add(type(process_group).__name__)
        readable = {
            name: device
            for name, device in devices.items()
            if name in ("gloo", _LEGACY_NCCL) or (name.startswith("nccl") and self._is_hooked(name))
        }
        self.unseen_backends |= devices.keys() - readable.keys()
        return readable

    def _is_hooked(self, backend: str) -> bool:
        unhooked = getattr(self._c10d, "_FR_SELF_RECORDING_BACKENDS", None)
        return unhooked is not None and backend not in (*unhooked, _LEGACY_NCCL)

    def _dump(self, backend: str, with_entries: bool) -> Any:
        if backend == _LEGACY_NCCL:
            return json.loads(self._native._dump_nccl_trace_json(with_entries, False))
        # gloo's recorder is the default, and in an older torch the only one.
        recorder = () if backend == "gloo" else (backend,)
        return json.loads(self._native._dump_fr_trace_json(with_entries, False, *recorder))


def _count_operations(process_group: Any, device: Any) -> int:
    try:
        return int(process_group._get_backend(device)._get_sequence_number_for_group())
    except RuntimeError:
        return 0  # The backend keeps no count.
