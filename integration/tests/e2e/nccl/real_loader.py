"""Has NVIDIA's real NCCL load the profiler plugin and send it events, with no GPU.

NCCL cannot make a communicator without a GPU. So this fills in blank structures, by the debug
information in the library, and hands them to the functions with which NCCL reports events. After
each step it copies the counter page to a file of that step's name, in the working directory.

usage: real_loader.py LIBRARY
"""

import ctypes
import json
import os
import shutil
import subprocess
import sys

TYPES = [
    "ncclComm",
    "ncclKernelPlan",
    "ncclTaskColl",
    "ncclTaskP2p",
    "ncclProxyArgs",
    "ncclProxySubArgs",
    "ncclProfilerWorkOp",
]
DESCRIBE = f"""
import json
layouts = {{}}
for name in {TYPES}:
    try:
        kind = gdb.lookup_type(name)
    except gdb.error:
        continue
    fields = {{it.name: (it.bitpos, it.bitsize or 8 * it.type.sizeof) for it in kind.fields()}}
    layouts[name] = kind.sizeof, fields
print(json.dumps(layouts))
"""
ALL_REDUCE, RECEIVE, FLOAT32, RING = 4, 7, 7, 1

library = sys.argv[1]
gdb = [
    "gdb",
    "-nx",
    "-batch",
    "-iex",
    "set debuginfod enabled off",
    "-ex",
    "set language c++",
]
described = subprocess.check_output(
    [*gdb, "-ex", f"python exec({DESCRIBE!r})", library]
)
layouts = json.loads(described)
symbols = {}
for line in subprocess.check_output(
    ["nm", "-C", "--defined-only", library], text=True
).splitlines():
    if "[clone" not in line and "::" not in line:
        symbols[line[19:].partition("(")[0]] = int(line[:16], 16)
nccl = ctypes.CDLL(library)
base = (
    ctypes.cast(nccl.ncclGetVersion, ctypes.c_void_p).value - symbols["ncclGetVersion"]
)


class Struct:
    """One of NCCL's structures, all zero but for the given fields."""

    def __init__(self, name, **values):
        size, self.fields = layouts[name]
        self.memory = ctypes.create_string_buffer(size)
        self.address = ctypes.addressof(self.memory)
        for field, value in values.items():
            self[field] = value

    def __getitem__(self, field):
        first, bits = self.fields[field]
        return int.from_bytes(self.memory[first // 8 : (first + bits) // 8], "little")

    def __setitem__(self, field, value):
        first, bits = self.fields[field]
        self.memory[first // 8 : (first + bits) // 8] = value.to_bytes(
            bits // 8, "little"
        )


def call(name, *arguments):
    function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * len(arguments))
    assert function(base + symbols[name])(*arguments) == 0, name


def save(step):
    shutil.copy(os.environ["RINGKEEPER_PAGE"], step)


def launch(queue, task):
    """Returns the fields by which a transfer or a channel refers to the task."""
    # A queue begins with the address of its first task.
    plan = Struct("ncclKernelPlan", comm=comm.address, **{queue: task.address})
    call("ncclProfilerStartGroupEvent", plan.address)
    call("ncclProfilerStartTaskEvents", plan.address)
    handles = {
        "profilerContext": comm["profilerContext"],
        "taskEventHandle": task["eventHandle"],
    }
    call("ncclProfilerStopTaskEvents", plan.address)
    call("ncclProfilerStopGroupEvent", plan.address)
    return {"eActivationMask": mask, **handles}


def proxy_arguments(task):
    sub = Struct("ncclProxySubArgs", pid=os.getpid(), **task)
    return Struct(
        "ncclProxyArgs", sliceSteps=1, subs=int.from_bytes(sub.memory, "little")
    )


def start_channel(task):
    """Returns a function that stops the channel."""
    if "ncclProfilerWorkOp" in layouts:
        channel, index = Struct("ncclProfilerWorkOp", **task), []
    else:
        channel, index = proxy_arguments(task), [0]
    call("ncclProfilerStartKernelChEvent", channel.address, *index, 0)
    return lambda: call("ncclProfilerStopKernelChEvent", channel.address, *index, 0)


call("ncclInitEnv")
comm = Struct("ncclComm", commHash=0xC0FFEE, rank=1, nRanks=2)
call("ncclProfilerPluginInit", comm.address)
mask = ctypes.c_int.from_address(base + symbols["ncclProfilerEventMask"]).value

common = {"count": 256, "datatype": FLOAT32, "nChannels": 2, "eActivationMask": mask}
all_reduce = launch(
    "collTaskQueue", Struct("ncclTaskColl", func=ALL_REDUCE, algorithm=RING, **common)
)
transfer = proxy_arguments(all_reduce)
call("ncclProfilerStartProxyOpEvent", 0, transfer.address)
save("enqueued")
for _ in range(2):
    start_channel(all_reduce)()
save("transferring")
call("ncclProfilerStopProxyOpEvent", 0, transfer.address)
save("finished")

receive = launch("p2pTaskQueue", Struct("ncclTaskP2p", func=RECEIVE, root=0, **common))
stop_channel = start_channel(receive)
save("receiving")
stop_channel()
save("received")

call("ncclProfilerPluginFinalize", comm.address)
save("finalized")
