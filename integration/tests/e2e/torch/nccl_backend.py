"""Backends for the CPU that stand in for NCCL's. torch's dispatcher and recorder are the real ones."""

import torch
import torch.distributed as dist

native = torch._C._distributed_c10d


class Work(native.Work):
    def __init__(self):
        super().__init__()
        self.outcome = torch.futures.Future()

    def finish(self):
        self.outcome.set_result(0)

    def get_future_result(self):
        return self.outcome

    def wait(self, timeout=None):
        return True  # NCCL waits on the GPU.


class Backend(native.Backend):
    def __init__(self, label, rank, size):
        super().__init__(rank, size)
        self.label = label
        #: Every call so far. The test finishes them.
        self.works = []
        self.on_abort = lambda: None

    def getBackendName(self):
        return self.label

    def _get_sequence_number_for_group(self):
        return len(self.works)

    def allreduce(self, *arguments):
        self.works.append(Work())
        return self.works[-1]

    send = recv = allreduce

    def abort(self):
        self.on_abort()


#: Every backend that torch has made, in order.
made = []


def register(label):
    """Returns the name under which torch makes a backend that calls itself `label`."""

    def make(options, _):
        made.append(Backend(label, options.group_rank, options.group_size))
        return made[-1]

    dist.Backend.register_backend(
        f"stand-in-{label}", make, extended_api=True, devices=["cpu"]
    )
    return f"stand-in-{label}"
