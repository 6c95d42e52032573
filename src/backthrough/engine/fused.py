"""The kernels as a differentiable function."""

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from backthrough.cells.base import is_observed
from backthrough.engine import jit, pool, torch_private
from backthrough.engine.derive import reached
from backthrough.engine.interpret import interpret
from backthrough.engine.launch import Kernels, Saved
from backthrough.engine.layout import Layout
from backthrough.engine.loop import reference_requested, unroll

_PLAIN = (Tensor, torch.nn.Parameter)

P = ParamSpec("P")
R = TypeVar("R")


def outside_dynamo(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, without the seconds that it spends importing a compiler which may never be used."""
    disabled: list[Callable[P, R]] = []

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        if not disabled:
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*args, **kwargs)

    return call


def obstacle(tensors: Sequence[Tensor]) -> str | None:
    """Why the kernels cannot serve a call on these tensors just now, if they cannot."""
    if reference_requested():
        return "backthrough.reference() is active"
    if is_observed():
        return "the cell's marks are being observed"
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        return "the model is being exported"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    compiling = torch.compiler.is_compiling()
    if torch_private.MISSING:
        return torch_private.MISSING if compiling else unavailable()
    if torch_private.has_global_hooks():
        return "a hook is registered for all modules"
    if torch_private.transforms_are_active():
        return "a torch.func transform or forward-mode differentiation is active"
    for tensor in tensors:
        if tensor.dtype is not torch.float32 or not tensor.is_cpu:
            return f"the kernels take float32 on the CPU, not {tensor.dtype} on {tensor.device}"
        if not compiling and type(tensor) not in _PLAIN:
            return f"the kernels take plain tensors, not {type(tensor).__name__}"
    return None if compiling else unavailable()


@cache
def unavailable() -> str | None:
    """Say why no kernel can run in this process, if none can, and warn of it once."""
    if cause := torch_private.MISSING or jit.failure():
        warnings.warn(f"Running without the fused kernels, as {cause}.", stacklevel=2)
    return cause


def weights_of(tensors: list[Tensor]) -> list[Tensor]:
    """Those that decide the path. Masks and indices only meet the kernels after the prologue."""
    return [tensor for tensor in tensors if tensor.is_floating_point()]


def run_fused(
    kernels: Kernels,
    layout: Layout,
    reverse: bool,
    x: Tensor,
    states: Sequence[Tensor | None],
    weights: Sequence[Tensor],
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The outputs at every step and the last states. A state of None is zero."""
    tensors = (x, *states, *weights)
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        results = FusedRecurrence.apply(kernels, layout, reverse, *tensors)  # type: ignore[no-untyped-call]
        return results[: -len(states)], results[-len(states) :]
    return kernels.forward(layout, reverse, kernels.workers(layout), x, states, weights)


class FusedRecurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, layout: Layout, reverse: bool, x: Tensor, *rest: Any) -> Any:
        count = len(kernels.state_widths)
        workers = kernels.workers(layout)
        ctx.kernels, ctx.how = kernels, (layout, reverse, workers)
        tape = pool.lend(layout.rows * kernels.tape_width)
        outputs, last = kernels.forward(layout, reverse, workers, x, rest[:count], rest[count:], tape)
        ctx.save_for_backward(tape, *last, x, *rest)
        ctx.set_materialize_grads(False)
        return *outputs, *last

    @staticmethod
    @outside_dynamo
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        kernels: Kernels = ctx.kernels
        count = len(kernels.state_widths)
        layout, reverse, workers = ctx.how
        kept = ctx.saved_tensors
        (tape, *last), (x, *rest) = kept[: 1 + count], kept[1 + count :]
        has_gradient = tuple(gradient is not None for gradient in gradients)
        ragged = layout.lengths is not None or not layout.steps
        places = reached(kernels.program, has_gradient, max(layout.steps, 1), ragged)
        wanted = [needs and place in places for place, needs in enumerate(ctx.needs_input_grad[3:])]
        given = [gradient for gradient in gradients if gradient is not None]
        if torch.is_grad_enabled() or not all(map(has_memory, given)):
            again = _differentiate_again(kernels, layout, reverse, [x, *rest], wanted, gradients)
            return None, None, None, *again
        d_x, d_states, d_weights = kernels.backward(
            layout,
            reverse,
            workers,
            gradients[:-count],
            gradients[-count:],
            rest[count:],
            Saved(tape, x, last),
            for_input=wanted[0],
            for_weights=any(wanted[1 + count :]),
        )
        found = [d_x, *d_states, *d_weights]
        found += [None] * (len(wanted) - len(found))
        return None, None, None, *(d if want else None for d, want in zip(found, wanted, strict=True))


def has_memory(gradient: Tensor) -> bool:
    """False for the batched and symbolic gradients of vmap and the like."""
    return type(gradient) in _PLAIN and torch_private.has_storage(gradient)


def _differentiate_again(
    kernels: Kernels,
    layout: Layout,
    reverse: bool,
    tensors: list[Any],
    wanted: Sequence[bool],
    gradients: Sequence[Tensor | None],
) -> list[Tensor | None]:
    count = len(kernels.state_widths)

    def replay(x: Tensor, *rest: Any) -> list[Tensor]:
        states = [
            x.new_zeros(layout.batch, width) if state is None else state
            for state, width in zip(rest, kernels.state_widths, strict=False)
        ]
        outputs, last = unroll(
            lambda x, states: interpret(kernels.program, rest[count:], [x], states),
            layout.pad(x),
            states,
            layout.lengths_in_order(),
            reverse,
        )
        return [*map(layout.unpad, outputs), *last]

    return gradients_by_replay(replay, tensors, wanted, gradients)


def gradients_by_replay(
    replay: Callable[..., Sequence[Tensor]],
    tensors: Sequence[Any],
    wanted: Sequence[bool],
    gradients: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """The same gradients from the reference loop, as a graph that can be differentiated in turn."""
    keep_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Fresh views, so that a tensor passed twice, or made from another, gets only its own share.
        tensors = [tensor if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        results = replay(*tensors)
    pairs = [(y, d) for y, d in zip(results, gradients, strict=True) if d is not None and y.requires_grad]
    if not pairs or not any(wanted):
        return [None] * len(wanted)
    ys, ds = zip(*pairs, strict=True)
    sources = [tensor for tensor, want in zip(tensors, wanted, strict=True) if want]
    found = iter(torch.autograd.grad(ys, sources, ds, create_graph=keep_graph, allow_unused=True))
    return [next(found) if want else None for want in wanted]
