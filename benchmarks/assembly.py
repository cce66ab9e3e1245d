"""Compile Triton's kernels for a GPU that is not there, with the arguments of real launches, and read their assembly.

It needs a process in which ``TRITON_INTERPRET`` is off, and no GPU.
"""

import re
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

_CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


@dataclass(frozen=True)
class Launched:
    """A kernel as Triton compiled it, and the launch that asked for it."""

    compiled: Any
    grid: int
    arguments: dict[str, Any]

    @cached_property
    def resources(self) -> dict[str, int]:
        """A thread's registers, and the bytes that it spills to the stack or to local memory."""
        usage = self._dump("--dump-resource-usage")
        return {name: int(number) for name, number in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}

    @cached_property
    def code(self) -> dict[int, str]:
        """Each instruction by its address."""
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", self._dump("-sass"))
        return {int(address, 16): text for address, text in lines if not text.startswith("NOP")}

    def issued(self, trips: Sequence[float], pattern: str = "") -> float:
        """The instructions that match and that all warps issue, given a program's trips of each nested loop in all.

        Both sides of a branch count.
        """
        jumps = ((address, re.search(r"\bBRA\b.*0x(\w+)", text)) for address, text in self.code.items())
        loops = sorted((int(jump[1], 16), end) for end, jump in jumps if jump and int(jump[1], 16) < end)
        depths = {address: sum(start <= address <= end for start, end in loops) for address in self.code}
        if not len(loops) == max(depths.values()) == len(trips):
            raise SystemExit(f"{self.compiled.name} was compiled to {len(loops)} loops, not {len(trips)} nested ones.")
        each = sum([1, *trips][depths[address]] for address, text in self.code.items() if re.search(pattern, text))
        return float(each * self.grid * self.arguments["num_warps"])

    def _dump(self, option: str) -> str:
        with NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(self.compiled.asm["cubin"])
            return subprocess.run([_CUOBJDUMP, option, file.name], capture_output=True, text=True, check=True).stdout


def launches(run: Callable[[], object], capability: int = 90) -> list[Launched]:
    """The kernels that ``run`` starts. They are compiled and never run."""
    found, compile_and_run = [], triton.JITFunction.run

    def compile_only(kernel: Any, *, grid: tuple[int], warmup: bool, **arguments: Any) -> None:
        found.append(Launched(compile_and_run(kernel, grid=grid, warmup=True, **arguments), grid[0], arguments))

    driver = mock.Mock(
        get_current_device=lambda: -capability, get_current_target=lambda: GPUTarget("cuda", capability, 32)
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        run()
    return found
