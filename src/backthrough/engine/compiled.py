"""These operators let `torch.compile` put the kernels in its graph. Nothing else imports this file."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from backthrough.engine import torch_private
from backthrough.engine.backend import Saved
from backthrough.engine.layout import Layout
from backthrough.engine.plans import Plan, survey

EAGER = "eager"

_plans: dict[str, Plan] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def register(find_plan: Callable[..., Plan | str], cell: torch.nn.Module, *use: Any) -> str:
    """Name the cell's plan by its content, as compiled graphs are cached on disk. Without a plan, return "".

    The compiler's guards miss some of what a user's step can read, such as an array. Such a step gets `EAGER`,
    to be run outside the graph under our own guard, unless the graph may not be broken.
    """
    found = survey(cell)
    if found.built_in is None:
        return "" if torch_private.compiling_one_graph() else EAGER
    plan = find_plan(cell, found, *use)
    order = {id(tensor): index for index, tensor in enumerate([*cell.parameters(), *cell.buffers()])}
    if isinstance(plan, str) or not all(id(tensor) in order for tensor in found.tensors):
        return ""
    prologue = plan.prologue.reordered([order[id(tensor)] for tensor in found.tensors])
    content = f"{plan.kernels.program.text()} {prologue} {plan.kernels.describe()}"
    name = hashlib.sha256(content.encode()).hexdigest()
    _plans[name] = plan._replace(prologue=prologue)
    return name


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def run_compiled(
    name: str, rows: list[Tensor], tensors: list[Tensor], lengths: Tensor | None, reverse: bool
) -> list[Tensor]:
    """Run a plan on (x, *constants, *states). `tensors` are the cell's parameters and then its buffers."""
    arguments = [*rows, *_plans[name].prologue(tensors)]
    save = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in arguments)
    results: list[Tensor] = _forward(name, arguments, lengths, reverse, save)[:-2]
    return results


def _layout(x: Tensor, lengths: Tensor | None, reverse: bool) -> Layout:
    return Layout.padded(x.shape[0], x.shape[1], lengths)._replace(reverse=reverse)


def _tape_size(name: str, x: Tensor, save: bool) -> int:
    """A traced size cannot depend on the lengths, so the tape has room for the padding too."""
    return _plans[name].kernels.tape_size(_layout(x, None, False)) if save else 0


@torch.library.custom_op("backthrough::recurrence", mutates_args=())
def _forward(
    name: str, arguments: list[Tensor], lengths: Tensor | None, reverse: bool, save: bool
) -> list[Tensor]:
    kernels, layout = _plans[name].kernels, _layout(arguments[0], lengths, reverse)
    tape = kernels.new_tape(_tape_size(name, arguments[0], save))
    results, split = kernels.forward(layout, arguments, tape[: kernels.tape_size(layout)] if save else None)
    return [*results, tape, torch.tensor(split)]


@_forward.register_fake
def _forward_shapes(
    name: str, arguments: list[Tensor], lengths: Tensor | None, reverse: bool, save: bool
) -> list[Tensor]:
    program, x = _plans[name].kernels.program, arguments[0]
    outputs = [x.new_empty(*x.shape[:2], width) for width in program.output_widths]
    last = [x.new_empty(x.shape[1], width) for width in program.signature.states]
    return [*outputs, *last, x.new_empty(_tape_size(name, x, save)), x.new_empty((), dtype=torch.int64)]


@torch.library.custom_op("backthrough::recurrence_backward", mutates_args=())
def _backward(
    name: str,
    arguments: list[Tensor],
    wanted: list[bool],
    gradients: list[Tensor],
    kept: list[Tensor],
    lengths: Tensor | None,
    reverse: bool,
) -> list[Tensor]:
    kernels, layout = _plans[name].kernels, _layout(arguments[0], lengths, reverse)
    *last, tape, split = kept
    saved = Saved(arguments, dict(enumerate(last)), tape[: kernels.tape_size(layout)], int(split))
    found = zip(kernels.backward(layout, saved, gradients, wanted), wanted, strict=True)
    return [gradient for gradient, want in found if want and gradient is not None]


@_backward.register_fake
def _backward_shapes(name: str, arguments: list[Tensor], wanted: list[bool], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, want in zip(arguments, wanted, strict=True) if want]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.name, arguments, lengths, ctx.reverse, _ = inputs
    ctx.wanted = [tensor.requires_grad for tensor in arguments]
    ctx.mark_non_differentiable(*output[-2:])
    ctx.save_for_backward(lengths, *arguments, *output[len(_plans[ctx.name].kernels.program.outputs) :])


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    lengths, *rest = ctx.saved_tensors
    arguments, kept = rest[: len(ctx.wanted)], rest[len(ctx.wanted) :]
    found = iter(_backward(ctx.name, arguments, ctx.wanted, gradients[:-2], kept, lengths, ctx.reverse))
    return None, [next(found) if want else None for want in ctx.wanted], None, None, None


_forward.register_autograd(_differentiate, setup_context=_keep)
