"""An entry is one call of a PyTorch function, with a numbered *slot* in place of each tensor."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from backthrough.engine.places import Place
from backthrough.engine.tracing.calls import tensors_in
from backthrough.loops.symbolic.heap import VALUES
from backthrough.loops.symbolic.numbers import NUMBERS, Varying, real
from backthrough.loops.symbolic.stops import Refusal

_FRACTIONS = {float, complex, np.float64, np.float32}
_LITERALS = (VALUES | {*NUMBERS}) - _FRACTIONS


class Entry(NamedTuple):
    function: Any
    arguments: tuple[Any, ...]  # They are encoded, and so can be part of a key.
    options: tuple[Any, ...]
    reads: tuple[int, ...]
    results: tuple[int, ...]
    detached: bool  # It ran with gradients off.
    varies: bool  # It may give another result at each step.


# This is the user's line and the operators behind an entry, by which a refusal of the compiler's is traced back.
Origin = tuple[Place | None, frozenset[str]]


def encoded(items: Iterable[Any], slot: Callable[[Tensor], int], reads: list[int]) -> tuple[Any, ...]:
    """The slot of each tensor is also added to `reads`."""
    codes: list[Any] = []
    for item in items:
        kind: Any = type(item)
        if kind is Varying:
            item = real(item)
            kind = type(item)
        if kind in _LITERALS:
            codes.append((None, item, kind))
        elif issubclass(kind, Tensor):
            reads.append(slot(item))
            codes.append(reads[-1])
        elif kind in _FRACTIONS:
            codes.append(
                (None, item, item == 0 and repr(item), kind)
            )  # 0.0 and −0.0 are equal, but not the same.
        elif kind is list or issubclass(kind, tuple):
            codes.append((list if kind is list else tuple, encoded(item, slot, reads)))
        elif kind is slice:
            codes.append((_slice, encoded((item.start, item.stop, item.step), slot, reads)))
        else:
            if isinstance(item, list):
                len(item)  # A sink refuses in its own words.
            raise Refusal(f"hands a {kind.__name__} to PyTorch", "Make a tensor of it before the loop.")
    return tuple(codes)


def decoded(codes: tuple[Any, ...], values: Any) -> list[Any]:
    return [
        values[code]
        if type(code) is int
        else code[1]
        if code[0] is None
        else code[0](decoded(code[1], values))
        for code in codes
    ]


def called(function: Any, arguments: tuple[Any, ...], options: tuple[Any, ...], values: Any) -> Any:
    if options:
        return function(*decoded(arguments, values), **dict(decoded(options, values)))
    return function(*decoded(arguments, values))


def _slice(parts: list[Any]) -> slice:
    return slice(*parts)


def replay(entries: Iterable[Entry], values: dict[int, Tensor]) -> None:
    """Make the calls again on these tensors, and add their results."""
    for entry in entries:
        with torch.no_grad() if entry.detached else nullcontext():
            result = called(entry.function, entry.arguments, entry.options, values)
        values.update(zip(entry.results, tensors_in(result), strict=True))


def needed(entries: list[Entry], slots: Iterable[int], varying: bool) -> tuple[list[Entry], set[int]]:
    """Keep the entries that lead to these slots and, if asked, all that vary. Return the slots that they read too."""
    wanted, kept = set(slots), []
    for entry in reversed(entries):
        if varying if entry.varies else not wanted.isdisjoint(entry.results):
            kept.append(entry)
            wanted.update(entry.reads)
    return kept[::-1], wanted
