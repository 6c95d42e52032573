"""Python's backward pass never visits an appended tensor that the loss leaves out, and the kernels visit every step.

They send zeros back from such a row, which is harmless unless one meets an infinity or a NaN. So where rows were left
out and a gradient has come out as NaN, PyTorch takes the steps again and differentiates the used rows alone.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from backthrough.engine import torch_private
from backthrough.engine.autograd import outside_dynamo
from backthrough.engine.precision import without_autocast
from backthrough.engine.reference import reference
from backthrough.engine.trial.sequences import Arguments
from backthrough.loops.pure import PureStep, random_state


class Backward:
    """This watches the gradients that enter one run's scan, and those that leave it."""

    def __init__(self, pure: PureStep, appends: int, steps: int, rewind: Callable[[], None]) -> None:
        self.pure, self.steps, self.rewind = pure, steps, rewind
        self.used: list[set[int]] = [set() for _ in range(appends)]  # The rows note themselves here.
        self.seeds: dict[int, Tensor] = {}  # These are the gradients of (*last states, *outputs), by place.
        self.has_a_graph = False  # Gradients may then also come from a second derivative.
        self._counts = 0, 0

    def entering(self, given: Arguments) -> Arguments:
        self._counts = len(given.xs), len(given.states)
        return self._arguments(_through(_Entry, self, [*given.xs, *given.states, *given.tensors]))

    def leaving(self, results: list[Tensor]) -> list[Tensor]:
        return _through(_Exit, self, results)

    def _arguments(self, tensors: list[Tensor]) -> Arguments:
        xs, states = self._counts
        return Arguments(tensors[:xs], (), tensors[xs : xs + states], tensors[xs + states :])

    def mended(self, ctx: Any, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        left_out = any(len(rows) < self.steps for rows in self.used) and not self.has_a_graph
        if left_out and any(_may_be_nan(each) for each in gradients if each is not None):
            gradients = self._from_used_rows(ctx.saved_tensors, ctx.places)
        else:
            self.has_a_graph |= torch.is_grad_enabled()
        self.seeds = {}
        for rows in self.used:
            rows.clear()
        return gradients

    def _from_used_rows(self, saved: Sequence[Tensor], places: list[int]) -> Sequence[Tensor | None]:
        keep_graph, resume = torch.is_grad_enabled(), random_state()
        self.rewind()
        try:
            with torch.enable_grad(), without_autocast(), reference():
                # With fresh views, a tensor that is passed twice, or made from another, gets only its own share.
                given = [each.view_as(each) for each in saved]
                states, columns = self.pure.unrolled(self._arguments(given), self.steps)
        finally:
            resume()
        pairs = []
        for place, seed in self.seeds.items():
            if (k := place - len(states)) < 0:
                pairs.append((states[place], seed))
            else:
                used = sorted(self.used[k]) if k < len(self.used) else range(self.steps)
                pairs += [(columns[k][at], seed[at]) for at in used]
        if not (pairs := [pair for pair in pairs if pair[0].requires_grad]):
            return [None] * len(places)
        results, seeds = zip(*pairs, strict=True)
        sources = [given[place] for place in places]
        return torch.autograd.grad(results, sources, seeds, create_graph=keep_graph, allow_unused=True)


def _may_be_nan(gradient: Tensor) -> bool:
    """A batch of gradients under vmap cannot be read."""
    return not torch_private.has_storage(gradient) or math.isnan(abs(gradient.sum().item()))


def _through(gate: Any, backward: Backward, tensors: list[Tensor]) -> list[Tensor]:
    """Pass those that need a gradient through a function that leaves their values as they are."""
    passed = list(tensors)
    if places := [k for k, each in enumerate(tensors) if each.requires_grad]:
        for k, each in zip(
            places, gate.apply(backward, tensors, places, *(tensors[k] for k in places)), strict=True
        ):
            passed[k] = each
    return passed


class _Exit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Backward, _: list[Tensor], places: list[int], *passed: Tensor) -> Any:
        ctx.watching, ctx.places = backward, places
        ctx.set_materialize_grads(False)
        return tuple(each.detach() for each in passed)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        pairs = zip(ctx.places, gradients, strict=True)
        ctx.watching.seeds = {place: each for place, each in pairs if each is not None}
        return None, None, None, *gradients


class _Entry(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backward: Backward, tensors: list[Tensor], places: list[int], *passed: Tensor
    ) -> Any:
        ctx.save_for_backward(*tensors)
        return _Exit.forward(ctx, backward, tensors, places, *passed)

    @staticmethod
    @outside_dynamo
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        return None, None, None, *ctx.watching.mended(ctx, gradients)
