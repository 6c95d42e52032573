"""The tape holds these in place of calls that the compiler knows only under another spelling."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout, linear

_CELLS: dict[str, Any] = {
    name: getattr(torch, f"{name}_cell") for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
}
LAYERS = {getattr(torch, name): name for name in _CELLS}


def layer_step(
    kind: str, x: Tensor, state: Any, weights: list[Tensor], bias: bool, layers: int, p: float, training: bool,
    bidirectional: bool, batch_first: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """This is `torch.lstm` or one of its like, on a sequence of one step."""
    states = list(state) if kind == "lstm" else [state]
    directions, x = 1 + bidirectional, x.select(int(batch_first), 0)
    count, new = len(weights) // (layers * directions), []
    for layer in range(layers):
        x = dropout(x, p, training) if layer and p else x
        for k in range(layer * directions, (layer + 1) * directions):
            own, old = weights[k * count : (k + 1) * count], [each[k] for each in states]
            new.append(_lstm_step(x, old, own, bias) if kind == "lstm" else [_CELLS[kind](x, *old, *own)])
        x = torch.cat([each[0] for each in new[-directions:]], -1)
    return x.unsqueeze(int(batch_first)), *(torch.stack(each) for each in zip(*new, strict=True))


def _lstm_step(x: Tensor, state: list[Tensor], weights: list[Tensor], bias: bool) -> list[Tensor]:
    count = 4 if bias else 2
    if len(weights) == count:
        return list(torch.lstm_cell(x, state, *weights))
    biases: Any = weights[2:count] or [None, None]
    i, f, g, o = (linear(x, weights[0], biases[0]) + linear(state[0], weights[1], biases[1])).chunk(4, -1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return [linear(o.sigmoid() * c.tanh(), weights[count]), c]


def copy_where(target: Tensor, mask: Tensor, source: Tensor) -> None:
    """This is `target[mask] = source[mask]`."""
    target.copy_(torch.where(mask, source, target))


def as_written(value: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """This is what `buffer[t] = value` leaves in a row of this shape and type."""
    while value.dim() > len(shape) and value.shape[0] == 1:
        value = value.squeeze(0)
    return (value if value.shape == shape else value.expand(shape)).to(dtype).clone()


def as_mask(value: Tensor) -> Tensor:
    """This is the test in `if value:`."""
    return (value if value.dtype is torch.bool else value != 0).reshape(()).clone()
