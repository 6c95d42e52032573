"""Make, from the tapes of a step's paths, a function of tensors alone that a scan can run."""

from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from backthrough.loops.rows import Row
from backthrough.loops.symbolic.entries import needed, replay
from backthrough.loops.symbolic.step import Step


class _Path:
    """A path has no tensor of its own. `weights` says which of the pure step's it reads in each slot."""

    def __init__(self, step: Step, weights: dict[int, tuple[int, Tensor]]) -> None:
        tape = step.tape
        self.starts, self.results = tuple(step.starts), (*step.ends, *step.outputs)
        self.tests = tuple((test.slot, test.outcome) for test in tape.tests)
        self.copied, self.inputs = tuple(tape.changed_in_place), tuple(each.slot for each in tape.inputs)
        self.entries, read = needed(tape.entries, self.results, varying=True)
        self.weights = tuple(
            (slot, weights.setdefault(id(tensor), (len(weights), tensor))[0])
            for slot, tensor in tape.outside.items()
            if slot in read
        )

    def key(self) -> Hashable:
        return self.starts, self.results, self.tests, self.copied, self.inputs, self.weights, *self.entries

    def run(
        self, xs: Sequence[Tensor], states: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> dict[int, Tensor]:
        values = dict(zip((*self.inputs, *self.starts), (*xs, *states), strict=True))
        values.update((slot, weights[number]) for slot, number in self.weights)
        values.update([(slot, values[slot].clone()) for slot in self.copied])
        replay(self.entries, values)
        return values

    def agreements(self, values: dict[int, Tensor]) -> list[Tensor]:
        return [values[slot] if outcome else ~values[slot] for slot, outcome in self.tests]


class PureStep:
    """It takes (*xs, *states), and returns the new states, the outputs, and whether each test agrees with its path.

    With several paths, each is computed and the one whose tests all agree is chosen.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        weights: dict[int, tuple[int, Tensor]] = {}
        self.paths = [_Path(step, weights) for step in steps]
        self.weights = [_plain(tensor) for _, tensor in weights.values()]

    def key(self) -> Hashable:
        return tuple(path.key() for path in self.paths)

    def __call__(self, *given: Tensor) -> list[Tensor]:
        states, rest = given[len(given) - len(self.paths[0].starts) :], iter(given)
        chosen: list[Tensor] = []
        agreements: list[Tensor] = []
        for path in self.paths:
            xs = [next(rest) for _ in path.inputs]
            values = path.run(xs, states, self.weights)
            agreements += (own := path.agreements(values))
            if len(self.paths) == 1:
                return [*(values[slot] for slot in path.results), *agreements]
            # A path that is not taken may divide by zero, so no gradient may come back from it, not even 0 · ∞.
            taken = reduce(torch.logical_and, own)
            values = path.run(
                *([_gated(each, taken) for each in group] for group in (xs, states, self.weights))
            )
            results = [values[slot] for slot in path.results]
            chosen = (
                [torch.where(taken, *pair) for pair in zip(results, chosen, strict=True)]
                if chosen
                else results
            )
        return [*chosen, *agreements]


def inputs_of(step: Step) -> list[Tensor]:
    """Gather each input for all the steps of the run. What it is a row of may first have to be computed."""
    tape = step.tape
    values: dict[Any, Any] = {None: None, **tape.outside}
    if bases := [each.base for each in tape.inputs if each.base not in values]:
        replay(needed(tape.entries, bases, varying=False)[0], values)  # type: ignore[arg-type]
    return [each.gather(values[each.base], step.run.steps) for each in tape.inputs]


def states_of(step: Step) -> list[Tensor]:
    """These are copies, as the kernels keep them for the backward pass and the user may change them in place."""
    return [step.tape.originals[slot].clone() for slot in step.starts]


def _gated(tensor: Tensor, taken: Tensor) -> Tensor:
    return torch.where(taken, tensor, tensor.detach()) if tensor.is_floating_point() else tensor


def _plain(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor) if type(tensor) is Row else tensor
