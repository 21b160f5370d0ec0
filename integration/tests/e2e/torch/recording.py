"""Checks what the hook makes of torch's recorder and of blocked threads, in one process."""

import itertools
import json
import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import nccl_backend
import torch
import torch.distributed as dist
from ringkeeper_hook import threads
from ringkeeper_hook.flight_recorder import Recorder

clock = itertools.count(1)
LONG = timedelta(hours=1)


def read(recorder):
    """Each group's collectives entered and finished, and whether a message is open."""
    recorder.read_totals(next(clock))
    recorder.read_entries(next(clock))
    return {
        it.backend: (it.entered, it.finished, it.has_open_message)
        for it in recorder.groups
    }


def sees_collectives_and_messages(label):
    dist.init_process_group(
        nccl_backend.register(label), store=dist.HashStore(), rank=0, world_size=2
    )
    recorder, works = Recorder(torch), nccl_backend.made[-1].works
    for _ in range(3):
        dist.all_reduce(torch.ones(3))
    works[0].finish()
    works[1].finish()
    recorder.read_totals(next(clock))
    assert [it.entered for it in recorder.groups] == [3]
    assert read(recorder) == {label: (3, 2, False)}
    works[2].finish()
    dist.recv(torch.ones(3), 1)
    assert read(recorder) == {label: (3, 3, True)}
    works[3].finish()
    assert read(recorder) == {label: (3, 3, False)}
    assert not recorder.unseen_backends
    dist.destroy_process_group()


def reads_the_legacy_recorder():
    """Only a GPU fills that recorder, so its dump is written here as torch 2.11's source would."""
    dist.init_process_group(
        nccl_backend.register("nccl"), store=dist.HashStore(), rank=0, world_size=2
    )

    def entry(name, messages, is_over):
        return {
            "pg_id": 0,
            "process_group": ["0", "default_pg"],
            "profiling_name": f"nccl:{name}",
            "collective_seq_id": 1,
            "p2p_seq_id": messages,
            "is_p2p": messages > 0,
            "retired": is_over,
            "state": "completed" if is_over else "scheduled",
            "input_dtypes": [],
            "input_sizes": [],
        }

    for is_over in (False, True):
        batch = [entry("send 0->1", 1, False), entry("coalesced", 1, is_over)]
        totals = {"last_enqueued_collective": "1", "last_completed_collective": "1"}
        dump = {
            "pg_status": {"0": totals},
            "entries": [entry("all_reduce", 0, True), *batch],
        }
        with mock.patch.object(nccl_backend.native, "_dump_nccl_trace_json") as legacy:
            legacy.return_value = json.dumps(dump)
            assert read(Recorder(torch)) == {"nccl": (1, 1, not is_over)}
    dist.destroy_process_group()


def knows_what_it_cannot_see():
    backend = nccl_backend.register("nccl4py")
    with mock.patch.dict(os.environ, TORCH_FR_BUFFER_SIZE="0"):
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=2)
    recorder = Recorder(torch)
    read(recorder)
    assert not recorder.unseen_backends
    for _ in range(2):
        dist.all_reduce(torch.ones(3))
    dist.new_group(backend=nccl_backend.register("other"))
    read(recorder)
    assert recorder.unseen_backends == {"nccl4py", "other"}, recorder.unseen_backends


def tells_a_receive_from_other_waits():
    meeting = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        ends = list(
            pool.map(lambda rank: dist.ProcessGroupGloo(meeting, rank, 2, LONG), (0, 1))
        )
    store = dist.TCPStore("127.0.0.1", 0, 1, True, LONG)

    def start(wait):
        thread = threading.Thread(target=wait, daemon=True)
        thread.start()
        return thread.native_id

    start(lambda: store.wait(["never"], LONG))
    start(lambda: torch.futures.Future().wait())
    start(lambda: torch._C.Future([]).wait())
    start(lambda: threading.Event().wait(3600))
    start(lambda: queue.SimpleQueue().get(timeout=3600))
    waiting = {
        start(lambda: ends[0].recv([torch.ones(1)], 1, 0).wait()),
        start(lambda: ends[0].recv_anysource([torch.ones(1)], 1).wait(LONG)),
        start(lambda: ends[1].send([torch.ones(1)], 0, 2).wait()),
    }
    # Several answers must agree, so that a thread that is slow to block cannot hide a wrong one.
    answers = []
    while answers[-5:] != [waiting] * 5:
        assert len(answers) < 1000, (answers[-1], waiting)
        time.sleep(0.05)
        answers.append(threads.awaiting_gloo_message())
    # The blocked threads cannot be ended, and torch would abort at a normal exit.
    os._exit(0)


if __name__ == "__main__":
    sees_collectives_and_messages("nccl2")
    sees_collectives_and_messages("nccl-lazy")
    reads_the_legacy_recorder()
    knows_what_it_cannot_see()
    tells_a_receive_from_other_waits()
