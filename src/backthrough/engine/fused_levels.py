"""A step's kernels over a DAG: their launch, and the differentiable function that they make."""

from array import array
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from backthrough.engine import pool
from backthrough.engine.codegen.levels import LevelDriver
from backthrough.engine.codegen.target import Target
from backthrough.engine.derive import derive
from backthrough.engine.fused import gradients_by_replay, has_memory, outside_dynamo
from backthrough.engine.graph import Program, width_of
from backthrough.engine.interpret import interpret
from backthrough.engine.jit import Kernel, parallel_for
from backthrough.engine.launch import WORK_PER_THREAD, dense_address
from backthrough.engine.layout import Integers
from backthrough.engine.levels import NONE, Levels, fold
from backthrough.engine.schedule import Record, schedule_backward, schedule_forward
from backthrough.engine.specialise import with_zero_inputs


class _Case:
    """The step for one kind of node. Each variant is compiled when it is first called."""

    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.target = program, target
        self.derivative = derive(program)
        self.tape_width = Record(target.lanes, self.derivative.saved).stride
        self._variants: dict[tuple[bool, bool], tuple[LevelDriver, Kernel]] = {}

    def variant(self, backward: bool, training: bool) -> tuple[LevelDriver, Kernel]:
        """Forwards, `training` is whether to save; backwards, whether the weights want their gradients."""
        if (backward, training) not in self._variants:
            lanes = self.target.lanes
            if backward:
                schedule = schedule_backward(self.derivative, lanes, inputs=True, weights=training)
            else:
                schedule = schedule_forward(self.program, self.derivative.saved if training else (), lanes)
            driver = LevelDriver(self.program, schedule, self.target, backward)
            kernel = Kernel(f"levels {backward, training}\n{self.program.text()}", self.target, driver.emit)
            self._variants.setdefault((backward, training), (driver, kernel))
        return self._variants[backward, training]


class LevelKernels:
    """A program's passes over a DAG: one launch for the leaves, and one for all other levels."""

    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.target = program, target
        # Of x, and then of each state.
        self.widths = [width_of(value) for value in (program.inputs[0], *program.outputs)]
        self.arity = (len(program.inputs) - 1) // len(program.outputs)
        self.weight_sizes = [rows * columns for rows, columns in program.weight_shapes]
        self.zeros = torch.zeros(max(self.widths), dtype=torch.float32, device="cpu")
        self.leaf = _Case(with_zero_inputs(program, range(1, len(program.inputs))), target)
        self.inner = _Case(program, target)
        self.inner_without_input = _Case(with_zero_inputs(program, [0]), target)

    def describe(self) -> str:
        return (
            f"Fused: in vectors of {self.target.lanes} floats for {self.target.cpu}. Training saves "
            f"{4 * self.leaf.tape_width} bytes for a leaf, and up to {4 * self.inner.tape_width} for any "
            "other node."
        )

    def workers(self, multiplications: int) -> int:
        return max(1, min(torch.get_num_threads(), multiplications // WORK_PER_THREAD))

    def tape_size(self, levels: Levels) -> int:
        return sum(size for _, _, size in self._launches(levels))

    def forward(
        self, levels: Levels, x: Tensor, weights: Sequence[Tensor], tape: Tensor | None = None
    ) -> list[Tensor]:
        """A table for each state. With a tape, it is filled for `backward`."""
        tables = [pool.empty(levels.nodes, width) for width in self.widths[1:]]
        self._run(False, tape is not None, levels, [x, *tables], weights, (), tape)
        return tables

    def backward(
        self,
        levels: Levels,
        d_tables: Sequence[Tensor | None],
        weights: Sequence[Tensor],
        tape: Tensor,
        for_weights: bool,
    ) -> tuple[Tensor, list[Tensor]]:
        """The gradients of x and the weights."""
        d_x = pool.empty(levels.input_rows, self.widths[0]).zero_()
        # Copies, as the kernel adds each parent's share to them.
        deltas = [pool.empty(levels.nodes, width) for width in self.widths[1:]]
        for delta, given in zip(deltas, d_tables, strict=True):
            delta.zero_() if given is None else delta.copy_(given)
        d_weights = [pool.empty(*weight.shape).zero_() for weight in weights if for_weights]
        self._run(True, for_weights, levels, [d_x, *deltas], weights, d_weights, tape)
        return d_x, d_weights

    def _launches(self, levels: Levels) -> Iterator[tuple[_Case, Integers, int]]:
        """Each kind of node that the DAG has, with the bounds of its levels and the size of its tape."""
        bounds = levels.bounds
        inner = self.inner if (levels.inputs[bounds[1] :] != NONE).any() else self.inner_without_input
        for case, part in ((self.leaf, bounds[:2]), (inner, bounds[1:])):
            if part[0] < part[-1]:
                yield case, part, int(part[-1] - part[0]) * case.tape_width

    def _run(
        self,
        backward: bool,
        training: bool,
        levels: Levels,
        tables: Sequence[Tensor],
        weights: Sequence[Tensor],
        d_weights: Sequence[Tensor],
        tape: Tensor | None,
    ) -> None:
        if levels.arity != self.arity:
            raise RuntimeError(f"Expected {self.arity} places for children, but got {levels.arity}")
        alive: list[Tensor] = []  # copies must outlive the call
        header = [dense_address(w, size, alive) for w, size in zip(weights, self.weight_sizes, strict=True)]
        header += [gradient.data_ptr() for gradient in d_weights] or [0] * len(weights)
        heights = [levels.input_rows, *[levels.nodes] * (len(tables) - 1)]
        addresses = [
            dense_address(table, height * width, alive)
            for table, height, width in zip(tables, heights, self.widths, strict=True)
        ]
        shared = [levels.children.ctypes.data, levels.inputs.ctypes.data, self.zeros.data_ptr()]
        launches = list(self._launches(levels))
        sizes = [size for _, _, size in launches]
        tape_start = 0 if tape is None else dense_address(tape, sum(sizes), alive)

        for turn in range(len(launches))[:: -1 if backward else 1]:
            case, bounds, _ = launches[turn]
            driver, kernel = case.variant(backward, training)
            workers = self.workers(int(bounds[-1] - bounds[0]) * driver.layout.packed_size)
            size = driver.workspace_size(workers)
            workspace = pool.take(size + driver.shares_size(workers))
            call = [parallel_for(), workers, workspace.address, *header]
            call += [len(bounds) - 1, bounds.ctypes.data, *shared, tape_start + 4 * sum(sizes[:turn])]
            call += [workspace.address + 4 * size, 0, 0, 0, *addresses]
            arguments = array("q", call)
            kernel.run(arguments.buffer_info()[0])
            pool.give(workspace)


def run_fused_levels(
    kernels: LevelKernels, levels: Levels, x: Tensor, weights: Sequence[Tensor]
) -> Sequence[Tensor]:
    """A (nodes, width) table for each state."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *weights)):
        tables: Sequence[Tensor] = FusedFold.apply(kernels, levels, x, *weights)  # type: ignore[no-untyped-call]
        return tables
    return kernels.forward(levels, x, weights)


def _replay(kernels: LevelKernels, levels: Levels, x: Tensor, *weights: Tensor) -> list[Tensor]:
    return fold(lambda *rows: interpret(kernels.program, weights, rows, ())[1], x, kernels.widths[1:], levels)


class FusedFold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: LevelKernels, levels: Levels, x: Tensor, *weights: Tensor) -> Any:
        ctx.kernels, ctx.levels = kernels, levels
        tape = pool.lend(kernels.tape_size(levels))
        tables = kernels.forward(levels, x, weights, tape)
        ctx.save_for_backward(tape, x, *weights)
        ctx.set_materialize_grads(False)
        return tuple(tables)

    @staticmethod
    @outside_dynamo
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        tape, x, *weights = ctx.saved_tensors
        program = ctx.kernels.program
        places = [0, *range(len(program.inputs), len(program.inputs) + len(weights))]
        reached = set[int]().union(*program.gradient_paths)
        wanted = [needs and k in reached for k, needs in zip(places, ctx.needs_input_grad[2:], strict=True)]
        if torch.is_grad_enabled() or not all(has_memory(d) for d in gradients if d is not None):
            replay = partial(_replay, ctx.kernels, ctx.levels)
            return None, None, *gradients_by_replay(replay, [x, *weights], wanted, gradients)
        d_x, d_weights = ctx.kernels.backward(ctx.levels, gradients, weights, tape, any(wanted[1:]))
        found = [d_x, *(d_weights or [None] * len(weights))]
        return None, None, *(d if want else None for d, want in zip(found, wanted, strict=True))
