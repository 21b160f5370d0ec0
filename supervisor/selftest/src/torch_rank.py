"""One rank of the selftest's PyTorch jobs: torch_rank.py SCENARIO BACKEND.

It leaves its findings as notes in its working directory, under the names in notes.rs.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

#: Only a parked copy has imported torch before its script begins.
WAS_PRELOADED = "torch" in sys.modules

torch: Any = importlib.import_module("torch")
dist: Any = importlib.import_module("torch.distributed")

SCENARIO, BACKEND = sys.argv[1:]
DEVICE = "cuda" if BACKEND == "nccl" else "cpu"
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
VICTIM = 1
WARM_UP_CALLS = 5
#: About ten minutes of a GPU's clock.
ENDLESS_CYCLES = 10**12


def note(name: str, text: str) -> None:
    draft = Path(f"draft-{os.getpid()}")
    draft.write_text(text)
    draft.rename(f"{name}.txt")


def is_first_launch() -> bool:
    return len(Path(f"launches-{RANK}.txt").read_text().split()) == 1


def own_term() -> Any:
    return torch.full((1024,), RANK + 1.0, device=DEVICE)


def expect(
    tensor: Any, value: int, before_judging: Callable[[], object] = tuple
) -> None:
    """Waits for the tensor, and checks each of its elements."""
    found = set(tensor.tolist())
    before_judging()
    if found != {value}:
        raise ValueError(f"a collective gave {sorted(found)[:3]}, not {value}")


def sum_of(ranks: range) -> int:
    return sum(rank + 1 for rank in ranks)


def all_reduce(ranks: range = range(SIZE), group: Any = None) -> None:
    tensor = own_term()
    dist.all_reduce(tensor, group=group)
    expect(tensor, sum_of(ranks))


def warm_up() -> None:
    dist.init_process_group(BACKEND)
    for _ in range(WARM_UP_CALLS):
        all_reduce()


def capture_all_reduce() -> Callable[[], Any]:
    """Returns a function that replays an all-reduce, and gives its output."""
    graph, term, output = torch.cuda.CUDAGraph(), own_term(), own_term()
    # In the global mode, a query by torch's watchdog thread would spoil the capture.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        dist.all_reduce(output)

    def replay() -> Any:
        output.copy_(term)
        graph.replay()
        return output

    return replay


def stop_victim() -> None:
    if RANK == VICTIM:
        note("fault", "its host sleeps")
        threading.Event().wait()


def kill_victim() -> None:
    if RANK == VICTIM and is_first_launch():
        note("fault", "it kills itself")
        os.kill(os.getpid(), signal.SIGKILL)


def went_on() -> NoReturn:
    raise ValueError(f"a call that needs rank {VICTIM} has ended without it")


def conclude(result: str) -> None:
    if RANK == 0:
        note("result", result)
    dist.destroy_process_group()


def versions() -> None:
    warm_up()
    library = "gloo"
    if BACKEND == "nccl":
        library = "NCCL " + ".".join(map(str, torch.cuda.nccl.version()))
    conclude(
        f"torch {torch.__version__} with {library}: the sums of {SIZE} ranks are right"
    )


def stuck_host() -> None:
    warm_up()
    stop_victim()
    all_reduce()
    went_on()


def stuck_gpu() -> None:
    warm_up()
    tensor = own_term()
    if RANK == VICTIM:
        note("fault", "a kernel of its GPU spins")
        torch.cuda._sleep(ENDLESS_CYCLES)
    dist.all_reduce(tensor)
    torch.cuda.synchronize()
    went_on()


def graph_hang() -> None:
    warm_up()
    replay = capture_all_reduce()
    for _ in range(WARM_UP_CALLS):
        expect(replay(), sum_of(range(SIZE)))
        all_reduce()
        expect(replay(), sum_of(range(SIZE)))
    stop_victim()
    replay().tolist()
    went_on()


def pipeline_hang() -> None:
    """Two stages of two ranks each. The victim stops before its send."""
    warm_up()
    stages = [range(2), range(2, 4)]
    groups = [dist.new_group(list(ranks)) for ranks in stages]
    stage = RANK // 2
    for step in range(2 * WARM_UP_CALLS):
        tensor = own_term()
        if stage == 1:
            dist.recv(tensor, RANK - 2)
            expect(tensor, RANK - 1)
        all_reduce(stages[stage], groups[stage])
        if step == WARM_UP_CALLS:
            stop_victim()
        if stage == 0:
            dist.send(tensor, RANK + 2)
    went_on()


def parked() -> None:
    warm_up()
    if not is_first_launch():
        if not WAS_PRELOADED:
            raise ValueError("it was started cold, though a copy was parked")
        return conclude(
            "every parked copy had torch loaded, and joined the ring after waking"
        )
    while True:
        waiting = torch.tensor([0.0 if has_parked_copy() else 1.0], device=DEVICE)
        dist.all_reduce(waiting)
        if waiting.item() == 0:
            break
        time.sleep(0.2)
    kill_victim()
    threading.Event().wait()


def has_parked_copy() -> bool:
    """Whether this rank's parked copy has begun to import torch, which it finishes before waking."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cwd").samefile(".") and process.name != str(os.getpid()):
                is_ours = f"RANK={RANK}" in (process / "environ").read_text(
                    "latin-1"
                ).split("\0")
                if is_ours and "libtorch" in (process / "maps").read_text("latin-1"):
                    return True
    return False


def recover(prepare: Callable[[Any], Callable[[], Any]]) -> None:
    """Kills the victim under the SDK. `prepare` gives each ring a step that sums over all ranks."""
    ringkeeper: Any = importlib.import_module("ringkeeper")

    def work(ring: Any) -> None:
        step = prepare(ring)
        for number in range(2 * WARM_UP_CALLS):
            if number == WARM_UP_CALLS:
                kill_victim()
            # An aborted collective leaves garbage, and then `progress` raises.
            expect(step(), sum_of(range(SIZE)), before_judging=ringkeeper.progress)

    ringkeeper.run(work, backend=BACKEND)


def summed(group: Any = None) -> Any:
    tensor = own_term()
    dist.all_reduce(tensor, group=group)
    return tensor


def kill_in_step() -> None:
    recover(lambda ring: summed)


def kill_with_subgroup() -> None:
    def prepare(ring: Any) -> Callable[[], Any]:
        group = ring.new_group(list(range(SIZE)))

        def step() -> Any:
            summed(group)
            return summed()

        return step

    recover(prepare)


def kill_with_graph() -> None:
    def prepare(ring: Any) -> Callable[[], Any]:
        summed().tolist()
        return capture_all_reduce()

    recover(prepare)


def kill_in_init() -> None:
    """The victim dies in place of joining, while its peers are inside the backend's start."""

    def die(*arguments: object, **options: object) -> None:
        time.sleep(2)
        kill_victim()

    if RANK == VICTIM and is_first_launch():
        dist.init_process_group = die
    kill_in_step()


def main() -> None:
    with open(f"launches-{RANK}.txt", "a") as launches:
        print(os.getpid(), file=launches)
    if BACKEND == "nccl":
        if not (torch.cuda.is_available() and dist.is_nccl_available()):
            return note(
                "skipped", f"torch {torch.__version__} cannot use CUDA and NCCL here"
            )
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    elif SCENARIO in ("stuck-gpu", "graph-hang", "kill-with-graph"):
        return note("skipped", "gloo has no streams or graphs")
    globals()[SCENARIO.replace("-", "_")]()


try:
    main()
except Exception as error:
    note(f"error-{RANK}", f"rank {RANK}: {error!r:.500}")
    raise
