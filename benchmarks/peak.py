"""Measure how fast this processor multiplies and adds when it does nothing else."""

import timeit
from array import array

import torch

from backthrough.engine.cpu.codegen.builder import POINTER, Module, Variable
from backthrough.engine.cpu.codegen.threads import ENTRY
from backthrough.engine.cpu.jit import Kernel

CHAINS, TURNS = 12, 4_000_000


def peak_rate(target):
    """Return operations a millisecond, from multiply-adds in registers.

    One thread's best rate is multiplied by PyTorch's threads, since the system may put short-lived threads on one core.
    """

    def spin(code, floats):
        factor, sums = code.load(floats), [Variable(code.vector(k)) for k in range(CHAINS)]
        with code.loop(0, TURNS):
            for total in sums:
                total.set(total.get() * factor + factor)
        for total in sums:
            code.store(floats, code.load(floats) + total.get())

    def emit():
        module = Module(target)
        module.function(ENTRY, [POINTER], spin)
        return module

    kernel, floats = Kernel(f"peak {CHAINS} {TURNS}", target, emit), array("f", [0] * target.lanes)
    seconds = min(timeit.repeat(lambda: kernel.run(floats.buffer_info()[0]), number=1, repeat=100))
    return 2 * target.lanes * CHAINS * TURNS * torch.get_num_threads() / (1e3 * seconds)
