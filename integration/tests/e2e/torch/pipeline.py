"""Passes a tensor round a ring of ranks, with no collective. Rank 1 hangs in two attempts."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
before, after = (rank - 1) % size, (rank + 1) % size
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def pass_on_in_turn(hangs):
    if hangs:
        time.sleep(3600)
    calls = [(dist.recv, before), (dist.send, after)]
    for call, peer in calls if rank else reversed(calls):
        call(torch.zeros(1), peer)


def pass_on_at_once(hangs):
    calls = [dist.P2POp(dist.irecv, torch.zeros(1), before)]
    if hangs:
        # The receive is open, but this rank waits for something else.
        works = dist.batch_isend_irecv(calls)
        dist.distributed_c10d._get_default_store().wait(["never"])
    works = dist.batch_isend_irecv(
        [*calls, dist.P2POp(dist.isend, torch.zeros(1), after)]
    )
    for work in works:
        work.wait()


for step in range(10):
    pass_on = pass_on_at_once if attempt else pass_on_in_turn
    pass_on(hangs=rank == 1 and step == 5 and attempt < 2)
dist.barrier()
dist.destroy_process_group()
