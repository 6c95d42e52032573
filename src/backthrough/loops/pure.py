"""Make, from the tapes of a step's paths, a function of tensors alone that a scan can run."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from backthrough.engine.trial.sequences import Arguments
from backthrough.loops.objects import Numbering
from backthrough.loops.rows import Row
from backthrough.loops.symbolic.entries import needed, replay
from backthrough.loops.symbolic.step import Step


class _Path:
    """A path has no tensor of its own. `weights` says which of the pure step's it reads in each slot."""

    def __init__(self, step: Step, weights: Numbering, number: Numbering) -> None:
        tape = step.tape
        self.starts, self.results = tuple(step.starts), (*step.ends, *step.outputs)
        self.tests = tuple((test.slot, test.outcome) for test in tape.tests)
        self.copied, self.inputs = tuple(tape.changed_in_place), tuple(each.slot for each in tape.inputs)
        self.entries, read = needed(tape.entries, self.results, varying=True)
        self.weights = tuple((slot, weights(tensor)) for slot, tensor in tape.outside.items() if slot in read)
        self.outside = {slot: number(tensor) for slot, tensor in tape.outside.items()}
        self.gathers = [(each.gather, each.base, list(map(number, each.items))) for each in tape.inputs]
        bases = (each.base for each in tape.inputs if each.base is not None)
        self.before = needed(tape.entries, bases, varying=False)[0]  # These make what the inputs are rows of.

    def key(self) -> Hashable:
        return self.starts, self.results, self.tests, self.copied, self.inputs, self.weights, *self.entries

    def gathered(self, objects: Sequence[Any], steps: int) -> Iterator[Tensor]:
        values = {slot: objects[number] for slot, number in self.outside.items()}
        replay(self.before, values)
        for gather, base, items in self.gathers:
            yield gather([objects[number] for number in items] if base is None else values[base], steps)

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
    """It takes (weights, *xs, *states), and returns the new states, the outputs, and whether each test agrees with its
    path. If it `keeps_states`, the new states follow once more, as outputs.

    With several paths, each is computed and the one whose tests all agree is chosen.
    """

    def __init__(self, steps: Sequence[Step], number: Numbering, keeps_states: bool) -> None:
        weights, tape = Numbering(), steps[0].tape
        self.paths, self.keeps_states = [_Path(step, weights, number) for step in steps], keeps_states
        self.outputs = len(steps[0].outputs)
        self.weights = list(map(number, weights.objects))
        starts = (tape.read_back.get(slot, (tape.originals[slot], None)) for slot in steps[0].starts)
        self.states = [(number(tensor), rows) for tensor, rows in starts]

    def key(self) -> Hashable:
        return self.keeps_states, *(path.key() for path in self.paths)

    def arguments(self, objects: Sequence[Any], steps: int) -> Arguments:
        """The states are copies, as the kernels keep them for the backward pass and the user may change them."""
        return Arguments(
            [x for path in self.paths for x in path.gathered(objects, steps)],
            (),
            [(rows.first(objects[at]) if rows else objects[at]).clone() for at, rows in self.states],
            [_plain(objects[number]) for number in self.weights],
        )

    def __call__(self, weights: Sequence[Tensor], *given: Tensor) -> list[Tensor]:
        states, rest = given[len(given) - len(self.states) :], iter(given)
        chosen: list[Tensor] = []
        agreements: list[Tensor] = []
        for path in self.paths:
            xs = [next(rest) for _ in path.inputs]
            values = path.run(xs, states, weights)
            agreements += (own := path.agreements(values))
            if len(self.paths) > 1:
                # A path that is not taken may divide by zero, so no gradient may come back from it, not even 0 · ∞.
                taken = reduce(torch.logical_and, own)
                values = path.run(
                    *([_gated(each, taken) for each in group] for group in (xs, states, weights))
                )
            results = [values[slot] for slot in path.results]
            if chosen:
                results = [torch.where(taken, *pair) for pair in zip(results, chosen, strict=True)]
            chosen = results
        return [*chosen, *agreements, *chosen[: len(states) * self.keeps_states]]

    def unrolled(self, given: Arguments, steps: int) -> tuple[Sequence[Tensor], list[tuple[Tensor, ...]]]:
        """Take the steps in PyTorch. Return the last states, and each output's values at every step."""
        states, count, rows = given.states, len(self.states), []
        frames = [x[:steps].unbind() for x in given.xs]
        for at in range(steps):
            results = self(given.tensors, *(each[at] for each in frames), *states)
            states = results[:count]
            rows.append(results[count : count + self.outputs])
        return states, list(zip(*rows, strict=True))


def random_state() -> Callable[[], None]:
    """Return a function that puts PyTorch's generators back as they are now."""
    cpu = torch.get_rng_state()
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None

    def rewind() -> None:
        torch.set_rng_state(cpu)
        if gpus is not None:
            torch.cuda.set_rng_state_all(gpus)

    return rewind


def _gated(tensor: Tensor, taken: Tensor) -> Tensor:
    return torch.where(taken, tensor, tensor.detach()) if tensor.is_floating_point() else tensor


def _plain(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor) if type(tensor) is Row else tensor
