"""What the tests of the GPU's kernels share."""

import copy
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from layer_checks import GUARD, assert_close, plain_scan, results_and_gradients, scan_results
from torch.utils._pytree import tree_map_only

import backthrough as bt
from backthrough.engine.gpu import launch

INTERPRETED = not torch.cuda.is_available()
DEVICE = "cpu" if INTERPRETED else "cuda"
_GUARD_BITS = 0x7FC0BEEF


def interpret_libdevice(monkeypatch):
    """Triton's interpreter lacks NVIDIA's library of functions, so NumPy's stand in for the six that we call."""
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime.interpreter import TensorHandle

    def apply(function, *tensors):
        data = function(*(tensor.handle.data for tensor in tensors))
        return tl.tensor(TensorHandle(data, tl.float32), tl.block_type(tl.float32, list(data.shape)))

    for name in "tanh", "expm1", "log1p", "rint", "pow", "atan":
        monkeypatch.setattr(libdevice, name, partial(apply, getattr(np, name)))


def moved(nested):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), nested)


@contextmanager
def kernels_watched():
    """A kernel must start. Its tensors lie between zones of NaN, which show a stray read and must come back whole."""
    start, started = launch.launch, []

    def fenced_launch(source, batch, arguments):
        arguments, blocks = list(arguments), []
        for place, tensor in enumerate(arguments):
            if torch.is_tensor(tensor) and tensor.is_floating_point():
                size = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
                memory = tensor.as_strided([size], [1])
                block = torch.full((size + 2 * GUARD,), _GUARD_BITS, dtype=torch.int32, device=DEVICE)
                arguments[place] = block.view(torch.float32)[GUARD:-GUARD]
                if f"tl.store(p{(place - 6) // 3} " in source.text:
                    blocks.append((memory, block))
                else:
                    arguments[place].copy_(memory)
        start(source, batch, arguments)
        started.append(source)
        for memory, block in blocks:
            assert (block[:GUARD] == _GUARD_BITS).all() and (block[-GUARD:] == _GUARD_BITS).all()
            memory.copy_(block.view(torch.float32)[GUARD:-GUARD])

    with patch.object(launch, "launch", fenced_launch):
        yield started
    assert started


def assert_layer_matches(layer, *arguments):
    layer, arguments = layer.to(DEVICE), moved(arguments)
    with kernels_watched():
        found = results_and_gradients(layer, *arguments)
    assert_close(found, results_and_gradients(copy.deepcopy(layer).double(), *arguments))


def assert_scan_matches(step, state, xs, reverse=False):
    step, state, xs = step.to(DEVICE), moved(state), moved(xs)
    with kernels_watched():
        found = scan_results(partial(bt.scan, reverse=reverse), step, state, xs)
    assert_close(found, scan_results(partial(plain_scan, reverse=reverse), step, state, xs, torch.float64))


class Stepper(torch.nn.Module):
    """This module holds `function(parameters, state, x)` and its parameters."""

    def __init__(self, function, *parameters):
        super().__init__()
        self.function, self.weights = function, torch.nn.ParameterList(parameters)

    def forward(self, state, x):
        return self.function(tuple(self.weights), state, x)
