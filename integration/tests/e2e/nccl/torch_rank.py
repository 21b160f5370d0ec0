"""Times all-reduces of PyTorch on NCCL, and says how many the plugin saw finish."""

import os
import struct
import time

import torch
import torch.distributed as dist

CALLS = 2000


def finished_by_plugin():
    """Python's own hook counts in the slots after these."""
    with open(os.environ["RINGKEEPER_PAGE"], "rb") as page:
        words = struct.unpack("4096Q", page.read(32768))
    return sum(words[32 * slot + 21] for slot in range(1, 97))


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group("nccl")
for kib in (4, 1024):
    data = torch.zeros(kib * 256, device="cuda")
    dist.all_reduce(data)
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(CALLS):
        dist.all_reduce(data)
    torch.cuda.synchronize()
    if dist.get_rank() == 0:
        print(
            f"{kib} KiB: {(time.perf_counter() - started) / CALLS * 1e6:.1f} us a call"
        )
print("counted" if finished_by_plugin() > CALLS else "unseen", "by the plugin")
dist.destroy_process_group()
