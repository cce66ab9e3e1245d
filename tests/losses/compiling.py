"""Compile the kernels for GPUs that are not there, with the arguments of real launches, and print what they use.

Run as a module, in a process of its own: the interpreter can't compile.
"""

import json
import math
import re
import sys
from functools import partial

import torch

from benchmarks import kernels
from benchmarks.assembly import launches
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
    ("sigmoid", 20, (23, 25, 27), (96, 96, 96), torch.float16, False, True),
    ("softmax", 118, (23, 25, 27), (96, 96, 96), torch.float16, False, True),
]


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


def resources(case, capability):
    for kernel in launches(partial(launch, *case), capability):
        ptx = kernel.compiled.asm["ptx"]
        yield kernel.resources | {
            "case": str(case),
            "kernel": kernel.compiled.name,
            "enlarged": case[3] is not None,
            "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
            "asserts": "__assertfail" in ptx,
        }


def counts():
    case = kernels.CASES[0]
    both, logits = case.kernels(), case.batch * case.classes * math.prod(case.large)
    return {
        "milliseconds": sum(map(kernels.milliseconds, both)),
        "exponentials for each logit": [kernels.operations(kernel, "MUFU.EX2") / logits for kernel in both],
        "compiles": [kernels.compiles(kernels.CASES[index]) for index in (0, 3, 4)],
    }


if __name__ == "__main__":
    capability = int(sys.argv[1])
    found = {"kernels": [kernel for case in CASES for kernel in resources(case, capability)]}
    print(json.dumps(found | counts() if capability == 90 else found))
