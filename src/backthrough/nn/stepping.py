"""One cell along one direction, on the kernels where they serve and on the reference loop otherwise."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from backthrough.cells import CANDIDATE, Cell, observe
from backthrough.engine.fused import obstacle, outside_dynamo, run_fused, weights_of
from backthrough.engine.launch import Kernels
from backthrough.engine.layout import Layout
from backthrough.engine.loop import unroll
from backthrough.engine.plans import Facts, Plan, inspect, plan_for
from backthrough.engine.trace import Step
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
    """The new states and the marked values by name. `mask` multiplies each candidate."""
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


def _step(cell: Cell, masked: bool, traced: bool, x: Tensor, states: Sequence[Tensor]) -> Results:
    """The new states and the outputs. A dropout mask rides along as a last state that never changes."""
    if not (masked or traced):
        new = advance(cell, x, states)
        return new, new[:1]
    count = len(cell.states)
    new, marks = advance_marked(cell, x, states[:count], states[count] if masked else None)
    return [*new, *states[count:]], [*new, *marks.values()] if traced else new[:1]


def find_plan(
    cell: Cell,
    tensors: list[Tensor],
    facts: Facts,
    masked: bool = False,
    traced: bool = False,
    batch: int = 0,
    warn: bool = True,
) -> Plan[Kernels] | str:
    """The cell's plan, or why it has none. `tensors` and `facts` come from `inspect`."""

    def flat_step(x: Tensor, *states: Tensor) -> list[Tensor]:
        new, outputs = _step(cell, masked, traced, x, states)
        return [*new, *outputs]

    def describe() -> Step:
        return Step(flat_step, cell, [cell.input_size], [*cell.state_sizes, *[cell.hidden_size] * masked])

    return plan_for(cell, tensors, facts, (masked, traced), Kernels, describe, batch, warn)


def run_cell(
    cell: Cell,
    x: Tensor,
    states: Sequence[Tensor | None],
    layout: Layout | Tensor | None,
    reverse: bool,
    traced: bool,
) -> Results:
    """Under tracing, where sizes are symbolic, `layout` is just the lengths of padded sequences, or None."""
    if isinstance(layout, Layout):
        return _run_eagerly(cell, x, states, layout, reverse, traced)
    masked = len(states) > len(cell.states)
    given = _filled(cell, x, states, x.shape[1])
    tensors = [*cell.parameters(), *cell.buffers()]
    if torch.compiler.is_dynamo_compiling() and obstacle([x, *given, *weights_of(tensors)]) is None:
        from backthrough.engine.compiled import EAGER, register, run_compiled

        name = register(find_plan, cell, masked, traced)
        if name == EAGER:
            return _run_eagerly(cell, x, states, layout, reverse, traced)
        if name:
            # This step is dead code. Tracing it makes the compiler guard on all that the cell reads.
            _step(cell, masked, traced, x.sum(0), given)
            results: Results = run_compiled(name, x, given, tensors, layout, reverse)
            return results
    return unroll(partial(_step, cell, masked, traced), x, given, layout, reverse)


@outside_dynamo
def _run_eagerly(
    cell: Cell,
    x: Tensor,
    states: Sequence[Tensor | None],
    layout: Layout | Tensor | None,
    reverse: bool,
    traced: bool,
) -> Results:
    if not isinstance(layout, Layout):
        layout = Layout.padded(x.shape[0], x.shape[1], layout)
    masked = len(states) > len(cell.states)
    tensors, facts = inspect(cell)
    if obstacle([x, *(state for state in states if state is not None), *weights_of(tensors)]) is None:
        plan = find_plan(cell, tensors, facts, masked, traced, layout.batch)
        if isinstance(plan, Plan):
            return run_fused(plan.kernels, layout, reverse, x, states, plan.prologue(tensors))
    padded = layout.pad(x), _filled(cell, x, states, layout.batch), layout.lengths_in_order(), reverse
    if on_cudnn(cell) and x.numel() and not (masked or traced):
        outputs, last = run_native(cell, *padded)
    else:
        outputs, last = unroll(partial(_step, cell, masked, traced), *padded)
    return [layout.unpad(output) for output in outputs], last


def _filled(cell: Cell, x: Tensor, states: Sequence[Tensor | None], batch: int) -> list[Tensor]:
    return [
        x.new_zeros(batch, cell.state_sizes[k]) if state is None else state for k, state in enumerate(states)
    ]
