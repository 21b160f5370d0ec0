"""An ordinary DDP job that never ends. Its argument is the seconds that a step sleeps."""

import os
import sys
import time
from pathlib import Path

import torch
from torch import distributed, nn

distributed.init_process_group("gloo")
rank, pause = distributed.get_rank(), float(sys.argv[1])
network = nn.Sequential(nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 4))
optimizer = torch.optim.SGD(network.parameters(), lr=0.001)
step, saved, order_to_hang = 0, Path("saved.pt"), Path(f"hang-{rank}")
if saved.exists():
    step, weights = torch.load(saved)
    network.load_state_dict(weights)
shared = nn.parallel.DistributedDataParallel(network)

with open(f"steps-{rank}", "a", buffering=1) as log:
    while True:
        time.sleep(pause)
        if order_to_hang.exists():
            order_to_hang.unlink()
            time.sleep(3600)
        optimizer.zero_grad()
        shared(torch.rand(16, 48)).square().mean().backward()
        optimizer.step()
        step += 1
        if rank == 0 and step % 20 == 0:
            torch.save((step, network.state_dict()), "draft.pt")
            Path("draft.pt").replace(saved)
        print(time.time(), os.getpid(), file=log)
