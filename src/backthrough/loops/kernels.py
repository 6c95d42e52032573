"""Run a recipe's step along time, on the kernels or for gradient flow."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.plans import History
from backthrough.engine.tracing.calls import Recording
from backthrough.engine.tracing.checks import FailedCheck
from backthrough.engine.trial.sequences import Arguments
from backthrough.engine.watching import FlatScan, Watcher
from backthrough.loops.recipe import Recipe
from backthrough.loops.symbolic.stops import ForTheseSizes, ForThisData, Refusal
from backthrough.loops.unused import Backward
from backthrough.nn.scanning import record_scan, run_scan

_MOST_RECORDINGS = 256
_LARGEST_COPY = 1 << 14
_SEE = "docs/scan.md lists what compiles."

Results = tuple[list[Tensor], list[Tensor]]  # These are the last states, and the outputs with time first.


class Compiler:
    """A compiler serves one loop. Equal tapes on tensors of equal forms have one recording, which is made once."""

    def __init__(self, copy_inputs: bool) -> None:
        self.history, self.copy_inputs = History(), copy_inputs
        self.recordings: dict[Hashable, Recording] = {}

    def run(self, recipe: Recipe, objects: Sequence[Any], steps: int, backward: Backward | None) -> Results:
        given = recipe.pure.arguments(objects, steps)
        if torch.is_grad_enabled():  # The backward pass reads them.
            xs = [x.clone() for x in given.xs] if self.copy_inputs else given.xs
            given = Arguments(xs, (), given.states, list(map(_safe_from_writes, given.tensors)))
        if backward:
            given = backward.entering(given)
        weights: Any = given.tensors
        step = partial(recipe.pure, weights)
        try:
            recording = recipe.recording = recipe.recording or self._recording(recipe, step, given, weights)
            results, plan = run_scan(step, recording, self.history, given, steps)
        except FailedCheck as cause:
            raise ForThisData(str(cause)) from None
        except Unsupported as cause:
            raise Refusal(str(cause), _SEE, recipe.line_of(str(cause))) from None
        recipe.kernels, count = recipe.kernels or plan.describe(), len(given.states)
        results = [*results[-count:], *results[:-count]]
        if backward:
            results = backward.leaving(results)
        return results[:count], results[count:]

    def _recording(self, recipe: Recipe, step: Any, given: Arguments, weights: list[Tensor]) -> Recording:
        if not all(tensor.numel() for tensor in (*given.xs, *given.states, *weights)):
            raise ForTheseSizes("works on a tensor with no elements")
        key = (
            recipe.key,
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            *[(x.shape[1:], x.dtype, x.device) for x in given.xs],
            *[(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in (*given.states, *weights)],
        )
        if recipe.is_settled and (recording := self.recordings.get(key)):
            return recording
        recording = record_scan(step, recipe.customs, given, weights)
        if recipe.is_settled:
            if len(self.recordings) >= _MOST_RECORDINGS:
                self.recordings.clear()
            self.recordings[key] = recording
        return recording


def _safe_from_writes(weight: Tensor) -> Tensor:
    """The backward pass reads every weight, where Python's may not. A threshold is often updated in between."""
    is_small_constant = not weight.requires_grad and weight.numel() <= _LARGEST_COPY
    return weight.clone() if is_small_constant and type(weight) is Tensor else weight


def follow(watcher: Watcher, recipe: Recipe, objects: Sequence[Any], name: str) -> Results:
    xs, _, first, weights = recipe.pure.arguments(objects, recipe.steps)

    def step(xs: Sequence[Tensor], states: Sequence[Tensor]) -> Results:
        results = recipe.pure(weights, *xs, *states)
        return results[: len(first)], results[len(first) :]

    scan = FlatScan(
        step, [*first], recipe.state_names, [*xs], recipe.steps, False, None, name, recipe.in_turn
    )
    if (found := watcher(scan)) is None:
        raise Refusal("carries nothing that a gradient could pass along")
    return found
