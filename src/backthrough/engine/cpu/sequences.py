"""These kernels run a program along time. They fill in the fields of `codegen/sequence.py`."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from backthrough.engine.backend import Saved
from backthrough.engine.cpu import pool
from backthrough.engine.cpu.codegen.sequence import SequenceDriver
from backthrough.engine.cpu.codegen.target import Target
from backthrough.engine.cpu.codegen.threads import Backward, Forward
from backthrough.engine.cpu.launch import Addresses, Launcher, new_gradients, workers_for
from backthrough.engine.cpu.tiling import choose_tiling
from backthrough.engine.ir.graph import Program
from backthrough.engine.ir.operations import Product
from backthrough.engine.layout import Layout

Tensors = Sequence[Tensor | None]


class SequenceKernels:
    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.signature = program, program.signature
        self.tiling, derivative = choose_tiling(program, target.lanes)
        self.launcher = Launcher(partial(SequenceDriver, self.tiling), program, derivative, target)
        self.work_per_row = sum(self.launcher.weight_sizes) + 64 * max(
            sum(self.signature.states), *(node.width for node in program.nodes)
        )
        widest = max(self.signature.states + program.output_widths)
        self.zeros = torch.zeros(widest, dtype=torch.float32, device="cpu")

    def describe(self) -> str:
        products = sum(isinstance(node.op, Product) for node in self.program.nodes)
        target, saved = self.launcher.target, 4 * self.tiling.tape_width // (self.tiling.segment or 1)
        return (
            f"Fused: {products} matrix product{'' if products == 1 else 's'} a step, in vectors of {target.lanes} "
            f"floats for {target.cpu}. Training saves {saved} bytes for each step of a sequence."
        )

    def tape_size(self, layout: Layout) -> int:
        return self._tape_rows(layout, 1)[0] * self.tiling.tape_width

    def new_tape(self, size: int) -> Tensor:
        return pool.lend(size)

    def workers(self, layout: Layout) -> int:
        return max(1, min(workers_for(layout.rows * self.work_per_row), layout.batch))

    def forward(
        self, layout: Layout, arguments: Tensors, tape: Tensor | None = None
    ) -> tuple[list[Tensor], int]:
        inputs, constants, states, weights = self.signature.split(arguments)
        outputs = [_new_series(layout, width) for width in self.program.output_widths]
        last = [pool.empty(layout.batch, width) for width in self.signature.states]
        workers, addresses = self.workers(layout), Addresses()
        series = zip([*inputs, *outputs], self.signature.inputs + self.program.output_widths, strict=True)
        ends = zip([*states, *last], self.signature.states * 2, strict=True)
        fields = self._fields(
            layout, tape, series, zip(constants, self.signature.constants, strict=True), ends, addresses
        )
        fields += accumulate(self._tape_rows(layout, workers)[:-1], initial=0)
        self.launcher.launch(Forward(saving=tape is not None), workers, weights, (), fields, addresses)
        return [*outputs, *last], workers

    def backward(
        self, layout: Layout, saved: Saved, gradients: Tensors, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        signature, outputs, carried = (
            self.signature,
            self.program.output_widths,
            self.launcher.derivative.carried,
        )
        inputs, constants, _, weights = signature.split(saved.arguments)
        for_inputs, for_constants, _, for_weights = signature.split(wanted)
        variant = Backward((*for_inputs, *for_constants), any(for_weights))
        d_inputs = [
            _new_series(layout, x.shape[-1]) if want and x is not None else None
            for x, want in zip(inputs, for_inputs, strict=True)
        ]
        d_constants = [
            d
            for constant, want in zip(constants, for_constants, strict=True)
            for d in new_gradients([constant], want)
        ]
        d_weights = new_gradients(weights, variant.for_weights)
        # A carried state travels backwards beside the gradients, from its last value.
        widths = [*signature.states, *(signature.states[k] for k in carried)]
        d_last = [*gradients[len(outputs) :], *(saved.last_states[k] for k in carried)]
        d_first = [pool.empty(layout.batch, width) for width in widths]
        tensors, addresses = [*d_inputs, *gradients[: len(outputs)], *inputs], Addresses()
        series = zip(tensors, signature.inputs + outputs + signature.inputs, strict=True)
        ends = zip([*d_last, *d_first], widths * 2, strict=True)
        fixed = zip([*constants, *d_constants], signature.constants * 2, strict=True)
        fields = self._fields(layout, saved.tape, series, fixed, ends, addresses)
        fields += accumulate(self._tape_rows(layout, saved.split))
        self.launcher.launch(variant, saved.split, weights, d_weights, fields, addresses)
        d_states = d_first[: len(signature.states)]
        return [*d_inputs, *d_constants, *d_states, *d_weights]

    def _tape_rows(self, layout: Layout, workers: int) -> list[int]:
        """Count each worker's rows of the tape: one for each step of a sequence, or for each segment."""
        every = self.tiling.segment or 1
        if layout.lengths is None:
            return [
                len(range(worker, layout.batch, workers)) * -(-layout.steps // every)
                for worker in range(workers)
            ]
        return [-int((-layout.lengths[worker::workers] // every).sum()) for worker in range(workers)]

    def _fields(
        self,
        layout: Layout,
        tape: Tensor | None,
        series: Iterable[tuple[Tensor | None, int]],
        constants: Iterable[tuple[Tensor | None, int]],
        ends: Iterable[tuple[Tensor | None, int]],
        addresses: Addresses,
    ) -> list[int]:
        """List the driver's fields, less the workers' places on the tape. Each tensor comes with its width."""

        def rows(tensor: Tensor | None, *shape: int) -> tuple[int, tuple[int, ...]]:
            return (self.zeros.data_ptr(), (0, 0)) if tensor is None else addresses.strided(tensor, shape)

        fields = [layout.batch, layout.steps, layout.reverse]
        fields += [0 if t is None else t.ctypes.data for t in (layout.lengths, layout.order, layout.offsets)]
        fields.append(0 if tape is None else addresses.dense(tape, self.tape_size(layout)))
        shape = layout.shape
        for tensor, width in series:
            address, strides = rows(tensor, *shape, width)
            fields += [address, strides[0], strides[-2]]
        for tensor, width in constants:
            address, strides = rows(tensor, layout.batch, width)
            fields += [address, 0, strides[0]]  # A constant is a series that does not move with time.
        for tensor, width in ends:
            address, strides = rows(tensor, layout.batch, width)
            fields += [address, strides[0]]
        return fields


def _new_series(layout: Layout, width: int) -> Tensor:
    """Make a tensor for a kernel to fill. The kernel leaves the padding alone, so that starts as zero."""
    tensor = pool.empty(*layout.shape, width)
    return tensor.zero_() if layout.offsets is None and layout.rows < layout.steps * layout.batch else tensor
