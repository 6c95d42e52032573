"""Each accelerated module or function keeps a record of every loop that it has run."""

import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from backthrough.engine.torch_private import MISSING, saved_tensors_are_hooked
from backthrough.engine.watching import watcher
from backthrough.loops.guards import Kept
from backthrough.loops.symbolic.step import Lessons
from backthrough.loops.symbolic.stops import Refusal
from backthrough.loops.syntax.rewriting import Site

_MOST_SITUATIONS = 64
_CALLS_BEFORE_A_REST, _LONGEST_REST = 20, 1024
_PLAIN = (type(None), bool, int, float, str)
_SURVEYS_FOR_A_REUSE = 4  # A recipe that serves again saves the time of about so many.
_CALLS_BEFORE_ANOTHER_TRY = 100  # What stopped a loop, such as a hook or a flag, may have gone.


@dataclass
class Memory:
    """This is what earlier calls in one situation have shown."""

    proven: set[int]  # It has the hash of each tape that has been compared with Python's own steps.
    lessons: Lessons = field(default_factory=Lessons)
    opening: int = 0  # So many first steps differed from the rest, or were all that the loop took.
    horizon: int = 0  # The data is expected to end a run within so many steps. Zero means that it never has.
    has_compiled: bool = False
    credit: int = _MOST_SITUATIONS  # So many more surveys may find no recipe.
    recipes: dict[Hashable, Kept] = field(default_factory=dict)
    refusals: dict[Hashable, tuple[str, int]] = field(
        default_factory=dict
    )  # with the calls left before another try

    def is_worth_a_survey(self) -> bool:
        """Calls that are seldom alike, as when each has its own length, are surveyed only now and then."""
        self.credit = self.credit - 1 if self.credit > -_CALLS_BEFORE_ANOTHER_TRY else _SURVEYS_FOR_A_REUSE
        return self.credit >= 0

    def note_reuse(self) -> None:
        self.credit = min(self.credit + _SURVEYS_FOR_A_REUSE, _MOST_SITUATIONS)

    def keep(self, key: Hashable, kept: Kept) -> None:
        if len(self.recipes) >= _MOST_SITUATIONS:
            self.recipes.clear()
        self.recipes[key] = kept

    def refusal(self, sizes: Hashable) -> str | None:
        for key in (None, sizes):
            verdict, calls = self.refusals.get(key, ("", 0))
            if calls:
                self.refusals[key] = verdict, calls - 1
                return verdict
        return None

    def remember(self, verdict: str, sizes: Hashable) -> None:
        """With sizes of None, the verdict holds for all."""
        if len(self.refusals) >= _MOST_SITUATIONS:
            self.refusals.clear()
        self.refusals[sizes] = verdict, _CALLS_BEFORE_ANOTHER_TRY


@dataclass
class Record:
    verdict: str = ""  # It says how the last call ran.
    is_innermost: bool | None = None  # Its steps led to no other loop, when that was watched.
    memories: dict[Hashable, Memory] = field(default_factory=dict)
    proven: set[int] = field(default_factory=set)

    def memory(self, situation: Hashable) -> Memory:
        if len(self.memories) >= _MOST_SITUATIONS:
            self.memories.clear()
        return self.memories.get(situation) or self.memories.setdefault(situation, Memory(self.proven))


@dataclass
class Journal:
    records: dict[Site, Record] = field(default_factory=dict)
    unread: dict[tuple[str, int, str], str] = field(
        default_factory=dict
    )  # functions whose source is not at hand
    switched_off: bool = False
    has_run: bool = False
    may_gain: bool = False  # Some loop has compiled, or was stopped by what the next call may not meet.
    idle_calls: dict[Hashable, int] = field(default_factory=dict)  # by the sizes of their arguments

    def rests(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Say whether this call may run the code as it was written, which spares a short one a few microseconds.

        It may once many calls like it have left every loop to Python. Each 2ⁿ-th of them looks again.
        """
        if self.may_gain or watcher() is not None or MISSING or saved_tensors_are_hooked():
            return False
        key: list[Hashable] = [method, torch.is_grad_enabled()]
        for value in (*args, *kwargs.values()) if kwargs else args:
            if (kind := type(value)) is Tensor and not value.is_nested:
                key.append(value.shape)
            elif kind in _PLAIN:
                key.append(value)
            elif issubclass(kind, nn.Module):
                key.append(value.training)
            else:
                return False
        if len(self.idle_calls) >= _MOST_SITUATIONS:
            self.idle_calls.clear()
        sizes = tuple(key)
        calls = self.idle_calls[sizes] = self.idle_calls.get(sizes, 0) + 1
        if calls < _CALLS_BEFORE_A_REST:
            return False
        if calls & (calls - 1) and calls % _LONGEST_REST:
            return True
        for record in [*self.records.values()]:
            record.memories.clear()
        return False

    def lines(self) -> list[str]:
        found = {
            (site.file, site.line, site.function): record.verdict for site, record in self.records.items()
        }
        return [
            f"{Path(file).name}:{line} in {function}: {verdict}"
            for (file, line, function), verdict in (found | self.unread).items()
            if verdict
        ]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.journal = Journal()
        self.loops = 0


running = _Thread()
journals: dict[int, Journal] = {}  # They go by identity, as a module may define equality.


def journal_of(owner: object) -> Journal:
    """The journal is kept apart from its owner, which so pickles and copies as it did."""
    if (journal := journals.get(id(owner))) is None:
        journal = journals[id(owner)] = Journal()
        weakref.finalize(owner, journals.pop, id(owner), None)
    return journal


def is_switched_off(owner: object) -> bool:
    return id(owner) in journals and journals[id(owner)].switched_off


def as_python(refusal: Refusal) -> str:
    where = f" ({refusal.place})" if refusal.place else ""
    return f"Python: the loop {refusal.cause}{where}. {refusal.advice}".strip()
