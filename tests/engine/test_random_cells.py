"""Random cells match float64 or fall back.

`BACKTHROUGH_RANDOM_CELLS=500` draws more of them.
"""

import copy
import os
import warnings

import pytest
import torch
from layer_checks import assert_close, launches, random_state, uneven_sum
from random_cells import HIDDEN, INPUTS, random_cell

import backthrough as bt


def output_and_gradients(layer, x, state, lengths):
    dtype = next(layer.parameters()).dtype
    states = [state] if torch.is_tensor(state) else state
    x, *states = (tensor.to(dtype).detach().requires_grad_() for tensor in (x, *states))
    output, last = layer(x, states, lengths)
    sources = {"x": x} | dict(layer.named_parameters())
    gradients = torch.autograd.grad(uneven_sum(output), [*sources.values(), *states], allow_unused=True)
    unreached = [name for name, gradient in zip(sources, gradients, strict=False) if gradient is None]
    filled = [
        torch.zeros_like(s) if d is None else d
        for d, s in zip(gradients, [*sources.values(), *states], strict=True)
    ]
    return unreached, (output, last, filled)


@pytest.mark.parametrize("seed", range(int(os.environ.get("BACKTHROUGH_RANDOM_CELLS", 17))))
def test_a_random_cell_matches_float64_or_falls_back(seed):
    torch.manual_seed(seed)
    cell, falls_back = random_cell(seed)
    layer = bt.nn.Recurrent(cell, INPUTS, HIDDEN)
    arguments = torch.randn(4, 5, INPUTS), random_state(layer, 5), [4, 1, 0, 3, 4] if seed % 2 else None
    with launches() as calls, warnings.catch_warnings(record=True, action="always") as caught:
        unreached, found = output_and_gradients(layer, *arguments)
    assert (calls.call_count, len(caught)) == ((0, 1) if falls_back else (2, 0)), layer.explain()
    expected = output_and_gradients(copy.deepcopy(layer).double(), *arguments)
    assert unreached == expected[0]
    assert_close(found, expected[1])
    if not falls_back:  # The second call replays the step's script, if it has one.
        torch.testing.assert_close(output_and_gradients(layer, *arguments)[1], found, rtol=0, atol=0)
