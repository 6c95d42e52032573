"""These kernels run a step of a few numbers with one sequence in each lane of a vector."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from backthrough.engine.backend import Rehearsal, Saved
from backthrough.engine.cpu.codegen.target import Target
from backthrough.engine.cpu.launch import Tensors
from backthrough.engine.cpu.sequences import SequenceKernels
from backthrough.engine.ir.graph import Program
from backthrough.engine.ir.grouping import grouped
from backthrough.engine.ir.operations import Product
from backthrough.engine.layout import Layout


def is_narrow(program: Program, lanes: int) -> bool:
    """Say whether the step would leave at least half of every vector idle, and has no product."""
    small = all(node.width <= 64 and not isinstance(node.op, Product) for node in program.nodes)
    # A wide input or output would have to be transposed, at the cost of about two operations for each float.
    wide = sum(width for width in program.signature.inputs + program.output_widths if width >= lanes)
    return small and 2 * max(program.signature.states) <= lanes and 2 * wide < len(program.nodes)


class GroupedKernels:
    """Sequences of unequal length cannot share a vector, so those run one to a row."""

    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.size = program, target.lanes
        self.apart = SequenceKernels(program, target)
        self.together = SequenceKernels(grouped(program, self.size), target)
        self.rows = len(program.signature.names)
        self.new_tape, self.machine = self.apart.new_tape, self.apart.machine
        self.carried: Sequence[int] = sorted({*self.apart.carried, *self.together.carried})

    def describe(self) -> str:
        return f"{self.together.describe()} Each lane takes a sequence, so that is for {self.size} of them."

    def rehearsal(self, layout: Layout, training: bool) -> Rehearsal:
        if layout.lengths is not None:
            return self.apart.rehearsal(layout, training)
        groups = self.together.rehearsal(layout, training)
        return groups._replace(rows=groups.rows * self.size - 1)  # The last group has a spare lane.

    def tape_size(self, layout: Layout) -> int:
        if layout.lengths is not None:
            return self.apart.tape_size(layout)
        return self.together.tape_size(self._layout(layout))

    def forward(
        self, layout: Layout, arguments: Tensors, tape: Tensor | None = None
    ) -> tuple[list[Tensor], int]:
        if layout.lengths is not None:
            return self.apart.forward(layout, arguments, tape)
        results, split = self.together.forward(self._layout(layout), self._arguments(arguments), tape)
        return [self._apart(result, layout.batch) for result in results], split

    def backward(
        self, layout: Layout, saved: Saved, gradients: Tensors, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        if layout.lengths is not None:
            return self.apart.backward(layout, saved, gradients, wanted)
        last = {k: self._together(saved.last_states[k]) for k in self.together.carried}
        saved = saved._replace(arguments=self._arguments(saved.arguments), last_states=last)
        gradients = [self._together(gradient, spare=0) for gradient in gradients]
        found = self.together.backward(self._layout(layout), saved, gradients, wanted)
        return [
            *(d if d is None else self._apart(d, layout.batch) for d in found[: self.rows]),
            *found[self.rows :],
        ]

    def _layout(self, layout: Layout) -> Layout:
        return Layout.padded(layout.steps, -(-layout.batch // self.size))._replace(reverse=layout.reverse)

    def _arguments(self, arguments: Tensors) -> Tensors:
        return [*map(self._together, arguments[: self.rows]), *arguments[self.rows :]]

    def _together(self, tensor: Tensor | None, spare: float | None = None) -> Any:
        """Turn (..., B, width) into (..., groups, width · size).

        Spare lanes repeat the last sequence and get no gradient. On zeros the step might give NaN, and 0 · NaN
        would reach the weights.
        """
        if tensor is None:
            return None
        *lead, batch, width = tensor.shape
        if missing := -batch % self.size:
            filler = tensor[..., -1:, :] if spare is None else tensor.new_full((), spare)
            tensor = torch.cat([tensor, filler.expand(*lead, missing, width)], -2)
        return tensor.unflatten(-2, ((batch + missing) // self.size, self.size)).transpose(-1, -2).flatten(-2)

    def _apart(self, tensor: Tensor, batch: int) -> Tensor:
        rows: Tensor = (
            tensor.unflatten(-1, (tensor.shape[-1] // self.size, self.size)).transpose(-1, -2).flatten(-3, -2)
        )
        # A copy, as autograd does not let the caller change a view that a function has returned.
        return rows[..., :batch, :].clone(memory_format=torch.contiguous_format)
