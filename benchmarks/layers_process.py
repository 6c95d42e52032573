"""Measures that need a fresh process. `layers.py` runs this once for each, and reads one line of JSON."""

import json
import random
import sys
import time
from pathlib import Path

import torch

import backthrough as bt


def megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def train(layer, x):
    layer.zero_grad()
    layer(x)[0][-1].sum().backward()


def first_call(cell):
    """Seconds for the first training step, and for the next at another B and T."""
    layer, seconds = bt.nn.Recurrent(cell, 14, 32), []
    for x in torch.randn(120, 32, 14), torch.randn(77, 19, 14):
        start = time.perf_counter()
        train(layer, x)
        seconds.append(time.perf_counter() - start)
    return seconds


def peak(library, cell, mode, *shape):
    """Megabytes that three calls add at their peak, after a tiny call has loaded the code."""
    batch, steps, inputs, hidden = map(int, shape)
    layer = getattr(bt.nn if library == "ours" else torch.nn, cell)(inputs, hidden)
    call = train if mode == "training" else torch.no_grad()(lambda layer, x: layer(x))
    x = torch.randn(steps, batch, inputs)
    call(layer, x[:5, :2])  # Fewer steps would go to PyTorch's operators.
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = megabytes("VmRSS")
    for _ in range(3):
        call(layer, x)
    return megabytes("VmHWM") - before


def drift():
    """Resident megabytes after each 200 of 1,000 training steps of varying shape."""
    layer, draw, sizes = bt.nn.LSTM(14, 32), random.Random(0).randint, []
    for step in range(1, 1001):
        train(layer, torch.randn(draw(1, 200), draw(1, 128), 14))
        if step % 200 == 0:
            sizes.append(megabytes("VmRSS"))
    return sizes


if __name__ == "__main__":
    measure = {"first_call": first_call, "peak": peak, "drift": drift}[sys.argv[1]]
    print(json.dumps(measure(*sys.argv[2:])))
