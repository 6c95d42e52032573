"""A tape lists the PyTorch functions that a step calls, while it runs on the real tensors of the run's first step.

Every call of an accelerated loop makes one, so this file is written for speed.
"""

import sys
from collections.abc import Container, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backthrough.engine.places import Place, is_library
from backthrough.engine.tracing.calls import tensors_in
from backthrough.loops.symbolic.effects import Effects, effects_of
from backthrough.loops.symbolic.entries import Entry, Origin, called, encoded
from backthrough.loops.symbolic.indexing import Rows
from backthrough.loops.symbolic.numbers import Run
from backthrough.loops.symbolic.slots import Slots
from backthrough.loops.symbolic.stops import Refusal

MOST_ENTRIES = 2000

_is_library = cache(is_library)


class Write(NamedTuple):
    buffer: Tensor
    rows: Rows
    rest: tuple[Any, ...]
    slot: int


class Test(NamedTuple):
    """The step has branched on its data."""

    slot: int
    outcome: bool
    place: Place | None


class Tape(Slots):
    """The step's first tests of its data get the `outcomes`, and later ones the truth."""

    def __init__(
        self, run: Run, lasting: Container[int], in_place: set[int], outcomes: Sequence[bool]
    ) -> None:
        super().__init__(run, lasting, in_place)
        self.outcomes, self.training, self.draws = outcomes, torch.is_grad_enabled(), False
        self.reads_values = False  # Other values in the same tensors might take other operators.
        self.entries: list[Entry] = []
        self.origins: list[Origin] = []
        self.noisy: list[int] = []  # PyTorch's own draws of noise made these.
        self.writes: list[Write] = []
        self.tests: list[Test] = []
        self.asked: set[int] = set()  # Python has read the values of these.

    def enter(self, func: Any, args: Any, kwargs: dict[str, Any] | None = None) -> Any:
        """Make a call that gives tensors or changes one, and list it."""
        reads: list[int] = []
        arguments = encoded(args, self.slot, reads)
        options = encoded(kwargs.items(), self.slot, reads) if kwargs else ()
        if self.growing or self.selections:
            self.check_sizes(reads)
        effects = effects_of(func, arguments, options, reads, self.values)
        if effects.listed and not self.varying.isdisjoint(reads[place] for place in effects.listed):
            raise Refusal("copies tensors that change out of a list", "Join them with torch.stack.")
        for place in effects.writes:
            self.allow_write(reads[place])
        result = called(func, arguments, options, self.values)
        if type(result) is Tensor:
            made = [result]
        elif result is NotImplemented:  # The types alone decide that, as in `h == None`.
            return result
        elif not ((made := tensors_in(result)) and (made[0] is result or len(made) == len(result))) and not (
            result is None and effects.writes
        ):
            raise into_python(func.__name__)
        self.note(func, arguments, options, reads, made, effects)
        if self.changed_in_place and (slot := self.numbers.get(id(result))) in self.changed_in_place:
            return self.originals[slot]
        return result

    def note(
        self, func: Any, arguments: Any, options: Any, reads: list[int], made: list[Tensor], effects: Effects
    ) -> None:
        acts, count = effects.draws or bool(effects.writes), len(self.values)
        varies, results = acts or not self.varying.isdisjoint(reads), []
        for tensor in made:
            slot = self.numbers.get(id(tensor))
            results.append(self.add(tensor, varies) if slot is None else slot)
        if not acts and len(self.values) == count:
            return  # It has returned its argument, as `x.float()` does.
        if (detached := torch.is_grad_enabled() != self.training) and not self.training:
            raise Refusal("turns gradients on")
        if len(self.entries) >= MOST_ENTRIES:
            raise Refusal(f"calls over {MOST_ENTRIES:,} functions in a step, so it is not along time")
        if effects.draws and effects.operators:
            self.noisy += results
        if (effects.reads_values and self._selects(reads, effects)) or not self.picked.isdisjoint(reads):
            self.picked.update(slot for slot in results if slot >= count)
        self.draws |= effects.draws
        self.reads_values |= effects.reads_values
        self.entries.append(Entry(func, arguments, options, tuple(reads), tuple(results), detached, varies))
        self.origins.append((users_line(), effects.operators))

    def _selects(self, reads: list[int], effects: Effects) -> bool:
        masks = (slot for slot in reads if self.values[slot].dtype in (torch.bool, torch.uint8))
        return "index" in effects.operators and not self.varying.isdisjoint(masks)

    def weights(self) -> list[Tensor]:
        """List the tensors from outside that meet, directly, what changes from step to step. Tables are left out."""
        entries = (entry for entry in self.entries if entry.varies and entry.function.__name__ != "embedding")
        return [self.outside[slot] for entry in entries for slot in entry.reads if slot in self.outside]

    def is_joined(self, old: Tensor, new: Any) -> bool:
        """Say whether the new state is the old one with something joined to its end."""
        if not isinstance(new, Tensor) or new.shape == old.shape:
            return False
        slot = self.numbers.get(id(new))
        for entry in reversed(self.entries):
            if slot in entry.results and entry.function in (torch.cat, torch.concat, torch.concatenate):
                slot = entry.reads[0]
        return slot == self.slot(old)


def into_python(name: str) -> Refusal:
    return Refusal(
        f"reads a tensor into Python through {name}", "Keep it a tensor, and read it after the loop."
    )


def users_line() -> Place | None:
    frame: Any = sys._getframe(2)
    while frame and _is_library(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return frame and Place(frame.f_code.co_filename, frame.f_lineno, frame.f_globals)
