"""Run one cell along one direction, on the kernels where they serve and on the reference loop otherwise."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from backthrough.cells import CANDIDATE, Cell, observe
from backthrough.engine.autograd import outside_dynamo, run_fused
from backthrough.engine.backend import Backend, Kernels, floating_point, why_not_fused
from backthrough.engine.ir.graph import Program, Signature
from backthrough.engine.layout import Layout
from backthrough.engine.plans import Plan, Survey, plan_for, survey
from backthrough.engine.reference import unroll
from backthrough.engine.tracing.trace import Step
from backthrough.errors import InputError
from backthrough.nn.native import on_cudnn, run_native

Results = tuple[Sequence[Tensor], Sequence[Tensor]]  # the outputs at every step, and the last states


def advance(cell: Cell, x: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    """Call a cell, and check that it keeps its side of the contract."""
    returned = cell(x, *states)
    new = list(returned) if isinstance(returned, (tuple, list)) else [returned]
    if len(new) != len(states) or not all(isinstance(state, Tensor) for state in new):
        raise InputError(
            f"{type(cell).__name__}.forward must return one tensor for each of its states {cell.states}."
        )
    for name, before, after in zip(cell.states, states, new, strict=True):
        if not torch.jit.is_tracing() and after.shape != before.shape:
            raise InputError(
                f"{type(cell).__name__}.forward was given {name} of shape {tuple(before.shape)} and returned "
                f"{tuple(after.shape)}. A state keeps its shape."
            )
    return new


def advance_marked(
    cell: Cell, x: Tensor, states: Sequence[Tensor], mask: Tensor | None = None
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Return the new states and the marked values by name. `mask` multiplies each candidate."""
    marks: dict[str, Tensor] = {}

    def note(name: str, value: Tensor) -> Tensor:
        taken = [*cell.states, *marks]
        marks[f"{name}#{len(marks)}" if name in taken else name] = value
        return value * mask if mask is not None and name == CANDIDATE else value

    with observe(note):
        new = advance(cell, x, states)
    if mask is not None and CANDIDATE not in marks:
        raise InputError(
            f"Recurrent dropout acts on self.candidate(...), which {type(cell).__name__} does not mark."
        )
    return new, marks


def _step(cell: Cell, mask: Tensor | None, traced: bool, x: Tensor, states: Sequence[Tensor]) -> Results:
    """Return the new states and the outputs. A traced step puts out every state and mark."""
    if mask is None and not traced:
        new = advance(cell, x, states)
        return new, new[:1]
    new, marks = advance_marked(cell, x, states, mask)
    return new, [*new, *marks.values()] if traced else new[:1]


def find_plan(
    cell: Cell, found: Survey, masked: bool = False, traced: bool = False, **call: Any
) -> Plan | str:
    """Return the cell's plan, or why it has none. Further keywords go to `plan_for`."""

    def flat_step(x: Tensor, *rest: Tensor) -> list[Tensor]:
        mask, states = (rest[0], rest[1:]) if masked else (None, rest)
        new, outputs = _step(cell, mask, traced, x, states)
        return [*new, *outputs]

    def describe() -> Step:
        constants = (cell.hidden_size,) if masked else ()
        return Step(flat_step, cell, Signature((cell.input_size,), constants, tuple(cell.state_sizes)))

    return plan_for(cell, found, (masked, traced), describe, _along_time, **call)


def _along_time(backend: Backend, program: Program) -> Kernels[Layout]:
    return backend.along_time(program)


def run_kernels(
    kernels: Kernels[Layout], layout: Layout, reverse: bool, arguments: Sequence[Tensor | None]
) -> Results:
    """Run the kernels on (x, *constants, *states, *weights)."""
    results = run_fused(kernels, layout._replace(reverse=True) if reverse else layout, arguments)
    count = len(kernels.program.outputs)
    return results[:count], results[count:]


def run_cell(
    cell: Cell,
    x: Tensor,
    mask: Tensor | None,
    states: Sequence[Tensor | None],
    layout: Layout | Tensor | None,
    reverse: bool,
    traced: bool,
) -> Results:
    """Run a cell along x. `mask` is recurrent dropout's.

    Under tracing, where sizes are symbolic, `layout` is just the lengths of padded sequences, or None.
    """
    if isinstance(layout, Layout):
        return _run_eagerly(cell, x, mask, states, layout, reverse, traced)
    given = _filled(cell, x, states, x.shape[1])
    rows, tensors = [x, *([] if mask is None else [mask]), *given], [*cell.parameters(), *cell.buffers()]
    if torch.compiler.is_dynamo_compiling() and why_not_fused([*rows, *floating_point(tensors)]) is None:
        from backthrough.engine.compiled import EAGER, register, run_compiled

        name = register(find_plan, cell, mask is not None, traced)
        if name == EAGER:
            return _run_eagerly(cell, x, mask, states, layout, reverse, traced)
        if name:
            # This step is dead code. Tracing it makes the compiler guard on all that the cell reads.
            _step(cell, mask, traced, x.sum(0), given)
            results = run_compiled(name, rows, tensors, layout, reverse)
            return results[: -len(given)], results[-len(given) :]
    return unroll(partial(_step, cell, mask, traced), x, given, layout, reverse)


@outside_dynamo
def _run_eagerly(
    cell: Cell,
    x: Tensor,
    mask: Tensor | None,
    states: Sequence[Tensor | None],
    layout: Layout | Tensor | None,
    reverse: bool,
    traced: bool,
) -> Results:
    if not isinstance(layout, Layout):
        layout = Layout.padded(x.shape[0], x.shape[1], layout)
    rows, found = [x, *states] if mask is None else [x, mask, *states], survey(cell)
    if why_not_fused([*(row for row in rows if row is not None), *floating_point(found.tensors)]) is None:
        plan = find_plan(cell, found, mask is not None, traced, device=x.device.type, batch=layout.batch)
        if isinstance(plan, Plan):
            return run_kernels(plan.kernels, layout, reverse, [*rows, *plan.prologue(found.tensors)])
    padded = layout.pad(x), _filled(cell, x, states, layout.batch), layout.lengths_in_order(), reverse
    if on_cudnn(cell) and x.numel() and mask is None and not traced:
        outputs, last = run_native(cell, *padded)
    else:
        outputs, last = unroll(partial(_step, cell, mask, traced), *padded)
    return [layout.unpad(output) for output in outputs], last


def _filled(cell: Cell, x: Tensor, states: Sequence[Tensor | None], batch: int) -> list[Tensor]:
    return [
        x.new_zeros(batch, cell.state_sizes[k]) if state is None else state for k, state in enumerate(states)
    ]
