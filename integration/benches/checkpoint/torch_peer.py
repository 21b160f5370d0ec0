"""Times torch.distributed.checkpoint: an action on each input line, seconds on each output line."""

import os
import shutil
import sys
import time
import warnings
from concurrent.futures import Future
from pathlib import Path

import torch
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import async_save, save


def main() -> None:
    warnings.simplefilter("ignore")  # That there is one process and no GPU.
    folder = Path(sys.argv[1]) / "torch"
    tensors, elements = map(int, sys.argv[2:])
    state = {f"t{i}": torch.rand(elements) for i in range(tensors)}

    for action in map(str.strip, sys.stdin):
        started = time.perf_counter()
        pending = None
        match action:
            case "warm_up":
                save({"t": torch.zeros(1)}, checkpoint_id=folder, no_dist=True)
                load({"t": torch.zeros(1)}, checkpoint_id=folder, no_dist=True)
            case "save":
                save(state, checkpoint_id=folder, no_dist=True)
            case "load":
                load(state, checkpoint_id=folder, no_dist=True)
            case "async_save":
                pending = async_save(state, checkpoint_id=folder, no_dist=True)
        took = time.perf_counter() - started

        if isinstance(pending, Future):
            pending.result()
        if action != "save":
            shutil.rmtree(folder)
            os.sync()
        print(took, flush=True)


if __name__ == "__main__":
    main()
