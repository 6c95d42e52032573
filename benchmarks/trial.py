"""Time what the trial adds to the first training step of new kernels, and print a Markdown table.

python benchmarks/trial.py
"""

import os
import tempfile
import time
from functools import partial
from unittest.mock import patch

import torch
from layers_process import train
from loop_steps import LOOPS
from loops import training_step
from timing import SHAPES, header, row

import backthrough as bt
from backthrough.engine.trial.outcomes import Trial
from backthrough.structure import Recursive, from_terms


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def first_uses():
    for name, (batch, steps, inputs, hidden) in (
        SHAPES | {"512": (64, 50, 512, 512), "1024": (8, 20, 1024, 1024)}
    ).items():
        if name != "small":  # It shares the kernels of `jena`.
            yield (
                f"LSTM, {name}",
                partial(train, bt.nn.LSTM(inputs, hidden), torch.randn(steps, batch, inputs)),
            )
    for cell in "gru", "mlstm", "mamba":
        yield f"{cell}, text", partial(train, bt.nn.Recurrent(cell, 64, 128), torch.randn(100, 64, 64))
    for name, make in LOOPS.items():
        yield name, training_step(bt.scan, make())
    tree, forest = Recursive("lstm", 300, 150), from_terms("f(g(a, b), a)")
    yield "Tree-LSTM", lambda: tree(forest, torch.randn(len(forest.symbols), 300)).sum().backward()


if __name__ == "__main__":
    header("First training step, s", "Tracing and compiling", "The trial")
    with tempfile.TemporaryDirectory() as os.environ["BACKTHROUGH_CACHE"]:
        for name, call in first_uses():
            with patch.object(Trial, "require", lambda *_: None):
                cold, warm = seconds(call), min(seconds(call) for _ in range(2))
            row(name, f"{cold - warm:.2f}", f"{seconds(call) - warm:.2f}")
