"""The kernels as PyTorch operators, which `torch.compile` can put in its graph. Imported only under it."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from backthrough.engine import pool, torch_private
from backthrough.engine.fused import unavailable
from backthrough.engine.launch import Kernels, Saved
from backthrough.engine.layout import Layout
from backthrough.engine.plans import Plan, inspect

EAGER = "eager"

_plans: dict[str, Plan[Kernels]] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def register(find_plan: Callable[..., Plan[Kernels] | str], cell: torch.nn.Module, *use: bool) -> str:
    """Name the cell's plan by its content, as compiled graphs are cached on disk. Without a plan, return "".

    The compiler's guards miss some of what a user's step can read, such as an array. Such a step gets `EAGER`,
    to be run outside the graph under our own guard, unless the graph may not be broken.
    """
    tensors, facts = inspect(cell)
    if unavailable():
        return ""
    if facts.values is None:
        return "" if torch_private.compiling_one_graph() else EAGER
    plan = find_plan(cell, tensors, facts, *use)
    if isinstance(plan, str):
        return ""
    order = {id(tensor): index for index, tensor in enumerate([*cell.parameters(), *cell.buffers()])}
    if not all(id(tensor) in order for tensor in tensors):
        return ""
    prologue = plan.prologue.reordered([order[id(tensor)] for tensor in tensors])
    name = hashlib.sha256(
        f"{plan.kernels.program.text()} {prologue} {plan.kernels.target}".encode()
    ).hexdigest()
    _plans[name] = Plan(plan.kernels, prologue)
    return name


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def run_compiled(
    name: str, x: Tensor, states: list[Tensor], tensors: list[Tensor], lengths: Tensor | None, reverse: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs and last states. `tensors` are the cell's parameters and then its buffers."""
    weights = _plans[name].prologue(tensors)
    save = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *states, *weights))
    *results, _, _ = _forward(name, x, states, weights, lengths, reverse, save)
    return results[: -len(states)], results[-len(states) :]


@torch.library.custom_op("backthrough::recurrence", mutates_args=())
def _forward(
    name: str,
    x: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    lengths: Tensor | None,
    reverse: bool,
    save: bool,
) -> list[Tensor]:
    kernels, layout = _plans[name].kernels, Layout.padded(x.shape[0], x.shape[1], lengths)
    workers = kernels.workers(layout)
    # A traced size cannot depend on the lengths, so the tape has room for the padding too.
    tape = pool.lend(save * x.shape[0] * x.shape[1] * kernels.tape_width)
    used = tape[: layout.rows * kernels.tape_width] if save else None
    outputs, last = kernels.forward(layout, reverse, workers, x, states, weights, used)
    return [*outputs, *last, tape, torch.tensor(workers)]


@_forward.register_fake
def _forward_shapes(
    name: str,
    x: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    lengths: Tensor | None,
    reverse: bool,
    save: bool,
) -> list[Tensor]:
    kernels = _plans[name].kernels
    outputs = [x.new_empty(*x.shape[:2], width) for width in kernels.output_widths]
    tape = x.new_empty(save * x.shape[0] * x.shape[1] * kernels.tape_width)
    return [*outputs, *_like(states), tape, x.new_empty((), dtype=torch.int64)]


@torch.library.custom_op("backthrough::recurrence_backward", mutates_args=())
def _backward(
    name: str,
    d_outputs: list[Tensor],
    d_last: list[Tensor],
    weights: list[Tensor],
    tape: Tensor,
    x: Tensor,
    last: list[Tensor],
    workers: Tensor,
    lengths: Tensor | None,
    reverse: bool,
    for_input: bool,
) -> list[Tensor]:
    kernels, layout = _plans[name].kernels, Layout.padded(x.shape[0], x.shape[1], lengths)
    saved = Saved(tape[: layout.rows * kernels.tape_width], x, last)
    d_x, d_states, d_weights = kernels.backward(
        layout,
        reverse,
        int(workers),
        d_outputs,
        d_last,
        weights,
        saved,
        for_input=for_input,
        for_weights=True,
    )
    return [tape.new_empty(0) if d_x is None else d_x, *d_states, *d_weights]


@_backward.register_fake
def _backward_shapes(
    name: str, d_outputs: list[Tensor], d_last: list[Tensor], weights: list[Tensor], tape: Tensor, *rest: Any
) -> list[Tensor]:
    shape = (*d_outputs[0].shape[:2], _plans[name].kernels.input_width) if rest[-1] else (0,)
    return [tape.new_empty(shape), *_like(d_last), *_like(weights)]


def _like(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.name, x, states, weights, lengths, ctx.reverse, _ = inputs
    ctx.states, ctx.for_input = len(states), x.requires_grad
    ctx.mark_non_differentiable(*output[-2:])
    ctx.save_for_backward(*output[-2:], lengths, x, *output[-2 - len(states) : -2], *weights)


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    tape, workers, lengths, x, *rest = ctx.saved_tensors
    last, weights = rest[: ctx.states], rest[ctx.states :]
    d_outputs, d_last = gradients[: -2 - ctx.states], gradients[-2 - ctx.states : -2]
    d_x, *rest = _backward(
        ctx.name, d_outputs, d_last, weights, tape, x, last, workers, lengths, ctx.reverse, ctx.for_input
    )
    return None, d_x if ctx.for_input else None, rest[: ctx.states], rest[ctx.states :], None, None, None


_forward.register_autograd(_differentiate, setup_context=_keep)
