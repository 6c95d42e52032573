"""These kernels run a program along time. They fill in the fields of `codegen/sequence.py`."""

from collections.abc import Hashable, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from backthrough.engine.backend import Rehearsal, Saved
from backthrough.engine.cpu import pool, staging
from backthrough.engine.cpu.codegen.sequence import WAITING_ROWS, SequenceDriver
from backthrough.engine.cpu.codegen.target import Target
from backthrough.engine.cpu.codegen.threads import Backward, Forward, Variant
from backthrough.engine.cpu.jit import machine_name
from backthrough.engine.cpu.launch import Call, Launcher, Tensors, forms, new_gradients, workers_for
from backthrough.engine.cpu.tiling import choose_tiling
from backthrough.engine.ir.graph import Program
from backthrough.engine.ir.operations import Product
from backthrough.engine.layout import Layout

_MOST_CALLS = 256  # Each shape of batch has its own.
_PACKING = 16  # Packing a weight takes as long as so many multiplications.
_TRIAL_STEPS = 5
_TRIAL_WORK = 1 << 29  # A trial of a very wide step takes fewer rows, to stay within so many multiplications.


class SequenceKernels:
    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.signature, self.machine = program, program.signature, machine_name(target)
        self.tiling, tiled, derivative = choose_tiling(program, target.lanes)
        self.launcher = Launcher(partial(SequenceDriver, self.tiling), tiled, derivative, target)
        self.dtype = program.dtype
        self.carried: Sequence[int] = derivative.carried
        self.work_per_row = sum(self.launcher.weight_sizes) + 64 * max(
            sum(self.signature.states), *(node.width for node in program.nodes)
        )
        states = self.signature.states
        self._backward_states = (*states, *[states[k] for k in self.carried])
        self._products = sum(isinstance(node.op, Product) for node in program.nodes)
        self._calls: dict[Hashable, Call] = {}

    def describe(self) -> str:
        products, target = self._products, self.launcher.target
        saved = target.float_bytes * self.tiling.tape_width // (self.tiling.segment or 1)
        return (
            f"Fused: {products} matrix product{'' if products == 1 else 's'} a step, in vectors of {target.lanes} "
            f"floats for {target.cpu}. Training saves {saved} bytes for each step of a sequence."
        )

    def rehearsal(self, layout: Layout, training: bool) -> Rehearsal:
        """A trial must pass the end of a segment and of a tile, and fill the rows that wait for one long product."""
        tiling = self.tiling
        steps = max(_TRIAL_STEPS, tiling.segment + 2 if training else 0)
        # Sequences of unequal length take three fifths of the steps.
        rows = max(tiling.rows, WAITING_ROWS * 5 // (3 * steps) if self.program.weight_shapes else 0) + 2
        rows = min(rows, _TRIAL_WORK // (steps * self.work_per_row))
        ways = staging.ways(1, 2) if tiling.shared else staging.ways(staging.THREADS, 1)
        return Rehearsal(ways, steps, rows)

    def tape_size(self, layout: Layout) -> int:
        rows = self._tape_rows(layout, 1)[0] if self.tiling.segment else layout.rows
        return rows * self.tiling.tape_width

    def new_tape(self, size: int) -> Tensor:
        return pool.tape(size, self.dtype)

    def workers(self, layout: Layout) -> int:
        """Count the threads that take sequences of their own. One alone shares its large stages with the rest."""
        if staged := staging.current.get():
            return min(staged.workers, layout.batch)
        threads = workers_for(layout.rows * self.work_per_row)
        return 1 if self.tiling.shares_columns(layout, threads) else max(1, min(threads, layout.batch))

    def forward(
        self, layout: Layout, arguments: Tensors, tape: Tensor | None = None
    ) -> tuple[list[Tensor], int]:
        signature, widths, batch = self.signature, self.program.output_widths, layout.batch
        inputs, constants, states, weights = signature.split(arguments)
        outputs = [self._new_series(layout, width, tape is not None) for width in widths]
        last = [pool.empty((batch, width), self.dtype) for width in signature.states]
        tensors = [*weights, *[None] * len(weights), tape, *inputs, *outputs, *constants, *states, *last]
        key = self._key(layout, None, [tape, *arguments])
        if not (call := self._calls.get(key)):
            call = self._begin(Forward(saving=tape is not None), layout, self.workers(layout), tensors)
            call.rows(layout.shape, signature.inputs + widths)
            call.rows((batch,), signature.constants + signature.states * 2)
            call.numbers(*accumulate(self._tape_rows(layout, call.workers)[:-1], initial=0))
            self._keep(key, call.finished())
        call.run(tensors)
        return outputs + last, call.workers

    def backward(
        self, layout: Layout, saved: Saved, gradients: Tensors, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        signature, outputs, batch = self.signature, self.program.output_widths, layout.batch
        inputs, constants, _, weights = signature.split(saved.arguments)
        for_inputs, for_constants, _, for_weights = signature.split(wanted)
        d_inputs = [
            self._new_series(layout, w, training=True) if want else None
            for w, want in zip(signature.inputs, for_inputs, strict=True)
        ]
        d_constants = [
            pool.zeros((batch, w), self.dtype) if want else None
            for w, want in zip(signature.constants, for_constants, strict=True)
        ]
        d_weights = new_gradients(weights, any(for_weights))
        # A carried state travels backwards beside the gradients, from its last value.
        carried = [saved.last_states[k] for k in self.carried]
        d_first = [pool.empty((batch, width), self.dtype) for width in self._backward_states]
        tensors = [*weights, *d_weights, saved.tape, *d_inputs, *gradients[: len(outputs)], *inputs]
        tensors += *constants, *d_constants, *gradients[len(outputs) :], *carried, *d_first
        key = self._key(layout, (saved.split, *wanted), [saved.tape, *saved.arguments, *gradients, *carried])
        if not (call := self._calls.get(key)):
            variant = Backward((*for_inputs, *for_constants), any(for_weights))
            call = self._begin(variant, layout, saved.split, tensors)
            call.rows(layout.shape, signature.inputs + outputs + signature.inputs)
            call.rows((batch,), signature.constants * 2 + self._backward_states * 2)
            call.numbers(*accumulate(self._tape_rows(layout, saved.split)))
            self._keep(key, call.finished())
        call.run(tensors)
        return [*d_inputs, *d_constants, *d_first[: len(signature.states)], *d_weights]

    def _key(self, layout: Layout, task: Hashable, given: Tensors) -> Hashable:
        """Name all that a call depends on. One in a trial, or on sequences of unequal length, is not kept."""
        if layout.lengths is not None or staging.current.get():
            return None
        return layout.steps, layout.batch, layout.reverse, task, torch.get_num_threads(), *forms(given)

    def _keep(self, key: Hashable, call: Call) -> None:
        if len(self._calls) >= _MOST_CALLS:
            self._calls.clear()
        if key:
            self._calls[key] = call

    def _begin(self, variant: Variant, layout: Layout, workers: int, tensors: Tensors) -> Call:
        """Build a call up to the driver's series."""
        threads = workers_for(layout.rows * self.work_per_row + _PACKING * sum(self.launcher.weight_sizes))
        call = Call(self.launcher, variant, threads, workers, tensors)
        tables = [0 if t is None else t.ctypes.data for t in (layout.lengths, layout.order, layout.offsets)]
        call.numbers(layout.batch, layout.steps, layout.reverse, *tables)
        call.dense([self.tape_size(layout)])
        return call

    def _tape_rows(self, layout: Layout, workers: int) -> list[int]:
        """Count each worker's rows of the tape: one for each step of a sequence, or for each segment."""
        every = self.tiling.segment or 1
        if layout.lengths is None:
            return [
                len(range(worker, layout.batch, workers)) * -(-layout.steps // every)
                for worker in range(workers)
            ]
        rows = (layout.lengths if every == 1 else -(-layout.lengths // every)).tolist()
        return [sum(rows[worker::workers]) for worker in range(workers)]

    def _new_series(self, layout: Layout, width: int, training: bool) -> Tensor:
        """Make a tensor for a kernel to fill. The kernel leaves the padding alone, so that starts as zero."""
        tensor = pool.empty((*layout.shape, width), self.dtype, training)
        return (
            tensor.zero_() if layout.offsets is None and layout.rows < layout.steps * layout.batch else tensor
        )
