"""Rank 0 hangs once while it makes a group, as it does in NCCL when a peer has died."""

import time
from pathlib import Path

import ringkeeper
import torch.distributed as dist


def hang(*arguments):
    Path("forming").touch()
    time.sleep(3600)


def work(ring):
    if ring.rank == 0 and not Path("forming").exists():
        ring.new_group([0], backend="hanging")
    dist.barrier()


dist.Backend.register_backend("hanging", hang, devices=["cpu"])
ringkeeper.run(work, "gloo")
