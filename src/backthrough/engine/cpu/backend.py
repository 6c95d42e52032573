"""The CPU's backend gives modules with equal programs the same kernels."""

from typing import Any

import torch

from backthrough.engine.backend import Backend, Kernels
from backthrough.engine.cpu import jit
from backthrough.engine.cpu.codegen.target import Target, host
from backthrough.engine.cpu.groups import GroupedKernels, is_narrow
from backthrough.engine.cpu.levels import LevelKernels
from backthrough.engine.cpu.sequences import SequenceKernels
from backthrough.engine.ir.graph import Program
from backthrough.engine.layout import Layout, Levels

_kernels: dict[tuple[type, str, Target], Kernels[Any]] = {}


class Cpu:
    def along_time(self, program: Program, device: torch.device) -> Kernels[Layout]:
        return _shared(
            GroupedKernels if is_narrow(program, _target(program).lanes) else SequenceKernels, program
        )

    def up_levels(self, program: Program) -> Kernels[Levels]:
        return _shared(LevelKernels, program)


def _target(program: Program) -> Target:
    return host().for_doubles() if program.dtype is torch.float64 else host()


def _shared(kind: type[SequenceKernels | GroupedKernels | LevelKernels], program: Program) -> Kernels[Any]:
    key = kind, program.text(), host()
    return _kernels.get(key) or _kernels.setdefault(key, kind(program, _target(program)))


def load() -> Backend:
    jit.check(host())
    return Cpu()
