"""The three standard cells on PyTorch's own recurrent operators, which on CUDA are cuDNN's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from backthrough import cells
from backthrough.engine.backend import why_not_fused
from backthrough.engine.plans import survey


def is_standard(cell: Any) -> bool:
    """Say whether PyTorch has an operator for this kind of cell. A subclass may compute something else."""
    return type(cell) in (cells.RNN, cells.LSTM, cells.GRU)


def on_cudnn(cell: Any) -> bool:
    """Say whether a plain call of this cell would now go to cuDNN."""
    return is_standard(cell) and _is_on_cuda(cell) and why_not_fused([]) is None and has_operator(cell)


def _is_on_cuda(cell: nn.Module) -> bool:
    return any(weight.is_cuda for weight in cell.parameters())


def has_operator(cell: Any) -> bool:
    """Say whether PyTorch's operator computes this standard cell, whose parts the user may have replaced."""
    found = survey(cell)
    # The operator knows of a projection only by the narrower state.
    narrows = all(len(matrix) < cell.hidden_size for matrix in _projection(cell))
    return found.built_in is not None and not found.hooked and narrows


def _projection(cell: Any) -> list[Tensor]:
    return [cell.project.weight] if isinstance(getattr(cell, "project", None), nn.Linear) else []


def run_native(
    cell: Any, x: Tensor, states: Sequence[Tensor], lengths: Tensor | None, reverse: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """What `unroll` gives for this cell. x is (T, B, I), and not empty."""
    steps = len(x)
    if lengths is None:
        output, *last = _call(cell, (x.flip(0) if reverse else x,), states, batch_first=False)
        return [output.flip(0) if reverse else output], last
    time, ends = torch.arange(steps, device=x.device)[:, None, None], lengths.to(x.device)[:, None]
    live = time < ends
    order = torch.where(live, ends - 1 - time, time) if reverse else time  # its own inverse
    # Packing takes no empty sequence, so those take one step on zeros, which is then thrown away.
    x = torch.where(live, x, 0).take_along_dim(order, 0)
    packed = pack_padded_sequence(x, lengths.clamp(min=1), enforce_sorted=False)
    data, *last = _call(cell, packed[:2], [state[packed.sorted_indices] for state in states])
    output = pad_packed_sequence(packed._replace(data=data), total_length=steps)[0].take_along_dim(order, 0)
    pairs = zip(last, states, strict=True)
    last = [torch.where(ends > 0, after[packed.unsorted_indices], before) for after, before in pairs]
    return [torch.where(live, output, 0)], last


def _call(cell: Any, data: Sequence[Any], states: Sequence[Tensor], **layout: bool) -> list[Tensor]:
    # cuDNN wants the weights side by side in one buffer, which has room for biases whether they are used or not.
    linears = cell.from_x, cell.from_h
    biases = [
        each.weight.new_zeros(each.out_features) if each.bias is None else each.bias for each in linears
    ]
    weights = [*(each.weight for each in linears), *biases, *_projection(cell)]
    parts = torch.cat([weight.flatten() for weight in weights]).split([weight.numel() for weight in weights])
    name = f"rnn_{cell.nonlinearity}" if isinstance(cell, cells.RNN) else type(cell).__name__.lower()
    first = [state[None].contiguous() for state in states]
    output, *last = getattr(torch, name)(
        *data,
        first if name == "lstm" else first[0],
        [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)],
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=torch.is_grad_enabled(),
        bidirectional=False,
        **layout,
    )
    return [output, *(state[0] for state in last)]
