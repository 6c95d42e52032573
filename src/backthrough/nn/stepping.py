"""Run one cell along one direction, on the kernels where they serve and on the reference loop otherwise."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backthrough.cells import CANDIDATE, Cell, observe
from backthrough.engine.autograd import outside_dynamo, run_fused
from backthrough.engine.backend import Backend, Kernels, floating_point, why_not_fused
from backthrough.engine.ir.graph import Program, Signature, Unsupported
from backthrough.engine.layout import Layout
from backthrough.engine.plans import Plan, Survey, plan_for, refusal, survey, warn_of_loop
from backthrough.engine.precision import autocast_type
from backthrough.engine.reference import unroll, without_padding
from backthrough.engine.tracing.trace import Step
from backthrough.engine.trial.sequences import Arguments, Launch, Loop
from backthrough.errors import InputError
from backthrough.nn import brief
from backthrough.nn.native import is_standard, on_cudnn, run_native

Results = tuple[Sequence[Tensor], Sequence[Tensor]]  # the outputs at every step, and the last states
_CPU = torch.device("cpu")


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


class Use(NamedTuple):
    """A use says what a layer adds to its cell's step."""

    masked: bool = False  # Recurrent dropout's mask is a constant of the step.
    traced: bool = False  # Every state and mark is an output.
    resets: bool = False  # A second input says where the state is cleared.


_PLAIN = Use()


def take_step(
    cell: Cell, mask: Tensor | None, traced: bool, inputs: Sequence[Tensor], states: Sequence[Tensor]
) -> Results:
    """Return the new states and the outputs. `inputs` are x and, if there are any, the resets."""
    x, *resets = inputs
    if resets:
        states = [state.masked_fill(resets[0] != 0, 0) for state in states]
    if mask is None and not traced:
        new = advance(cell, x, states)
        return new, new[:1]
    new, marks = advance_marked(cell, x, states, mask)
    if not traced:
        return new, new[:1]
    return new, [
        *new,
        *(mark if mark.dim() == 2 else mark.reshape(x.shape[0], -1) for mark in marks.values()),
    ]


def describe_step(cell: Cell, use: Use) -> Step:
    inputs = (cell.input_size, 1) if use.resets else (cell.input_size,)
    signature = Signature(inputs, (cell.hidden_size,) if use.masked else (), tuple(cell.state_sizes))

    def flat_step(*arguments: Tensor) -> list[Tensor]:
        inputs, constants, states, _ = signature.split(arguments)
        new, outputs = take_step(cell, constants[0] if constants else None, use.traced, inputs, states)
        return [*new, *outputs]

    return Step(flat_step, cell, signature)


def find_plan(
    cell: Cell, found: Survey, use: Use = _PLAIN, device: torch.device = _CPU, **call: Any
) -> Plan | str:
    """Return the cell's plan, or why it has none. Keywords go to `plan_for`."""

    def make(backend: Backend, program: Program) -> Kernels[Layout]:
        return backend.along_time(program, device)

    return plan_for(cell, found, use, partial(describe_step, cell, use), make, device=device, **call)


def _proven_plan(
    cell: Cell, found: Survey, flags: tuple[bool, bool, bool], ragged: bool, gradients: tuple[bool, ...]
) -> Plan | str:
    """PyTorch's compiler has no data for a trial, so it gets made-up rows. `gradients` says which get one."""
    use = Use(*flags)
    if isinstance(plan := find_plan(cell, found, use), str):
        return plan
    signature, layout = (
        plan.kernels.program.signature,
        Layout.padded(5, 5, torch.arange(1, 6) if ragged else None),
    )
    shapes: list[tuple[int, ...]] = [(5, 5, width) for width in signature.inputs]
    shapes += [(5, width) for width in signature.constants + signature.states]
    rows = [torch.zeros(shape, requires_grad=wanted) for shape, wanted in zip(shapes, gradients, strict=True)]
    try:
        prove(cell, use, plan, layout, Arguments(*signature.split(rows)[:3], found.tensors), found)
    except Unsupported as cause:
        return refusal(cell, cause)
    return plan


def prove(cell: Cell, use: Use, plan: Plan, layout: Layout, given: Arguments, found: Survey) -> None:
    """Raise `Unsupported` unless the plan's kernels compute the cell's own step."""

    def loop() -> Loop:
        step = describe_step(cell, use).function
        return Loop(step, partial(run_plan, plan), found.tensors, any_batch=found.built_in is not None)

    plan.prove(layout, given, loop)


def run_plan(plan: Plan, layout: Layout, given: Arguments, launch: Launch = run_fused) -> Sequence[Tensor]:
    """Run a cell's kernels, and return (*outputs, *last states)."""
    (kernels, prologue, _), (inputs, masks, states, tensors) = plan, given
    if narrow := inputs[0].dtype is not prologue.dtype:
        masks = [mask.to(prologue.dtype) for mask in masks]
        states = [state if state is None else state.to(prologue.dtype) for state in states]
    if prologue.makes_only_weights:
        series = [x.to(prologue.dtype) for x in inputs] if narrow else inputs
        results = prologue.checked(launch(kernels, layout, [*series, *masks, *states, *prologue(tensors)]))
    else:
        with prologue.undoing_noise(inputs[0].device):
            made, constants, weights = prologue.arguments(
                tensors, _padded(layout, inputs), layout.steps, layout.reverse, inputs[0].device
            )
            arguments = [*map(layout.unpad, made), *masks, *constants, *states, *weights]
            results = prologue.checked(launch(kernels, layout, arguments))
    if narrow or autocast_type():
        return [
            y.to(port.ref.dtype) for y, port in zip(results, prologue.outputs + prologue.states, strict=True)
        ]
    return results


def run_cell(
    cell: Cell,
    inputs: Sequence[Tensor],
    mask: Tensor | None,
    states: Sequence[Tensor | None],
    layout: Layout | Tensor | None,
    reverse: bool,
    traced: bool,
) -> Results:
    """Run a cell along x, which any resets follow in `inputs`. `mask` is recurrent dropout's.

    Under tracing, where sizes are symbolic, `layout` is just the lengths of padded sequences, or None.
    """
    if isinstance(layout, Layout):
        return _run_eagerly(cell, inputs, mask, states, layout, reverse, traced)
    given = filled_states(cell, inputs[0], states, inputs[0].shape[1])
    rows, tensors = (
        [*inputs, *([] if mask is None else [mask]), *given],
        [*cell.parameters(), *cell.buffers()],
    )
    if torch.compiler.is_dynamo_compiling() and why_not_fused([*rows, *floating_point(tensors)]) is None:
        from backthrough.engine.compiled import EAGER, register, run_compiled

        # The compiler takes plain flags for constants, but not a `Use`.
        flags, gradients = (
            (mask is not None, traced, len(inputs) > 1),
            tuple(row.requires_grad for row in rows),
        )
        name = register(_proven_plan, cell, flags, layout is not None, gradients)
        if name == EAGER:
            return _run_eagerly(cell, inputs, mask, states, layout, reverse, traced)
        if name:
            # This step is dead code. Tracing it makes the compiler guard on all that the cell reads.
            take_step(cell, mask, traced, [x.sum(0) for x in inputs], given)
            results = run_compiled(name, rows, tensors, layout, reverse)
            return results[: -len(given)], results[-len(given) :]
    return unroll(partial(take_step, cell, mask, traced), inputs, given, layout, reverse)


@outside_dynamo
def _run_eagerly(
    cell: Cell,
    inputs: Sequence[Tensor],
    mask: Tensor | None,
    states: Sequence[Tensor | None],
    layout: Layout | Tensor | None,
    reverse: bool,
    traced: bool,
) -> Results:
    x, masks = inputs[0], [] if mask is None else [mask]
    if not isinstance(layout, Layout):
        layout = Layout.padded(x.shape[0], x.shape[1], layout)
    found = None if brief.is_single_step(layout) else survey(cell)
    use, on_cpu = Use(mask is not None, traced, len(inputs) > 1), x.is_cpu
    gpu = not on_cpu and (any(use) or not on_cudnn(cell))
    rows = [x, *(state for state in states if state is not None)]
    cause = found and why_not_fused([*rows, *floating_point(found.tensors)], gpu=gpu, func=True)
    if found and not cause and len({row.dtype for row in rows}) > 1:
        cause = "its input and its state are of different types"
    if found and not cause:
        # Many steps are outside the scope of a GPU's kernels, but a standard cell is expected to be fast there.
        plan = find_plan(
            cell,
            found,
            use,
            device=x.device,
            dtype=x.dtype,
            batch=layout.batch,
            warn=on_cpu or is_standard(cell),
        )
        if isinstance(plan, Plan) and (x.numel() or plan.prologue.makes_only_weights):
            directed = layout._replace(reverse=True) if reverse else layout
            given = Arguments(inputs, masks, states, found.tensors)
            try:
                prove(cell, use, plan, directed, given, found)
                results = run_plan(plan, directed, given)
            except Unsupported as failure:
                refusal(cell, failure)
            else:
                return results[: -len(states)], results[-len(states) :]
    rest = filled_states(cell, x, states, layout.batch), layout.lengths_in_order(), reverse
    if on_cudnn(cell) and x.numel() and not any(use):
        outputs, last = run_native(cell, layout.pad(x), *rest)
    else:
        if cause and x.numel():
            surprising = x.is_cuda and (is_standard(cell) or torch.is_autocast_enabled("cuda"))
            warn_of_loop(cell, cause if surprising else None)
        outputs, last = unroll(partial(take_step, cell, mask, traced), list(map(layout.pad, inputs)), *rest)
    return [layout.unpad(output) for output in outputs], last


def _padded(layout: Layout, inputs: Sequence[Tensor]) -> list[Tensor]:
    padded, lengths = list(map(layout.pad, inputs)), layout.lengths_in_order()
    return padded if lengths is None else without_padding(padded, lengths)


def filled_states(cell: Cell, x: Tensor, states: Sequence[Tensor | None], batch: int) -> list[Tensor]:
    return [
        x.new_zeros(batch, cell.state_sizes[k]) if state is None else state for k, state in enumerate(states)
    ]
