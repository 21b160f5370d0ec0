"""Teaches a small network a function of 32 numbers, and survives the loss of any rank.

supervisor run --nproc-per-node 3 examples/train/train.py
"""

import argparse
import hashlib
import os

import ringkeeper
import torch
from torch import nn


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--store", help="a folder or a URL (default: the job's)")
    return parser.parse_args()


def batch(step: int, ring: ringkeeper.Ring) -> tuple[torch.Tensor, torch.Tensor]:
    """The same for a step however often it is taken, so that a fault changes no result."""
    generator = torch.Generator().manual_seed(step * ring.size + ring.rank)
    inputs = torch.rand(64, 32, generator=generator)
    return inputs, inputs.std(dim=1, keepdim=True) + inputs[:, :1] * inputs[:, 1:2]


def digest(model: nn.Module) -> str:
    weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
    return hashlib.sha256(repr(weights).encode()).hexdigest()[:16]


def train(ring: ringkeeper.Ring, options: argparse.Namespace) -> None:
    """Called again after each fault, with a new default process group."""
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.002)

    with ringkeeper.Checkpoints(options.store) as checkpoints:
        done = 0
        if restored := checkpoints.restore():
            model.load_state_dict(restored.state["model"])
            optimizer.load_state_dict(restored.state["optimizer"])
            done = restored.step
        print(f"rank {ring.rank}, pid {os.getpid()}, goes on after step {done}")

        # This option keeps the order of DDP's sums from changing after a process's first step.
        # PyTorch warns that it found nothing unused, which does not matter here.
        shared = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        for step in range(done + 1, options.steps + 1):
            inputs, targets = batch(step, ring)
            loss = nn.functional.mse_loss(shared(inputs), targets)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            ringkeeper.progress(step)
            if step % options.save_every == 0:
                state = {
                    "model": model.state_dict(),
                    "optimizer": optimizer.state_dict(),
                }
                checkpoints.save(step, state)
                if ring.rank == 0:
                    print(
                        f"step {step}: loss {loss.item():.5f}, weights {digest(model)}"
                    )


if __name__ == "__main__":
    options = parse_arguments()
    ringkeeper.run(lambda ring: train(ring, options), backend="gloo")
