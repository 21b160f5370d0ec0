"""Fails under `ringkeeper.run`, on backends whose abort waits as NCCL's does."""

import os
import threading
import weakref

import nccl_backend
import ringkeeper
import torch.distributed as dist

backend = nccl_backend.register("nccl2")
kept = []


class Graph:
    """Stands in for a CUDA graph that has captured both groups."""


def work(ring, keeps_graph):
    ring.new_group([0])
    graph, is_destroyed = Graph(), threading.Event()
    graph.cycle = graph
    weakref.finalize(graph, is_destroyed.set)
    if keeps_graph:
        kept.append(graph)
    both_groups = threading.Barrier(2)
    for made in nccl_backend.made[-2:]:
        made.on_abort = lambda: (
            both_groups.wait(),
            is_destroyed.wait(),
            os.write(1, b"aborted\n"),
        )
    raise dist.DistBackendError("a peer is gone")


try:
    ringkeeper.run(lambda ring: work(ring, keeps_graph=False), backend)
except dist.DistBackendError as error:
    print(
        error,
        *(os.environ[name] for name in sorted(os.environ) if "TORCH_NCCL" in name),
    )
ringkeeper.run(lambda ring: work(ring, keeps_graph=True), backend)
