"""Writes safetensors files into the current folder, or compares each with FILE.exported."""

import json
import random
import struct
import sys
from pathlib import Path

import safetensors
import safetensors.torch
import torch

TORCH_DTYPES = [
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *(f"float8_{kind}" for kind in ("e5m2", "e4m3fn", "e4m3fnuz", "e5m2fnuz")),
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64"),
]
# Those that torch cannot write, with their bits.
OTHER_DTYPES = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "F8_E8M0": 8}
SHAPES = [(), (0,), (3, 0, 2), (1,), (7, 3), (2, 3, 5, 1)]
NAMES = ["torch", "packed", "nothing"]


def noise(dtype, shape):
    size = torch.Size(shape).numel() * dtype.itemsize
    values = torch.randint(
        2 if dtype is torch.bool else 256, (size + 8,), dtype=torch.uint8
    )
    return values[:size].view(dtype).reshape(shape).clone()


def write():
    dtypes = [getattr(torch, name) for name in TORCH_DTYPES]
    tensors = {
        f"{dtype} {shape}": noise(dtype, shape) for dtype in dtypes for shape in SHAPES
    }
    tensors |= {
        name: noise(torch.float32, (300, 301)) for name in ["", 'é/../"\n#', "big"]
    }
    metadata = {"format": "pt", "": "", "step": "x", "é\n": '{"nested": "\u0000"}'}
    safetensors.torch.save_file(tensors, "torch", metadata)
    safetensors.torch.save_file({}, "nothing")

    header, end = {}, 0
    for dtype, bits in OTHER_DTYPES.items():
        header[dtype] = {
            "dtype": dtype,
            "shape": [3, 8],
            "data_offsets": [end, end + 3 * bits],
        }
        end += 3 * bits
    text = json.dumps(header).encode()
    Path("packed").write_bytes(
        struct.pack("<Q", len(text)) + text + random.randbytes(end)
    )


def contents(name):
    with safetensors.safe_open(name, "pt") as file:
        return file.metadata(), dict(safetensors.deserialize(Path(name).read_bytes()))


def compare():
    for name in NAMES:
        assert contents(name) == contents(f"{name}.exported"), name
    loaded = safetensors.torch.load_file("torch.exported")
    assert len(loaded) == len(TORCH_DTYPES) * len(SHAPES) + 3


{"write": write, "compare": compare}[sys.argv[1]]()
