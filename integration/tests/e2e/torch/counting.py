"""Adds up numbers until the file `finish` appears. Other files make a rank misbehave, once."""

import os
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "2"

import torch
import torch.distributed as dist


def is_told(order):
    told = Path(f"{order}-{dist.get_rank()}")
    return told.exists() and not told.unlink()


def daydream():
    while True:
        time.sleep(1)


class SlowDisk:
    def write(self, data):
        while not Path("disk-is-back").exists():
            time.sleep(0.05)

    def flush(self):
        pass


dist.init_process_group("gloo")
rank, saved = dist.get_rank(), Path("saved")
step, total = map(int, saved.read_text().split()) if saved.exists() else (0, 0)
assert torch.get_num_threads() == min(2, len(os.sched_getaffinity(0)))
print(f"rank {rank} began attempt {os.environ['TORCHELASTIC_RESTART_COUNT']}")
dist.barrier()

is_finished = False
while not is_finished:
    time.sleep(0.02)
    # Only two ranks talk, so that torch's totals differ between ranks that are level.
    if rank < 2:
        (dist.send, dist.recv)[rank](torch.zeros(1), 1 - rank)
    if is_told("hang"):
        daydream()
    if is_told("raise"):
        raise ArithmeticError("a bad batch")
    if is_told("save"):
        torch.save({}, SlowDisk())
    numbers = torch.tensor([(step + 1) * (rank + 1), Path("finish").exists()])
    dist.all_reduce(numbers)
    step, total, is_finished = step + 1, total + int(numbers[0]), bool(numbers[1])
    if rank == 0:
        Path("draft").write_text(f"{step} {total}")
        Path("draft").replace(saved)

assert total == sum(range(step + 1)) * sum(range(dist.get_world_size() + 1))
print(f"rank {rank} has the right total")
dist.destroy_process_group()
