"""Sum up all that a step can read, so that a later call that finds the same can do without a symbolic step.

The audit lets a step run only code whose names are known, and compiled functions that read nothing else. So its path
is settled by what those names lead to: Python's values, the tensors' forms, which objects are the same, and PyTorch's
own functions and switches. Any difference, even one that is of no account, only costs a new symbolic step.
"""

import builtins
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Set
from enum import Enum
from functools import lru_cache
from itertools import chain, compress, count
from operator import attrgetter, call, is_, not_
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from backthrough.engine.torch_private import without_subclasses
from backthrough.loops.objects import Scene
from backthrough.loops.recipe import Recipe
from backthrough.loops.sequences import Sequence
from backthrough.loops.symbolic.audit import Reach, is_trusted
from backthrough.loops.symbolic.heap import INERT, VALUES, Heap
from backthrough.loops.symbolic.step import Lessons

_EXACT = VALUES - {float, complex, range}  # Two of these that are equal and of one type are the same.
_STORES = frozenset(
    {dict, OrderedDict, set, list}
)  # One of hooks is not searched, so whether it is empty is noted.
_NOTED_AT_ONCE = _EXACT | _STORES
# Python calls these with no name in the code.
_OPERATORS = [name for name in (*vars(Tensor), "__call__") if name.startswith("__")]
_FORM = attrgetter("shape", "dtype", "device", "requires_grad", "is_leaf")


class _Library:
    """The heap does not search PyTorch, which a step leaves as it is. Between calls, a user may patch it."""

    def __init__(self, roots: Iterable[object], names: Set[str]) -> None:
        found: list[Any] = [
            *{builtins, torch, torch.nn.functional, Tensor, *filter(_is_of_the_library, roots)}
        ]
        seen = set(map(id, found))
        self.spaces: list[Mapping[Any, Any]] = []
        self.gets: list[Callable[[Any], Any]] = []
        self.keys: list[Any] = []
        for each in found:  # The list grows as it is read.
            self.spaces.append(space := each if isinstance(each, dict) else vars(each))
            named = [] if space is each else [*names & space.keys()]
            keys = [*space] if space is each else [*named, *(key for key in _OPERATORS if key in space)]
            self.gets += [space.get] * len(keys)
            self.keys += keys
            for value in (*map(space.get, named), *(each.__bases__ if isinstance(each, type) else ())):
                if id(value) not in seen and (issubclass(type(value), dict) or _is_of_the_library(value)):
                    seen.add(id(value))
                    found.append(value)
        self.sizes, self.values = [*map(len, self.spaces)], [*map(call, self.gets, self.keys)]

    def is_as_it_was(self) -> bool:
        now = map(call, self.gets, self.keys)
        return [*map(len, self.spaces)] == self.sizes and all(map(is_, now, self.values))


class Kept(NamedTuple):
    recipe: Recipe
    positions: list[int]  # of the recipe's objects, among those that a survey finds
    pinned: list[object]  # A key has the ids of these, which no other object may take.
    library: _Library


class Survey:
    """A survey's `key` equals another's only if a step would find the two alike."""

    def __init__(self, step: FunctionType, sequence: Sequence, reach: Reach, lessons: Lessons) -> None:
        self.reach, self.known = reach, reach.extent()
        heap = Heap(step, sequence.sources(), reach, lessons.carried, lessons.growing, reach.library_names)
        self.heap, self.places, self.lists = heap, list(heap.carried), heap.lists_that_grow()
        heap.search_states()
        self.positions = dict(zip(heap.seen, count()))
        self.pinned: list[Any] = [step.__code__, step.__globals__]
        groups = [holder.before for holder in heap.holders]
        found = [*chain.from_iterable(map(dict.values, groups)), *chain.from_iterable(heap.links)]
        kinds = tuple(map(type, found))
        others = compress(found, map(not_, map(_NOTED_AT_ONCE.__contains__, kinds)))
        with without_subclasses():
            facts = tuple([_facts(type(each))(each, self.pinned) for each in others])
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
        self.key: Hashable = (
            (sequence.form(), *modes),
            (*map(tuple, groups), *map(len, heap.links)),
            kinds,
            tuple(compress(found, map(_EXACT.__contains__, kinds))),
            tuple(map(not_, compress(found, map(_STORES.__contains__, kinds)))),
            facts,
            tuple(map(self.positions.get, map(id, (*found, *self.lists)))),
            tuple((heap.holders.index(holder), key) for holder, key in self.places),
            tuple(map(id, self.pinned)),
        )

    def scene_for(self, kept: Kept) -> Scene | None:
        seen = [*self.heap.seen.values()]
        scene = Scene([seen[position] for position in kept.positions], self.places, self.lists)
        return scene if kept.library.is_as_it_was() and kept.recipe.fits(scene) else None

    def keeping(self, recipe: Recipe, scene: Scene) -> Kept | None:
        """Tie a recipe to this key, unless its steps learned or met something that the survey did not."""
        places = [[(holder.path, key) for holder, key in each] for each in (scene.places, self.places)]
        if (
            not recipe.can_be_kept
            or self.reach.extent() != self.known
            or places[0] != places[1]
            or [*map(id, scene.lists)] != [*map(id, self.lists)]
            or not self.positions.keys() >= {*map(id, scene.objects)}
            or any(holder.changed_keys() for holder in self.heap.holders)  # by another thread
        ):
            return None
        seen = self.heap.seen.values()
        kinds = {*map(type, seen), *(each for each in seen if isinstance(each, type))}
        roots = [base for kind in kinds for base in kind.__mro__] + [*seen, *self.reach.library_modules]
        library = _Library(roots, self.reach.names | self.reach.library_names)
        return Kept(recipe, [self.positions[id(each)] for each in scene.objects], self.pinned, library)


def _of_function(function: FunctionType, pinned: list[Any]) -> None:
    pinned += function.__code__, function.__globals__


def _find_facts(kind: type) -> Callable[[Any, list[Any]], Hashable]:
    """Choose what is noted of an object itself. What it holds is noted in turn."""
    ways: list[tuple[Any, Callable[[Any, list[Any]], Hashable]]] = [
        (Tensor, lambda each, _: (_FORM(each), each.stride(), each.is_inference(), len(vars(each)))),
        (deque, lambda each, _: each.maxlen),
        (np.generic, lambda each, _: each.tobytes()),
        (np.ndarray, lambda each, _: (each.dtype, each.shape, each.tobytes())),
        (FunctionType, _of_function),
        (BuiltinFunctionType, lambda each, _: (each.__module__, each.__qualname__)),
        ((type, ModuleType, Enum, *INERT), lambda each, pinned: pinned.append(each)),
    ]
    if kind in (float, complex, range):
        return lambda each, _: repr(each)
    return next((way for kinds, way in ways if issubclass(kind, kinds)), lambda *_: None)


_facts: Callable[[type], Callable[[Any, list[Any]], Hashable]] = lru_cache(1024)(_find_facts)


def _is_of_the_library(found: object) -> bool:
    kind = type(found)
    if issubclass(kind, ModuleType):
        return is_trusted(found.__name__)  # type: ignore[attr-defined]
    return issubclass(kind, type) and is_trusted(str(found.__module__))
