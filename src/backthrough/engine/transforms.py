"""Two autograd functions carry the kernels' launches down through `torch.func.vmap` and `grad`, in any nesting."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from backthrough.engine import torch_private
from backthrough.engine.ir.graph import Program
from backthrough.engine.layout import Layout, Levels
from backthrough.engine.reference import replay
from backthrough.engine.tracing.samples import needs_gradient


class _Job(NamedTuple):
    launch: Callable[
        [Any, Sequence[Tensor | None]], Sequence[Tensor]
    ]  # It runs the kernels on plain tensors.
    program: Program
    layout: Layout | Levels
    needed: tuple[
        bool, ...
    ]  # These arguments get a gradient at some level. That machine code has been tried.


def run_transformed(
    launch: Callable[..., Sequence[Tensor]],
    program: Program,
    layout: Layout | Levels,
    arguments: Sequence[Tensor | None],
) -> Sequence[Tensor]:
    job = _Job(launch, program, layout, tuple(map(needs_gradient, arguments)))
    return _applied(_Forward, job, arguments)


def _applied(function: Any, job: _Job, tensors: Sequence[Tensor | None]) -> Sequence[Tensor]:
    # As a tuple, the job would be taken apart by the transforms.
    results: Sequence[Tensor] = function.apply(lambda: job, *tensors)
    return results


class _Launch(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.job = inputs[0]()
        ctx.save_for_backward(*inputs[1:])
        ctx.set_materialize_grads(False)


class _Forward(_Launch):
    @staticmethod
    def forward(job: Callable[[], _Job], *arguments: Tensor | None) -> Any:
        return tuple(job().launch(job().layout, arguments))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        found = iter(_applied(_Backward, ctx.job, [*ctx.saved_tensors, *gradients]))
        return None, *(next(found) if needed else None for needed in ctx.job.needed)

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], job: Callable[[], _Job], *arguments: Any) -> Any:
        folded = _as_one_batch(job(), info.batch_size, axes[1:], arguments)
        return folded or _one_by_one(_Forward, job(), info.batch_size, axes[1:], arguments), 0


class _Backward(_Launch):
    """It takes (*arguments, *gradients of the results). A tape cannot be mapped, so the forward pass is run again."""

    @staticmethod
    def forward(job: Callable[[], _Job], *tensors: Tensor | None) -> Any:
        launch, _, layout, needed = job()
        leaves = [
            t if t is None else t.detach().requires_grad_(on) for t, on in zip(tensors, needed, strict=False)
        ]
        with torch.enable_grad():
            pairs = zip(launch(layout, leaves), tensors[len(needed) :], strict=True)
            terms = [(y * d.detach()).sum() for y, d in pairs if d is not None and y.requires_grad]
            sources: list[Any] = list(compress(leaves, needed))
            if not terms:
                return tuple(map(torch.zeros_like, sources))
            loss = torch.stack(terms).sum()
        return torch.autograd.grad(loss, sources, materialize_grads=True)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        """Second derivatives come from the reference loop."""
        (_, program, layout, needed), tensors = ctx.job, dict(enumerate(ctx.saved_tensors))

        def first_derivatives(given: dict[int, Tensor]) -> list[Tensor]:
            def run(moved: dict[int, Tensor]) -> list[Tensor]:
                return replay(program, layout, [(tensors | given | moved)[k] for k in range(len(needed))])

            results, pull = torch.func.vjp(run, {k: given[k] for k in compress(range(len(needed)), needed)})[
                :2
            ]
            return list(
                pull([given.get(k, torch.zeros_like(y)) for k, y in enumerate(results, len(needed))])[
                    0
                ].values()
            )

        firsts, pull = torch.func.vjp(first_derivatives, {k: t for k, t in tensors.items() if t is not None})[
            :2
        ]
        (found,) = pull(
            [torch.zeros_like(y) if d is None else d for y, d in zip(firsts, gradients, strict=True)]
        )
        return None, *map(found.get, tensors)

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], job: Callable[[], _Job], *tensors: Any) -> Any:
        return _one_by_one(_Backward, job(), info.batch_size, axes[1:], tensors), 0


def _one_by_one(
    function: Any, job: _Job, count: int, axes: Sequence[int | None], tensors: Sequence[Any]
) -> tuple[Tensor, ...]:
    columns = [[t] * count if axis is None else t.unbind(axis) for t, axis in zip(tensors, axes, strict=True)]
    results = [_applied(function, job, sample) for sample in zip(*columns, strict=True)]
    return tuple(map(torch.stack, zip(*results, strict=True)))


def _as_one_batch(
    job: _Job, count: int, axes: Sequence[int | None], arguments: Sequence[Any]
) -> tuple[Tensor, ...] | None:
    """Where the samples share the weights, run all of their sequences at once. Return None where they do not."""
    layout, rows = job.layout, len(job.program.signature.names)
    if (
        not isinstance(layout, Layout)
        or layout.offsets is not None
        or any(a is not None for a in axes[rows:])
    ):
        return None

    def joined(tensor: Tensor | None, axis: int | None) -> Tensor | None:
        if tensor is None:
            return None
        each = tensor.expand(count, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        return each.movedim(0, -3).flatten(-3, -2)

    with torch_private.outside_transforms():
        own = layout.lengths_in_order()
        lengths = None if own is None else torch.from_numpy(np.tile(own.numpy(), count))
        whole = Layout.padded(layout.steps, count * layout.batch, lengths)._replace(reverse=layout.reverse)
    given = [*map(joined, arguments[:rows], axes), *arguments[rows:]]
    results = _applied(_Forward, job._replace(layout=whole), given)
    return tuple(y.unflatten(-2, (count, layout.batch)).movedim(-3, 0) for y in results)
