"""One rank of two that runs the RAS thread of NVIDIA's real NCCL, on loopback and with no GPU.

NCCL cannot make a communicator without a GPU. So this fills in a blank one, by the debug
information in the library, and hands it to the two functions with which NCCL starts RAS.

usage: real_ras.py LIBRARY RANK ALL_REDUCES

It prints its card, reads the cards of both ranks as one line, prints its RAS address, and then
lives until its input ends.
"""

import ctypes
import os
import signal
import socket
import struct
import subprocess
import sys

SIZE = 2
HASH = 0xC0FFEE
ALL_REDUCE = 4
PR_SET_PDEATHSIG = 1
FIELDS = {
    "ncclComm": "commHash peerInfo peerInfoValid rank nRanks abortFlag seqNumber",
    "ncclPeerInfo": "hostHash pidHash",
    "rasRankInit": "addr pid hostHash pidHash",
}
FUNCTIONS = ["ncclGetVersion", "ncclRasCommInit", "ncclRasAddRanks"]


def read_layout(library):
    """The size of each type, the offset of each field and the address of each function."""
    asked = {name: f"(long)&{name}" for name in FUNCTIONS}
    for kind, fields in FIELDS.items():
        asked[kind] = f"sizeof({kind})"
        asked |= {
            (kind, field): f"(long)&(({kind}*)0)->{field}" for field in fields.split()
        }
    gdb = [
        "gdb",
        "-nx",
        "-batch",
        "-iex",
        "set debuginfod enabled off",
        "-ex",
        "set language c++",
    ]
    for expression in asked.values():
        gdb += ["-ex", f'printf "%ld\\n", {expression}']
    printed = subprocess.check_output(
        [*gdb, library], stdin=subprocess.DEVNULL, text=True
    )
    return dict(zip(asked, map(int, printed.split()), strict=True))


library, rank, all_reduces = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
libc = ctypes.CDLL(None)
libc.prctl(
    PR_SET_PDEATHSIG, signal.SIGKILL
)  # A frozen rank would not see its input end.
layout = read_layout(library)
calloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
    ("calloc", libc)
)


def write(address, kind, **fields):
    for field, (form, *values) in fields.items():
        packed = struct.pack(form, *values)
        ctypes.memmove(address + layout[kind, field], packed, len(packed))


def call(name, *arguments):
    base = (
        ctypes.cast(nccl.ncclGetVersion, ctypes.c_void_p).value
        - layout["ncclGetVersion"]
    )
    function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * len(arguments))
    assert function(base + layout[name])(*arguments) == 0, name


# NCCL binds with SO_REUSEPORT too, so this socket keeps the port from others without a gap.
reserved = socket.socket()
reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
reserved.bind(("127.0.0.1", 0))
ras_address = f"127.0.0.1:{reserved.getsockname()[1]}"
os.environ.update(
    NCCL_SOCKET_IFNAME="lo", NCCL_RAS_ADDR=ras_address, NCCL_DEBUG_FILE="/dev/stderr"
)
nccl = ctypes.CDLL(library)
assert nccl.ncclGetUniqueId(ctypes.create_string_buffer(128)) == 0

card = calloc(1, layout["rasRankInit"])
loopback = ("HH4B", socket.AF_INET, 0, 127, 0, 0, 1)
identity = ("Q", 1 + rank)
write(card, "rasRankInit", addr=loopback, pid=("i", os.getpid()))
write(card, "rasRankInit", hostHash=identity, pidHash=identity)

peers = calloc(SIZE + 1, layout["ncclPeerInfo"])
for peer in range(SIZE):
    identity = ("Q", 1 + peer + HASH)
    write(
        peers + peer * layout["ncclPeerInfo"],
        "ncclPeerInfo",
        hostHash=identity,
        pidHash=identity,
    )

communicator = calloc(1, layout["ncclComm"])
write(
    communicator,
    "ncclComm",
    commHash=("Q", HASH),
    peerInfo=("P", peers),
    peerInfoValid=("?", True),
    rank=("i", rank),
    nRanks=("i", SIZE),
    abortFlag=("P", calloc(1, 4)),
    seqNumber=(f"{8 * ALL_REDUCE}xQ", all_reduces),
)
call("ncclRasCommInit", communicator, card)
print(ctypes.string_at(card, layout["rasRankInit"]).hex(), flush=True)

received = bytes.fromhex(input())
cards = calloc(1, len(received))  # RAS frees it.
ctypes.memmove(cards, received, len(received))
call("ncclRasAddRanks", cards, SIZE)
print(ras_address, flush=True)

sys.stdin.read()
os._exit(0)
