"""These kernels run a program along time on a GPU, as one sweep forwards and one backwards."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from backthrough.engine.backend import Rehearsal, Saved
from backthrough.engine.gpu.outside import Values, block_of
from backthrough.engine.gpu.runner import Runner, Time
from backthrough.engine.gpu.stages import Sweep
from backthrough.engine.ir.derive import derive
from backthrough.engine.ir.graph import Node, Program, needed
from backthrough.engine.ir.operations import Largest, Row
from backthrough.engine.layout import Layout

Tensors = Sequence[Tensor | None]


class TritonKernels:
    carried: Sequence[int] = ()

    def __init__(self, program: Program, device: torch.device, machine: str = "") -> None:
        self.program, self.device, self.machine, self.derivative = program, device, machine, derive(program)
        derivative, carried = self.derivative, dict(zip(program.states, program.new_states, strict=True))
        plain = Sweep(frozenset(program.inputs), carried, program.outputs)
        self.d_outputs = [
            program.graph.node(Row(f"d_output{k}"), n) for k, n in enumerate(program.output_widths)
        ]
        results = [*filter(None, derivative.d_inputs), *(d.delta for d in derivative.d_weights if d.operand)]
        totals = [*derivative.d_constants, *(d.delta for d in derivative.d_weights if not d.operand)]

        # What does not depend on the state is computed again. The gradient of a maximum needs its argument's bits.
        used = needed([*results, *totals, *derivative.d_states], derivative.saved)
        exact = [n.args[0] for n in derivative.saved if isinstance(n.op, Largest) and n.args[0] in used]
        kept = dict.fromkeys([*derivative.saved, *exact])
        self.saved = [node for node in kept if not plain.reads[node].isdisjoint(carried)]
        self.tape_width = sum(node.width for node in self.saved)

        saving = Sweep(plain.series, carried, (*program.outputs, *self.saved))
        back = Sweep(
            frozenset([*program.inputs, *self.saved, *self.d_outputs]),
            dict(zip(derivative.d_new_states, derivative.d_states, strict=True)),
            tuple(results),
            tuple(totals),
        )
        self.plain, self.saving, self.back = (Runner(sweep, device) for sweep in (plain, saving, back))

    def describe(self) -> str:
        count = len(self.plain.kernels)
        return (
            f"Fused: {count} Triton kernel{'' if count == 1 else 's'} along time on {self.device}. "
            f"Training saves {4 * self.tape_width} bytes for each step of a sequence."
        )

    def rehearsal(self, layout: Layout, training: bool) -> Rehearsal:
        return Rehearsal([[nullcontext], [nullcontext]], steps=4, rows=5)

    def tape_size(self, layout: Layout) -> int:
        return layout.steps * layout.batch * self.tape_width

    def new_tape(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.float32, device=self.device)

    def forward(
        self, layout: Layout, arguments: Tensors, tape: Tensor | None = None
    ) -> tuple[list[Tensor], int]:
        program, time = self.program, Time(layout, layout.reverse, self.device)
        first = self._states(layout, program.signature.split(arguments)[2])
        if not layout.rows:
            outputs = [self._zeros(*layout.shape, width) for width in program.output_widths]
            return outputs + [_copied(state) for state in first], 0
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            values = self._values(layout, arguments)
            runner, into = (self.plain, {}) if tape is None else (self.saving, self._on_tape(layout, tape))
            last, _ = runner.run(time, values, first, into)
            return [_result(layout, time, output) for output in values.of(program.outputs)] + last, 0

    def backward(
        self, layout: Layout, saved: Saved, gradients: Tensors, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        signature, count = self.program.signature, len(self.d_outputs)
        d_last = self._states(layout, gradients[count:])
        if not layout.rows:
            zeros = [None if each is None else torch.zeros_like(each) for each in saved.arguments]
            d_inputs, d_constants, _, d_weights = signature.split(zeros)
            return [*d_inputs, *d_constants, *d_last, *d_weights]
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            values, time = (
                self._values(layout, saved.arguments),
                Time(layout, not layout.reverse, self.device),
            )
            values.known |= self._on_tape(layout, saved.tape)
            for node, d in zip(self.d_outputs, gradients[:count], strict=True):
                values.known[node] = self._zeros(node.width) if d is None else layout.pad(d)
            d_first, totals = self.back.run(time, values, d_last, {})

            def total(node: Node) -> Tensor:
                return totals[node] if node in totals else time.cleaned(*values.of([node])).sum(0)

            for_inputs, for_constants, _, for_weights = signature.split(wanted)
            inputs = zip(self.derivative.d_inputs, for_inputs, strict=True)
            d_inputs = [_result(layout, time, *values.of([d])) if d and want else None for d, want in inputs]
            constants = zip(self.derivative.d_constants, for_constants, strict=True)
            d_constants = [_copied(total(d)) if want else None for d, want in constants]
            sums = [self._zeros(*shape) for shape in self.program.weight_shapes]
            for block, delta, operand in self.derivative.d_weights:
                if for_weights[block.weight] and operand:
                    x, d = (time.cleaned(each).flatten(0, 1) for each in values.of([operand, delta]))
                    block_of(sums, block, operand.width, delta.width).add_(x.t() @ d)
                elif for_weights[block.weight]:
                    block_of(sums, block, 1, delta.width).add_(total(delta).sum(0))
            weights = zip(sums, signature.split(saved.arguments)[3], strict=True)
            return [
                *d_inputs,
                *d_constants,
                *d_first,
                *(w if w is None else d.view(w.shape).to(w.device) for d, w in weights),
            ]

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self.device)

    def _checked(self, tensor: Tensor | None, *shape: int) -> Tensor:
        """The kernels trust their addresses, so every tensor must be just what they expect."""
        if tensor is None or (tensor.shape, tensor.dtype, tensor.device) != (
            shape,
            torch.float32,
            self.device,
        ):
            raise RuntimeError(f"The kernels expected a float32 tensor of shape {shape} on {self.device}.")
        return tensor

    def _states(self, layout: Layout, given: Tensors) -> list[Tensor]:
        return [
            self._zeros(layout.batch, width) if state is None else self._checked(state, layout.batch, width)
            for state, width in zip(given, self.program.signature.states, strict=True)
        ]

    def _values(self, layout: Layout, arguments: Tensors) -> Values:
        program = self.program
        inputs, constants, _, weights = program.signature.split(arguments)
        known = {}
        for node, x in zip(program.inputs, inputs, strict=True):
            known[node] = layout.pad(self._checked(x, *layout.shape, node.width))
        for node, constant in zip(program.constants, constants, strict=True):
            known[node] = self._checked(constant, layout.batch, node.width)
        # PyTorch lets a step on a GPU read a single number from the CPU, so a weight may have to be moved.
        matrices = [
            self._checked(None if weight is None else weight.to(self.device).reshape(shape), *shape)
            for weight, shape in zip(weights, program.weight_shapes, strict=True)
        ]
        return Values(known, matrices, self.device)

    def _on_tape(self, layout: Layout, tape: Tensor) -> dict[Node, Tensor]:
        parts = tape.split([layout.steps * layout.batch * node.width for node in self.saved])
        return {
            node: part.view(layout.steps, layout.batch, -1)
            for node, part in zip(self.saved, parts, strict=True)
        }


def _copied(tensor: Tensor) -> Tensor:
    """A result must share its memory with no argument, tape or other result."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _result(layout: Layout, time: Time, value: Tensor) -> Tensor:
    return _copied(layout.unpad(time.cleaned(value)))
