"""Compile a step's GPU kernels with no GPU, and read what they use."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from backthrough.engine import plans
from backthrough.engine.cpu.backend import Cpu
from backthrough.engine.gpu import launch
from backthrough.engine.gpu.sequences import TritonKernels

CAPABILITIES = 80, 90


class Usage(NamedTuple):
    registers: int
    spilled: int  # bytes of local memory, which is how Triton counts spills
    shared: int


class _Caught(Exception):
    pass


def sources_of(call):
    """List the kernels that a GPU would run for this call on CPU tensors: inference, training and backward."""

    def catch(backend, program, device):
        raise _Caught(TritonKernels(program, device))

    with patch.object(Cpu, "along_time", catch), patch.object(plans, "_histories", {}):
        try:
            call()
        except _Caught as caught:
            (kernels,) = caught.args
    runners = kernels.plain, kernels.saving, kernels.back
    return list({k.source.text: k.source for runner in runners for k in runner.kernels}.values())


def built(source, capability):
    function = ASTSource(launch.jitted(source.text, tuple(source.parameters)), source.parameters)
    kernel = triton.compile(function, GPUTarget("cuda", capability, 32), launch.options(source))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "kernel.cubin"]
        report = subprocess.check_output(command, cwd=folder, text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", report).groups()
    return Usage(int(registers), int(stack), kernel.metadata.shared)
