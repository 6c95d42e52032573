"""The benchmarks of the kernels share this way to time rivals and print Markdown tables."""

import os
import sys
import time
from statistics import median

import torch

from backthrough.engine.cpu import backend
from backthrough.engine.cpu.codegen.target import Target

SHAPES = {  # B, T, I, H
    "jena": (256, 120, 14, 32),
    "small": (32, 120, 14, 32),
    "text": (64, 100, 64, 128),
    "long": (16, 1000, 8, 64),
    "wide": (64, 100, 256, 256),
}
ROUNDS, TURN_SECONDS = 5, 0.04


def race(*calls):
    """Each call's median milliseconds. They take turns, so that a slow spell falls on all alike."""
    times = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, own in zip(calls, times, strict=True):
            time.sleep(0.03)  # the last library's threads spin for a while
            call()
            end = time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < end:
                call()
                own.append(1e3 * (time.perf_counter() - start))
    return [median(own) for own in times]


def duel(*calls):
    """A shorter race, for calls that use the same threads. They take turns at least three times."""
    times, end = [[] for _ in calls], None
    while len(times[0]) < 4 or (time.perf_counter() < end and len(times[0]) < 100):
        for call, own in zip(calls, times, strict=True):
            if own and own[-1] < 1:
                call()  # The other has just pushed this one's code out of the caches.
            start = time.perf_counter()
            call()
            own.append(1e3 * (time.perf_counter() - start))
        end = end or time.perf_counter() + 2 * TURN_SECONDS
    return [median(own[1:]) for own in times]


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def header(*names):
    row(*names)
    row(*["---"] * len(names))


def against(theirs, ours):
    return f"{theirs:.3g} ({theirs / ours:.1f}×)"


def hold_to_avx2():
    """The libraries read these settings as they load, so the program starts again with them."""
    held = {
        "ATEN_CPU_CAPABILITY": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    }
    if not held.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | held)
    sys.argv.remove("--avx2")
    target = Target(backend.host().triple, "x86-64-v3", "", lanes=8, registers=16)
    backend.host = lambda: target


def run_parts(parts):
    """Run the parts that the command line names, or all of them."""
    by_name = {part.__name__.replace("_", "-"): part for part in parts}
    if unknown := set(sys.argv[1:]) - set(by_name):
        sys.exit(f"There is no part {min(unknown)!r}. Choose from {', '.join(by_name)}.")
    torch.manual_seed(0)
    print(f"PyTorch {torch.__version__} on {torch.get_num_threads()} threads")
    for name in sys.argv[1:] or by_name:
        print(f"\n## {name}\n")
        by_name[name]()
