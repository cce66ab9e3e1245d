"""Compile the kernels for cards that are not there, with the arguments of real launches, and print what they use.

Run as a module, in a process of its own: the interpreter can't compile.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from deepsup.losses._kernels._launch import Launch
from deepsup.losses._kernels._pixels import PixelLoss

# kind, classes, the head's size, the target's, dtype, channels-last, with all options
CASES = [
    ("softmax", 3, (96, 96, 96), None, torch.float16, False, False),
    ("softmax", 14, (95, 97, 33), None, torch.bfloat16, True, True),
    ("softmax", 150, (511, 511), None, torch.float32, False, True),
    ("softmax", 512, (64, 64), None, torch.float16, True, False),
    ("sigmoid", 3, (96, 96, 96), None, torch.float16, False, True),
    ("sigmoid", 1, (40, 60), (320, 480), torch.float32, False, True),
    ("squared", 17, (64, 48), (256, 192), torch.float16, False, True),
    ("cross-entropy", 150, (128, 128), (512, 512), torch.bfloat16, False, True),
    ("softmax", 118, (23, 25, 27), (96, 96, 96), torch.float16, False, True),
]


class Card:
    """As much of a driver as compiling asks for."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def launch(kind, classes, small, large, dtype, channels_last, options):
    large, dice = large or small, kind in ("softmax", "sigmoid")
    head = torch.empty(2, *small, classes, dtype=dtype).movedim(-1, 1)
    head, count = (
        head if channels_last or large != small else torch.empty(head.shape, dtype=dtype),
        torch.Size(large).numel(),
    )
    labels = kind in ("softmax", "cross-entropy")
    target = torch.empty(2, 1, count, dtype=torch.long) if labels else torch.empty(2, classes, count)
    pixels = PixelLoss("softmax" if labels else kind, target, None, dice=dice)
    if options:
        pixels = pixels._replace(weight=torch.empty(2, 1, count), ignore_index=255, on=torch.empty(classes, 1))
    both = Launch(pixels, head, large)
    both.sums()
    both.gradient(torch.empty(2, 2 * classes + 1 if dice else 1, 1))


def resources(compiled):
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.run([tool, "--dump-resource-usage", file.name], capture_output=True, text=True, check=True)
    found = {name: int(number) for name, number in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage.stdout)}
    ptx = compiled.asm["ptx"]
    return found | {
        "kernel": compiled.name,
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
        "asserts": "__assertfail" in ptx,
    }


def main(capability):
    triton.runtime.driver.set_active(Card(capability))
    run = triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        print(json.dumps({"case": str(case)} | resources(run(kernel, *args, warmup=True, **kwargs))), flush=True)

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        for case in CASES:
            launch(*case)


if __name__ == "__main__":
    main(int(sys.argv[1]))
