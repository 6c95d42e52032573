"""Measure how fast this processor multiplies and adds when it does nothing else."""

import time
from array import array
from concurrent.futures import ThreadPoolExecutor

import torch

from backthrough.engine.cpu.codegen.builder import POINTER, Module, Variable
from backthrough.engine.cpu.codegen.threads import ENTRY
from backthrough.engine.cpu.jit import Kernel

CHAINS, TURNS = 12, 4_000_000


def peak_rate(target):
    """Return operations a millisecond, from multiply-adds in registers on each of PyTorch's threads."""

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

    kernel, threads, seconds = Kernel(f"peak {CHAINS} {TURNS}", target, emit), torch.get_num_threads(), []
    buffers = [array("f", [0] * target.lanes) for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(20):
            start = time.perf_counter()
            list(pool.map(kernel.run, [buffer.buffer_info()[0] for buffer in buffers]))
            seconds.append(time.perf_counter() - start)
    return 2 * target.lanes * CHAINS * TURNS * threads / (1e3 * min(seconds))
