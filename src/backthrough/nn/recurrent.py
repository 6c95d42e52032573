"""The layer that runs any cell along time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from backthrough.cells import Cell
from backthrough.cells.loading import load_cell
from backthrough.engine.backend import floating_point, why_not_fused
from backthrough.engine.plans import survey
from backthrough.errors import InputError
from backthrough.nn.native import on_cudnn
from backthrough.nn.stack import Lengths, Sequences, as_lengths, run_stack
from backthrough.nn.stepping import Results, Use, advance_marked, find_plan, run_cell

State = Tensor | Sequence[Tensor]


class Recurrent(nn.Module):
    """A recurrent layer of any cell, with the options and shapes of `torch.nn.LSTM`.

    `cell` is a name such as "gru", or a subclass of `Cell`; further keywords go to its constructor.
    `recurrent_dropout` drops units of the cell's candidate, the same ones at every step of a sequence.
    """

    def __init__(
        self,
        cell: str | type[Cell],
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        recurrent_dropout: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **cell_options: Any,
    ) -> None:
        super().__init__()
        for name, size in (
            ("input_size", input_size),
            ("hidden_size", hidden_size),
            ("num_layers", num_layers),
        ):
            if size < 1:
                raise InputError(f"{name} must be at least 1, not {size}.")
        if not (0 <= dropout <= 1 and 0 <= recurrent_dropout < 1):
            raise InputError("dropout must lie in [0, 1], and recurrent_dropout in [0, 1).")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.batch_first, self.bidirectional = batch_first, bidirectional
        self.dropout, self.recurrent_dropout = dropout, recurrent_dropout
        kind, directions = load_cell(cell), 2 if bidirectional else 1
        cells: list[Cell] = []
        for depth in range(num_layers):
            width = directions * cells[0].state_sizes[0] if depth else input_size
            cells += [kind(width, hidden_size, **cell_options) for _ in range(directions)]
        self.cells: Any = nn.ModuleList(cells)
        self.to(device=device, dtype=dtype)

    def forward(
        self,
        x: Tensor | PackedSequence,
        state: State | None = None,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Any, Any]:
        """Return the output at every step, and the last state.

        Past a sequence's length nothing is read and the output is zero. Its state is that of its last step.
        `resets` has a flag for each step of x. Where it is set, the state is cleared before that step.
        """
        return self._run(Sequences(x, self.batch_first), state, lengths, resets)

    def step(self, x: Tensor, state: State | None = None) -> tuple[Tensor, Any]:
        """Advance by one input, (B, I) or (I,). Returns its output and the state for the next call."""
        if self.bidirectional:
            raise InputError("A bidirectional layer needs the whole sequence, so it cannot take one step.")
        output, state = self._run(Sequences(x.unsqueeze(0), batch_first=False), state, None)
        return output[0], state

    def trace(
        self,
        x: Tensor,
        state: State | None = None,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Return every state, marked gate and candidate at every step, by name.

        Each is shaped as one direction's output, behind a first axis of layers · directions.
        """
        sequences, traces = Sequences(x, self.batch_first), list[Sequence[Tensor]]()
        if sequences.packed:
            raise InputError("trace takes a padded tensor and its lengths, not a PackedSequence.")
        self._run(sequences, state, lengths, resets, traces)
        cell = self.cells[0]
        with torch.no_grad():
            zeros = [x.new_zeros(2, width) for width in cell.state_sizes]
            names = [*cell.states, *advance_marked(cell, x.new_zeros(2, self.input_size), zeros)[1]]
        return {
            name: sequences.output(torch.stack([each[k] for each in traces])) for k, name in enumerate(names)
        }

    def explain(self) -> str:
        """Say whether a call would now run on the fused kernels and, if not, why."""
        if all(map(on_cudnn, self.cells)) and not self._drops:
            return "PyTorch's own recurrent operator, on cuDNN."
        for cell in self.cells:
            found = survey(cell)
            weights = floating_point(found.tensors)
            cause, device = (
                why_not_fused(weights, gpu=True),
                weights[0].device if weights else torch.device("cpu"),
            )
            plan = cause or find_plan(
                cell, found, Use(masked=self._drops), device=device, batch=0, warn=False
            )
            if isinstance(plan, str):
                return f"Reference loop: {plan}."
            description = plan.describe()
        return description

    def extra_repr(self) -> str:
        options = ("batch_first", "dropout", "bidirectional", "recurrent_dropout")
        return ", ".join(f"{name}={getattr(self, name)}" for name in options if getattr(self, name))

    @property
    def _drops(self) -> bool:
        return self.training and self.recurrent_dropout > 0

    def _run(
        self,
        sequences: Sequences,
        state: State | None,
        lengths: Lengths | None,
        resets: Tensor | None = None,
        traces: list[Sequence[Tensor]] | None = None,
    ) -> tuple[Any, Any]:
        checked = None if lengths is None else _as_lengths(lengths, sequences)
        symbolic = (torch.compiler.is_compiling() or torch.jit.is_tracing()) and not sequences.packed
        layout = checked if symbolic else sequences.layout(checked)
        cells = list(self.cells)

        def run(index: int, inputs: list[Tensor], states: list[Tensor | None], reverse: bool) -> Results:
            mask = None
            if self._drops:
                ones = inputs[0].new_ones(sequences.batch, self.hidden_size)
                mask = nn.functional.dropout(ones, self.recurrent_dropout)
            results = run_cell(cells[index], inputs, mask, states, layout, reverse, traces is not None)
            if traces is not None:
                traces.append(results[0])
            return results

        return run_stack(
            self,
            sequences,
            self._first_states(cells[0], sequences, state),
            sequences.resets(resets, checked),
            run,
        )

    def _first_states(self, cell: Cell, sequences: Sequences, state: State | None) -> Sequence[Tensor | None]:
        checking = not torch.jit.is_tracing()
        if checking and sequences.data.shape[-1] != self.input_size:
            raise InputError(
                f"The layer takes {self.input_size} inputs a step, but got {sequences.data.shape[-1]}."
            )
        if state is None:
            return [None] * len(cell.states)
        states = [state] if isinstance(state, Tensor) else list(state)
        shapes = [sequences.state_shape(len(self.cells), width) for width in cell.state_sizes]
        if checking and [tuple(each.shape) for each in states] != shapes:
            wanted = " and ".join(
                f"{name} of shape {shape}" for name, shape in zip(cell.states, shapes, strict=True)
            )
            raise InputError(f"The state must be {wanted}, not {[tuple(each.shape) for each in states]}.")
        return states

    if TYPE_CHECKING:
        __call__ = forward


def _as_lengths(lengths: Lengths, sequences: Sequences) -> Tensor:
    if sequences.packed:
        raise InputError("A PackedSequence has its own lengths; give lengths only with a padded tensor.")
    counts = as_lengths(lengths)
    return counts.reshape(-1) if sequences.unbatched else counts
