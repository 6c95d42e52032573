"""Calls of a few steps go to PyTorch's own operators.

The kernels pack the weights on every call, as those can change without notice, and a few steps cannot pay for that.
The rule looks only at sizes and never at a clock, so that results repeat.
"""

from typing import Any

import torch
from torch import Tensor, nn

from backthrough.engine.layout import Layout

# For each mode: up to so many steps are brief, unless the call is large.
_STEPS = {"RNN_TANH": 3, "RNN_RELU": 3, "GRU": 2, "LSTM": 2}
# A large call has at least these steps and rows, and `_MUCH_WORK` multiplications in all.
_LARGE = {"RNN_TANH": (3, 32), "RNN_RELU": (3, 32), "GRU": (2, 8), "LSTM": (1, 4)}
_MUCH_WORK = 1 << 18


def is_single_step(layout: Layout) -> bool:
    """Say whether a cell's own code is faster than its kernels, which it is for one step of inference."""
    return layout.steps == 1 and not torch.is_grad_enabled()


def is_brief(layer: nn.RNNBase, x: Any, state: Any) -> bool:
    """Say whether a call is too short for the kernels, and is one that PyTorch's own checks would let through."""
    if type(x) is not Tensor or x.dim() != 3 or x.dtype is not torch.float32 or not x.is_cpu:
        return False
    steps, batch, width = x.shape
    if layer.batch_first:
        steps, batch = batch, steps
    if not 0 < steps <= _STEPS[layer.mode] or width != layer.input_size or torch.jit.is_tracing():
        return False
    hidden, cells = layer.hidden_size, layer.num_layers * (1 + layer.bidirectional)
    rows, (many_steps, many_rows) = steps * batch, _LARGE[layer.mode]
    large = steps >= many_steps and rows >= many_rows and rows * hidden * (width + hidden) >= _MUCH_WORK
    # Training packs the weights twice and unpacks their gradients, for which no single step pays.
    if large and (steps > 1 or not torch.is_grad_enabled()):
        return False
    if layer.mode != "LSTM":
        return state is None or (type(state) is Tensor and state.shape == (cells, batch, hidden))
    fits = state is None or [getattr(each, "shape", None) for each in state] == [(cells, batch, hidden)] * 2
    return fits and not (
        layer.proj_size or layer.bidirectional or layer.dropout or torch.is_autocast_enabled("cpu")
    )


def run_briefly(layer: nn.RNNBase, x: Tensor, state: Any, weights: list[Any]) -> tuple[Any, Any] | None:
    """Give what the layer's `forward` gives, or None if its weights are of another type."""
    if weights[0].dtype is not x.dtype:
        return None
    time = int(layer.batch_first)
    if state is None:
        zeros = x.new_zeros(
            layer.num_layers * (1 + layer.bidirectional), x.shape[1 - time], layer.hidden_size
        )
        state = (zeros, zeros) if layer.mode == "LSTM" else zeros
    if layer.mode != "LSTM":
        options = layer.num_layers, layer.dropout, layer.training, layer.bidirectional, layer.batch_first
        result: tuple[Any, Any] = getattr(torch, layer.mode.lower())(x, state, weights, layer.bias, *options)
        return result
    # PyTorch's LSTM operator packs the weights too, so its cell is stepped instead.
    frames, last, count = list(x.unbind(time)), [], len(weights) // layer.num_layers
    for depth in range(layer.num_layers):
        own = state[0][depth], state[1][depth]
        for t, frame in enumerate(frames):
            own = torch.lstm_cell(frame, own, *weights[depth * count : (depth + 1) * count])
            frames[t] = own[0]
        last.append(own)
    return torch.stack(frames, time), tuple(map(torch.stack, zip(*last, strict=True)))
