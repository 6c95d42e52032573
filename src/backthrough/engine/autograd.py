"""One autograd function makes any backend's kernels differentiable, to any order."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, wraps
from itertools import compress
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from backthrough.engine import torch_private
from backthrough.engine.backend import PLAIN_TENSORS, Kernels, Saved
from backthrough.engine.ir.derive import differentiates_in_vain, reached_along_time
from backthrough.engine.ir.graph import Program
from backthrough.engine.layout import Layout, Levels
from backthrough.engine.reference import replay, why_reference
from backthrough.engine.transforms import run_transformed

P = ParamSpec("P")
R = TypeVar("R")
# Along time, two things decide where gradients reach: how many steps can matter, and whether the lengths differ.
Course = tuple[int, bool] | None


def outside_dynamo(function: Callable[P, R]) -> Callable[P, R]:
    """Act as `torch.compiler.disable` does, without its seconds of importing a compiler that may never be used."""
    disabled: list[Callable[P, R]] = []

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        # Where the plain loop is wanted, as while a step is being recorded, there is nothing to hide.
        if "torch._dynamo" not in sys.modules or (not torch.compiler.is_compiling() and why_reference()):
            return function(*args, **kwargs)
        if not disabled:
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*args, **kwargs)

    return call


def run_fused(
    kernels: Kernels[Any], layout: Layout | Levels, arguments: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """Run the kernels, saving for the backward pass only if one can follow. `Kernels` gives the orders."""
    if torch_private.transforms_are_active():
        return run_transformed(partial(run_fused, kernels), kernels.program, layout, arguments)
    if torch.is_grad_enabled():
        for tensor in arguments:
            if tensor is not None and tensor.requires_grad:
                results: Sequence[Tensor] = Fused.apply(kernels, layout, *arguments)  # type: ignore[no-untyped-call]
                return results
    return kernels.forward(layout, arguments)[0]


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels[Any], layout: Layout | Levels, *arguments: Tensor | None) -> Any:
        program, tape = kernels.program, kernels.new_tape(kernels.tape_size(layout))
        results, ctx.split = kernels.forward(layout, arguments, tape)
        ctx.kernels, ctx.layout, ctx.course = kernels, layout, _course(program, layout)
        # A carried state is copied, as the caller may change it in place.
        last = [results[len(program.outputs) + k].clone() for k in kernels.carried]
        ctx.save_for_backward(tape, *last, *arguments)
        ctx.set_materialize_grads(False)
        if fixed := _free_of_gradients(program, ctx.course, ctx.needs_input_grad[2:]):
            ctx.mark_non_differentiable(*(results[place] for place in fixed))
        return tuple(results)

    @staticmethod
    @outside_dynamo
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        kernels, layout, needed, kept = ctx.kernels, ctx.layout, ctx.needs_input_grad[2:], ctx.saved_tensors
        program, arguments = kernels.program, kept[-len(needed) :]
        given = tuple([gradient is not None for gradient in gradients])
        wanted, in_vain = _wanted(program, ctx.course, given, needed)
        # The kernels give first derivatives of plain tensors.
        if torch.is_grad_enabled() or not all(map(_has_memory, compress(gradients, given))):
            found = _gradients_by_replay(program, layout, arguments, gradients, wanted)
        else:
            saved = Saved(arguments, dict(zip(kernels.carried, kept[1:], strict=False)), kept[0], ctx.split)
            # The forward call has had this machine code tried. To ask for less could pick another.
            found = kernels.backward(layout, saved, gradients, needed)
            # A result that the loss does not use can spoil the gradients only with NaN, which the loop avoids.
            if in_vain and any(map(_has_nan, compress(found, wanted))):
                found = _gradients_by_replay(program, layout, arguments, gradients, wanted)
        return None, None, *[d if want else None for d, want in zip(found, wanted, strict=True)]


def _course(program: Program, layout: Layout | Levels) -> Course:
    if isinstance(layout, Levels):
        return None
    return min(layout.steps, 2 * len(program.states) + 1), layout.lengths is not None


@lru_cache(1024)
def _wanted(
    program: Program, course: Course, given: tuple[bool, ...], needed: tuple[bool, ...]
) -> tuple[list[bool], bool]:
    """Say which arguments PyTorch would give a gradient, and not None, if it ran the step itself.

    Say too whether the kernels differentiate work that it would leave out.
    """
    if course:
        steps, ragged = course
        reached = reached_along_time(program, given, max(steps, 1), ragged or not steps)
    else:
        # The program takes the children's states and messages as arguments, and the kernels do not.
        children = len(program.inputs) + len(program.constants) - 1
        reached = {
            max(k - children, 0) for path in program.gradient_paths for k in path if not 0 < k <= children
        }
    wanted = [needs and place in reached for place, needs in enumerate(needed)]
    return wanted, differentiates_in_vain(program, given)


def _has_nan(gradient: Tensor | None) -> bool:
    return gradient is not None and math.isnan(gradient.sum().item())


@lru_cache(1024)
def _free_of_gradients(program: Program, course: Course, needed: tuple[bool, ...]) -> list[int]:
    """Find the results that would not require a gradient if PyTorch ran the step, such as a clock."""
    if not course or not course[0]:
        return []
    results = range(len(program.outputs) + len(program.states))
    reached = (reached_along_time(program, tuple(k == one for k in results), *course) for one in results)
    return [result for result, places in enumerate(reached) if not any(needed[place] for place in places)]


def _has_memory(gradient: Any) -> bool:
    """Return False for the batched and symbolic gradients of vmap and the like."""
    return type(gradient) in PLAIN_TENSORS and torch_private.has_storage(gradient)


def _gradients_by_replay(
    program: Program,
    layout: Layout | Levels,
    arguments: Sequence[Any],
    gradients: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Take the gradients from the reference loop, as a graph that can be differentiated in turn."""
    keep_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(arguments[0].device.type, enabled=False):
        # With fresh views, a tensor that is passed twice, or made from another, gets only its own share.
        arguments = [tensor if tensor is None else tensor.view_as(tensor) for tensor in arguments]
        results = replay(program, layout, arguments)
    pairs = [(y, d) for y, d in zip(results, gradients, strict=True) if d is not None and y.requires_grad]
    if not pairs or not any(wanted):
        return [None] * len(wanted)
    ys, ds = zip(*pairs, strict=True)
    sources = [tensor for tensor, want in zip(arguments, wanted, strict=True) if want]
    found = iter(torch.autograd.grad(ys, sources, ds, create_graph=keep_graph, allow_unused=True))
    return [next(found) if want else None for want in wanted]
