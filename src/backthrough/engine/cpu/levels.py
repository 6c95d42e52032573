"""These kernels run a program up a DAG. They fill in the fields of `codegen/levels.py`."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from backthrough.engine.backend import Saved
from backthrough.engine.cpu import pool
from backthrough.engine.cpu.codegen.levels import LevelDriver
from backthrough.engine.cpu.codegen.target import Target
from backthrough.engine.cpu.codegen.threads import Backward, Forward, Variant
from backthrough.engine.cpu.launch import Addresses, Launcher, new_gradients, workers_for
from backthrough.engine.ir.derive import derive
from backthrough.engine.ir.graph import Program
from backthrough.engine.ir.specialise import with_zero_inputs
from backthrough.engine.layout import NONE, Integers, Levels

Tensors = Sequence[Tensor | None]


class LevelKernels:
    """Each pass takes one launch for the leaves, and one for all other levels."""

    def __init__(self, program: Program, target: Target) -> None:
        def launcher(program: Program) -> Launcher:
            return Launcher(LevelDriver, program, derive(program), target)

        self.program, self.target = program, target
        self.input_width, self.state_widths = program.signature.inputs[0], program.output_widths
        self.arity = (len(program.inputs) - 1) // len(program.outputs)
        self.zeros = torch.zeros(max(program.signature.inputs), dtype=torch.float32, device="cpu")
        self.leaf = launcher(with_zero_inputs(program, range(1, len(program.inputs))))
        self.inner = launcher(program)
        self.inner_without_input = launcher(with_zero_inputs(program, [0]))

    def describe(self) -> str:
        return (
            f"Fused: in vectors of {self.target.lanes} floats for {self.target.cpu}. Training saves "
            f"{4 * self.leaf.tape_width} bytes for a leaf, and up to {4 * self.inner.tape_width} for any "
            "other node."
        )

    def tape_size(self, layout: Levels) -> int:
        return sum(size for _, _, size in self._launches(layout))

    def new_tape(self, size: int) -> Tensor:
        return pool.tape(size)

    def workers(self, multiplications: int) -> int:
        return workers_for(multiplications)

    def forward(
        self, layout: Levels, arguments: Tensors, tape: Tensor | None = None
    ) -> tuple[list[Tensor], int]:
        x, *weights = arguments
        tables = [pool.empty(layout.nodes, width) for width in self.state_widths]
        self._run(Forward(saving=tape is not None), layout, x, tables, weights, (), tape)
        return tables, 0  # The tape lies in the order of the nodes, however they were dealt out.

    def backward(
        self, layout: Levels, saved: Saved, gradients: Tensors, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        weights, for_weights = saved.arguments[1:], any(wanted[1:])
        d_x = pool.zeros((layout.input_rows, self.input_width))
        # These are copies, as the kernel adds each parent's share to them.
        deltas = [pool.empty(layout.nodes, width) for width in self.state_widths]
        for delta, given in zip(deltas, gradients, strict=True):
            delta.zero_() if given is None else delta.copy_(given)
        d_weights = new_gradients(weights, for_weights)
        variant = Backward((True,) * len(self.program.inputs), for_weights)
        self._run(variant, layout, d_x, deltas, weights, d_weights, saved.tape)
        return [d_x, *d_weights]

    def _launches(self, levels: Levels) -> Iterator[tuple[Launcher, Integers, int]]:
        """Yield each kind of node that the DAG has, with the bounds of its levels and the size of its tape."""
        bounds = levels.bounds
        inner = self.inner if (levels.inputs[bounds[1] :] != NONE).any() else self.inner_without_input
        for launcher, part in ((self.leaf, bounds[:2]), (inner, bounds[1:])):
            if part[0] < part[-1]:
                yield launcher, part, int(part[-1] - part[0]) * launcher.tape_width

    def _run(
        self,
        variant: Variant,
        levels: Levels,
        x: Tensor | None,
        states: Sequence[Tensor],
        weights: Tensors,
        d_weights: Tensors,
        tape: Tensor | None,
    ) -> None:
        if levels.arity != self.arity:
            raise RuntimeError(f"Expected {self.arity} places for children, but got {levels.arity}")
        addresses = Addresses(self.zeros.data_ptr())
        table_sizes = [
            levels.input_rows * self.input_width,
            *(levels.nodes * width for width in self.state_widths),
        ]
        tables = addresses.dense([x, *states], table_sizes)
        shared = [levels.children.ctypes.data, levels.inputs.ctypes.data, self.zeros.data_ptr()]
        launches = list(self._launches(levels))
        sizes = [size for _, _, size in launches]
        tape_start = 0 if tape is None else addresses.dense([tape], [sum(sizes)])[0]
        for turn in range(len(launches))[:: -1 if isinstance(variant, Backward) else 1]:
            launcher, bounds, _ = launches[turn]
            driver, _ = launcher.compiled(variant)
            workers = self.workers(int(bounds[-1] - bounds[0]) * driver.layout.packed_size)
            fields = [len(bounds) - 1, bounds.ctypes.data, *shared, tape_start + 4 * sum(sizes[:turn])]
            launcher.launch(variant, workers, weights, d_weights, [*fields, 0, 0, 0, *tables], addresses)
