"""Stack layers and directions, on each form of input that `torch.nn` takes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout
from torch.nn.utils.rnn import PackedSequence

from backthrough.engine.layout import Layout
from backthrough.engine.reference import without_padding
from backthrough.errors import InputError
from backthrough.nn.stepping import Results

Lengths = Tensor | Sequence[int]
# (layer · directions + direction, x and any resets, first states, whether to run backwards)
RunDirection = Callable[[int, list[Tensor], list[Tensor | None], bool], Results]


def as_lengths(lengths: Lengths) -> Tensor:
    counts = lengths if isinstance(lengths, Tensor) else torch.as_tensor(lengths)
    if counts.numel() and (counts.is_floating_point() or counts.dtype is torch.bool):
        raise InputError(f"lengths must be whole numbers, not {counts.dtype}.")
    return counts


class Sequences:
    """This class holds an input as time-major or packed data, and knows the way back to the caller's form."""

    def __init__(self, given: Tensor | PackedSequence, batch_first: bool) -> None:
        self.packed = given if isinstance(given, PackedSequence) else None
        self.data = given.data if isinstance(given, PackedSequence) else given
        dims = self.data.dim()
        if dims != 2 and (dims != 3 or self.packed):
            raise InputError(
                f"Expected a 2-D or 3-D input or 2-D packed data, but got shape {tuple(self.data.shape)}"
            )
        self.unbatched = dims == 2 and not self.packed
        self.transposed = dims == 3 and batch_first
        if self.unbatched:
            self.data = self.data.unsqueeze(1)
        elif self.transposed:
            self.data = self.data.transpose(0, 1)
        self.batch = int(self.packed.batch_sizes[0]) if self.packed else self.data.shape[1]

    def layout(self, lengths: Tensor | None = None) -> Layout:
        if self.packed:
            return Layout.packed(len(self.data), self.packed.batch_sizes)
        return Layout.padded(self.data.shape[0], self.batch, lengths)

    def resets(self, given: Tensor | None, lengths: Tensor | None = None) -> Sequence[list[Tensor]]:
        """Return what each direction reads beside x: where to clear its state, as (T, B, 1) of 0 or 1, or nothing."""
        if given is None:
            return [], []
        if self.packed:
            raise InputError("resets go with a padded tensor, not with a PackedSequence.")
        shape = self.output(self.data).shape[:-1]
        if not isinstance(given, Tensor) or (not torch.jit.is_tracing() and given.shape != shape):
            found = tuple(given.shape) if isinstance(given, Tensor) else type(given).__name__
            raise InputError(
                f"resets must be a tensor of shape {tuple(shape)}, one for each step, not {found}."
            )
        starts = Sequences((given != 0).unsqueeze(-1), self.transposed).data.to(self.data)
        if lengths is not None:
            (starts,) = without_padding([starts], lengths)
        # Backwards, an episode begins at the step before the next one starts.
        return [starts], [torch.cat([starts[1:], torch.zeros_like(starts[:1])])]

    def state_shape(self, cells: int, width: int) -> tuple[int, ...]:
        return (cells, width) if self.unbatched else (cells, self.batch, width)

    def state_in(self, state: Tensor) -> Tensor:
        if self.packed and self.packed.sorted_indices is not None:
            return state.index_select(1, self.packed.sorted_indices)
        return state.unsqueeze(1) if self.unbatched else state

    def state_out(self, state: Tensor) -> Tensor:
        if self.packed and self.packed.unsorted_indices is not None:
            return state.index_select(1, self.packed.unsorted_indices)
        return state.squeeze(1) if self.unbatched else state

    def output(self, data: Tensor) -> Any:
        if self.packed:
            return PackedSequence(data, *self.packed[1:])
        if self.unbatched:
            return data.squeeze(-2)
        return data.transpose(-3, -2) if self.transposed else data


def run_stack(
    layer: Any,
    sequences: Sequences,
    states: Sequence[Tensor | None],
    resets: Sequence[list[Tensor]],
    run: RunDirection,
) -> tuple[Any, Any]:
    """Return the output and the last state of `layer`, which has `torch.nn`'s options, in the caller's form."""
    directions = 2 if layer.bidirectional else 1
    states = [state if state is None else sequences.state_in(state) for state in states]
    x, finals = sequences.data, []
    for depth in range(layer.num_layers):
        if depth and layer.dropout:
            x = dropout(x, layer.dropout, layer.training)
        halves = []
        for direction in range(directions):
            index = depth * directions + direction
            first = [s if s is None else s[index] for s in states]
            outputs, last = run(index, [x, *resets[direction]], first, direction == 1)
            halves.append(outputs[0])
            finals.append(last)
        x = torch.cat(halves, -1) if layer.bidirectional else halves[0]
    final = [sequences.state_out(torch.stack(each)) for each in zip(*finals, strict=True)]
    return sequences.output(x), tuple(final) if len(final) > 1 else final[0]
