"""These kernels run a program along time. They fill in the fields of `codegen/sequence.py`."""

from collections.abc import Sequence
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

_INFERRING, _SAVING = Forward(saving=False), Forward(saving=True)


class SequenceKernels:
    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.signature = program, program.signature
        self.tiling, tiled, derivative = choose_tiling(program, target.lanes)
        self.launcher = Launcher(partial(SequenceDriver, self.tiling), tiled, derivative, target)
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
        rows = self._tape_rows(layout, 1)[0] if self.tiling.segment else layout.rows
        return rows * self.tiling.tape_width

    def new_tape(self, size: int) -> Tensor:
        return pool.tape(size)

    def workers(self, layout: Layout) -> int:
        """Count the threads that take sequences of their own. One alone shares its large stages with the rest."""
        threads = workers_for(layout.rows * self.work_per_row)
        return 1 if self.tiling.shares_columns(layout, threads) else max(1, min(threads, layout.batch))

    def forward(
        self, layout: Layout, arguments: Tensors, tape: Tensor | None = None
    ) -> tuple[list[Tensor], int]:
        signature, widths, batch = self.signature, self.program.output_widths, layout.batch
        inputs, constants, states, weights = signature.split(arguments)
        outputs = [_new_series(layout, width) for width in widths]
        last = [pool.empty(batch, width) for width in signature.states]
        workers, addresses = self.workers(layout), Addresses(self.zeros.data_ptr())
        fields = self._head(layout, tape, addresses)
        fields += addresses.rows([*inputs, *outputs], layout.shape, signature.inputs + widths)
        fields += addresses.rows(
            [*constants, *states, *last], (batch,), signature.constants + signature.states * 2
        )
        fields += (
            [0] * workers if tape is None else accumulate(self._tape_rows(layout, workers)[:-1], initial=0)
        )
        self.launcher.launch(_INFERRING if tape is None else _SAVING, workers, weights, (), fields, addresses)
        return outputs + last, workers

    def backward(
        self, layout: Layout, saved: Saved, gradients: Tensors, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        signature, outputs, batch = self.signature, self.program.output_widths, layout.batch
        inputs, constants, _, weights = signature.split(saved.arguments)
        for_inputs, for_constants, _, for_weights = signature.split(wanted)
        variant, carried = (
            Backward((*for_inputs, *for_constants), any(for_weights)),
            self.launcher.derivative.carried,
        )
        d_inputs = [
            _new_series(layout, w) if want else None
            for w, want in zip(signature.inputs, for_inputs, strict=True)
        ]
        d_constants = [
            pool.zeros((batch, w)) if want else None
            for w, want in zip(signature.constants, for_constants, strict=True)
        ]
        d_weights = new_gradients(weights, variant.for_weights)
        # A carried state travels backwards beside the gradients, from its last value.
        widths = (*signature.states, *[signature.states[k] for k in carried])
        d_last = [*gradients[len(outputs) :], *[saved.last_states[k] for k in carried]]
        d_first = [pool.empty(batch, width) for width in widths]
        addresses = Addresses(self.zeros.data_ptr())
        fields = self._head(layout, saved.tape, addresses)
        series = [*d_inputs, *gradients[: len(outputs)], *inputs]
        fields += addresses.rows(series, layout.shape, signature.inputs + outputs + signature.inputs)
        ends = [*constants, *d_constants, *d_last, *d_first]
        fields += addresses.rows(ends, (batch,), signature.constants * 2 + widths * 2)
        fields += accumulate(self._tape_rows(layout, saved.split))
        self.launcher.launch(variant, saved.split, weights, d_weights, fields, addresses)
        return [*d_inputs, *d_constants, *d_first[: len(signature.states)], *d_weights]

    def _tape_rows(self, layout: Layout, workers: int) -> list[int]:
        """Count each worker's rows of the tape: one for each step of a sequence, or for each segment."""
        every = self.tiling.segment or 1
        if layout.lengths is None:
            return [
                len(range(worker, layout.batch, workers)) * -(-layout.steps // every)
                for worker in range(workers)
            ]
        return [-int((-layout.lengths[worker::workers] // every).sum()) for worker in range(workers)]

    def _head(self, layout: Layout, tape: Tensor | None, addresses: Addresses) -> list[int]:
        """List the driver's fields up to its tensors."""
        tables = [0, 0, 0]
        if layout.lengths is not None:
            tables = [
                0 if t is None else t.ctypes.data for t in (layout.lengths, layout.order, layout.offsets)
            ]
        start = [0] if tape is None else addresses.dense([tape], [self.tape_size(layout)])
        return [layout.batch, layout.steps, layout.reverse, *tables, *start]


def _new_series(layout: Layout, width: int) -> Tensor:
    """Make a tensor for a kernel to fill. The kernel leaves the padding alone, so that starts as zero."""
    tensor = pool.empty(*layout.shape, width)
    return tensor.zero_() if layout.offsets is None and layout.rows < layout.steps * layout.batch else tensor
