"""One of two gloo ranks. It does what rank.rs does, and speaks the same lines."""

import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

WAIT = timedelta(minutes=2)
WARM_UP = 2
SMALLEST = 2.0**-120


def measure(rank: int, size_in_bytes: int, calls: int) -> list[float]:
    """Seconds that each of `calls` all-reduces in a row took."""
    data = torch.full((size_in_bytes // 4,), (rank + 1) * SMALLEST, dtype=torch.float32)
    seconds = []
    for _ in range(WARM_UP + calls):
        start = time.perf_counter()
        dist.all_reduce(data)
        seconds.append(time.perf_counter() - start)
    if not bool((data == 1.5 * SMALLEST * 2.0 ** (WARM_UP + calls)).all()):
        sys.exit("gloo's sum is wrong")
    return seconds[WARM_UP:]


def main() -> None:
    rank, store = int(sys.argv[1]), f"file://{sys.argv[2]}"
    dist.init_process_group("gloo", store, rank=rank, world_size=2, timeout=WAIT)
    print(torch.__version__, flush=True)
    for line in sys.stdin:
        size_in_bytes, calls = map(int, line.split())
        print(*measure(rank, size_in_bytes, calls), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
