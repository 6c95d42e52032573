"""These kernels run a program up a DAG. They fill in the fields of `codegen/levels.py`."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from backthrough.engine.backend import Rehearsal, Saved
from backthrough.engine.cpu import pool, staging
from backthrough.engine.cpu.codegen.levels import TILE_ROWS, LeafInputsDriver, LevelDriver
from backthrough.engine.cpu.codegen.target import Target
from backthrough.engine.cpu.codegen.threads import Backward, Forward, Variant
from backthrough.engine.cpu.jit import machine_name
from backthrough.engine.cpu.launch import Call, Launcher, Tensors, new_gradients, workers_for
from backthrough.engine.cpu.schedule import Record
from backthrough.engine.ir.branching import Branching, steps_of
from backthrough.engine.ir.derive import derive
from backthrough.engine.ir.graph import Program
from backthrough.engine.layout import Levels


class LevelKernels:
    """Each pass is one launch. Which of two kernels it takes depends on whether inner nodes have inputs."""

    carried: Sequence[int] = ()

    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.target, self.branching = program, target, Branching.of(program)
        self.machine, self.dtype = machine_name(target), program.dtype
        self.widths = program.signature.inputs[0], *self.branching.states
        self.launchers, self.tape_widths, whole = {}, {}, derive(program)
        for kind in (LevelDriver, LeafInputsDriver):
            self.launchers[kind.inner_inputs] = Launcher(kind, program, whole, target)
            steps = steps_of(program, kind.inner_inputs)
            widths = [Record(target.lanes, derive(step).saved).stride for step in steps]
            self.tape_widths[kind.inner_inputs] = [*widths, 0][:3]

    def describe(self) -> str:
        leaf, inner, edge = (self.target.float_bytes * width for width in self.tape_widths[True])
        return (
            f"Fused: in vectors of {self.target.lanes} floats for {self.target.cpu}. Training saves "
            f"{leaf} bytes for a leaf, and up to {inner} for any other node"
            + (f" and {edge} for each of its children." if edge else ".")
        )

    def rehearsal(self, layout: Levels, training: bool) -> Rehearsal:
        return Rehearsal(staging.ways(staging.THREADS, 1), steps=4, rows=TILE_ROWS + 2)

    def tape_size(self, layout: Levels) -> int:
        return sum(self._tape_sizes(layout))

    def new_tape(self, size: int) -> Tensor:
        return pool.tape(size, self.dtype)

    def workers(self, multiplications: int) -> int:
        staged = staging.current.get()
        return staged.workers if staged else workers_for(multiplications)

    def forward(
        self, layout: Levels, arguments: Tensors, tape: Tensor | None = None
    ) -> tuple[list[Tensor], int]:
        x, *weights = arguments
        tables = [
            pool.empty((layout.nodes, width), self.dtype, training=tape is not None)
            for width in self.branching.states
        ]
        self._run(Forward(saving=tape is not None), layout, x, tables, weights, [None] * len(weights), tape)
        return tables, 0  # The tape lies in the order of the nodes, however they were dealt out.

    def backward(
        self, layout: Levels, saved: Saved, gradients: Tensors, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        weights, for_weights = saved.arguments[1:], any(wanted[1:])
        d_x, d_weights = (
            pool.zeros((layout.input_rows, self.widths[0]), self.dtype),
            new_gradients(weights, for_weights),
        )
        self._run(Backward((), for_weights), layout, d_x, gradients, weights, d_weights, saved.tape)
        return [d_x, *d_weights]

    def _tape_sizes(self, levels: Levels) -> list[int]:
        """Count the floats that the leaves, the other nodes and the edges save."""
        leaf, inner, edge = self.tape_widths[levels.inner_inputs]
        return [levels.leaves * leaf, (levels.nodes - levels.leaves) * inner, levels.edges * edge]

    def _run(
        self,
        variant: Variant,
        levels: Levels,
        x: Tensor | None,
        states: Tensors,
        weights: Tensors,
        d_weights: Tensors,
        tape: Tensor | None,
    ) -> None:
        if self.branching.arity is not None and levels.arity > self.branching.arity:
            raise RuntimeError(f"Expected at most {self.branching.arity} children, but got {levels.arity}")
        launcher = self.launchers[levels.inner_inputs]
        driver = launcher.compiled(variant)[0]
        assert isinstance(driver, LevelDriver)
        *tapes, tape_size = accumulate(self._tape_sizes(levels), initial=0)
        *boards, size = accumulate(driver.board_sizes(levels.leaves, levels.nodes, levels.edges), initial=0)
        memory, workers = pool.take(size, self.dtype), self.workers(levels.nodes * driver.layout.packed_size)
        tensors = [*weights, *d_weights, tape, x, *states]
        call = Call(launcher, variant, torch.get_num_threads(), workers, tensors)
        call.numbers(len(levels.bounds) - 1, *levels.addresses, levels.input_rows, launcher.zeros.data_ptr())
        call.numbers(*[memory.address + self.target.float_bytes * at for at in boards], *tapes, 0, 0, 0, 0)
        call.dense([tape_size])
        call.rows((levels.input_rows,), self.widths[:1])
        call.rows((levels.nodes,), self.widths[1:])
        call.finished().run(tensors)
        pool.give(memory)
