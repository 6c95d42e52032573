"""Notice a step that changes Python's state, such as a counter or a random generator, and undo the change.

A recording shows one step. It stands for all steps only if the step leaves everything that it can read as it
found it. So whatever the step's code can reach by name is noted before the recording and compared after it.
"""

import dis
import gc
import io
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import BitGenerator, Generator, RandomState
from torch import Tensor, nn

from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.places import is_library
from backthrough.engine.torch_private import has_hooks, stores

MOST_OBJECTS = 20_000

_VALUES = frozenset({type(None), bool, int, float, str, bytes})
_IGNORED = _VALUES | {Tensor, nn.Parameter}
_WRAPPERS = (MethodType, MethodWrapperType, partial, property, staticmethod, classmethod)
_UNREPEATABLE = ("time.", "datetime.", "secrets.", "uuid.", "random.", "numpy.random.")
_IMPLICIT_NAMES = (
    "forward",
    "backward",
    "__call__",
    "__getattr__",
    "__getitem__",
    "__bool__",
    "__float__",
    "__enter__",
)
_COMPUTED_NAMES = frozenset({"getattr", "setattr", "vars", "__dict__"})
_READS_FILES = frozenset({"read", "readline", "readlines", "readinto", "next"})
HOOKED = "has hooks on its modules, which must run at every step"
_DRAWS = "draws random numbers from Python or NumPy"
_SETS = "sets attributes, or changes other Python state, at every step"


class _Place(NamedTuple):
    """A place holds state that a step could change."""

    before: list[Any]
    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], Any]
    cause: str = _SETS


@contextmanager
def no_side_effects(step: object) -> Iterator[None]:
    """Raise `Unsupported` if the block changes what `step` can reach, after putting it back as it was."""
    places = _Search(step).places
    try:
        yield
    finally:
        changed = [place for place in places if not _same(place.before, place.read())]
        for place in changed:
            place.write(place.before)
    if changed:
        raise Unsupported(changed[0].cause)


def _same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and (all(map(is_, old, new)) or all(map(_same_value, old, new)))


def _same_value(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in _VALUES and old == new)


class _Search:
    """The search follows closures, globals and containers, and each attribute that some code it has met names."""

    def __init__(self, root: object) -> None:
        self.places: list[_Place] = []
        self.names = set(_IMPLICIT_NAMES)
        self.owners: list[Any] = []  # objects, classes and modules
        self.pending: list[Any] = [root]
        seen: dict[int, Any] = {}
        while self.pending:
            for found in self.pending:  # The list grows as it is read.
                if type(found) not in _IGNORED and id(found) not in seen:
                    seen[id(found)] = found
                    _visitor(type(found))(self, found)
                    if len(self.pending) > MOST_OBJECTS:
                        raise Unsupported(
                            f"can reach over {MOST_OBJECTS:,} Python objects, too many to check"
                        )
            if not self.names.isdisjoint(_COMPUTED_NAMES):
                own = (vars(owner) for owner in self.owners if not isinstance(owner, ModuleType))
                self.names.update(name for space in own for name in space if not name.startswith("__"))
            named = [space[name] for space in map(vars, self.owners) for name in space.keys() & self.names]
            self.pending = [each for each in named if type(each) not in _IGNORED and id(each) not in seen]
        if "is_inference_mode_enabled" in self.names and torch.is_inference_mode_enabled():
            raise Unsupported("asks for inference mode, in which it cannot be recorded")
        self.places += map(_namespace, self.owners)

    def follow(self, read: Callable[[], list[Any]], write: Callable[[list[Any]], Any]) -> None:
        contents = read()
        self.places.append(_Place(contents, read, write))
        self.pending += contents

    def ignore(self, found: Any) -> None:
        """Leave the object alone: a change to a tensor is the recorder's to see."""

    def function(self, function: FunctionType) -> None:
        self.pending += function.__closure__ or ()
        if is_library(function.__globals__.get("__name__", "")):  # Its code is not followed.
            return _check_repeatable(function)
        names, globals_, imports = _names_in(function.__code__)
        self.names |= names
        if vars(function) or function.__name__ in names:  # It may keep state in its own attributes.
            self.owners.append(function)
        self.pending += [function.__defaults__, function.__kwdefaults__, *map(sys.modules.get, imports)]
        space = function.__globals__
        self.follow(lambda: list(map(space.get, globals_)), partial(_rebind, space, globals_))

    def closure(self, cell: CellType) -> None:
        self.follow(partial(gc.get_referents, cell), lambda old: setattr(cell, "cell_contents", *old))

    def wrapper(self, wrapper: Any) -> None:
        self.pending += gc.get_referents(wrapper)

    def module(self, module: ModuleType) -> None:
        if not module.__name__.startswith("torch"):
            self.owners.append(module)

    def kind(self, kind: type) -> None:
        _check_repeatable(kind)
        if not is_library(kind.__module__):
            self.owners.append(kind)
            self.pending += kind.__bases__
        elif issubclass(kind, nn.Module):  # The user may have patched it.
            self.pending += kind.forward, getattr(kind, "gate", None), getattr(kind, "candidate", None)

    def network(self, module: nn.Module) -> None:
        if has_hooks(module):
            raise Unsupported(HOOKED)
        self._dictionaries(*stores(module))
        self._attributes(module)

    def mapping(self, items: dict[Any, Any]) -> None:
        self._dictionaries(items)
        self.instance(items)

    def _dictionaries(self, *all_items: dict[Any, Any]) -> None:
        copies = list(map(dict, all_items))

        def write(_: list[Any]) -> None:
            for items, copy in zip(all_items, copies, strict=True):
                items.clear()
                for key, value in copy.items():
                    items[key] = value

        self.follow(lambda: [each for items in all_items for each in (*items, *items.values())], write)

    def collection(self, items: Any) -> None:
        def write(old: list[Any]) -> None:
            items.clear()
            (items.update if isinstance(items, set) else items.extend)(old)

        self.follow(partial(list, items), write)
        self.instance(items)

    def array(self, array: np.ndarray[Any, Any]) -> None:
        def write(old: list[Any]) -> None:
            array[...] = np.frombuffer(old[0], array.dtype).reshape(array.shape)

        self.places.append(_Place([array.tobytes()], lambda: [array.tobytes()], write))

    def python_generator(self, generator: random.Random) -> None:
        if isinstance(generator, random.SystemRandom):
            raise Unsupported(_DRAWS)
        self._generator(generator.getstate, generator.setstate, lambda state: str(hash(state)))

    def numpy_generator(self, generator: Any) -> None:
        if isinstance(generator, RandomState):
            self._generator(partial(generator.get_state, legacy=False), generator.set_state, _numpy_digest)
        else:
            bits = getattr(generator, "bit_generator", generator)
            self._generator(lambda: bits.state, partial(setattr, bits, "state"), _numpy_digest)

    def _generator(
        self, get: Callable[[], Any], put: Callable[[Any], None], digest: Callable[[Any], str]
    ) -> None:
        state = get()
        self.places.append(_Place([digest(state)], lambda: [digest(get())], lambda _: put(state), _DRAWS))

    def file(self, file: io.IOBase) -> None:
        """A file that is open for writing is most often a log, and gives the step nothing."""
        if not file.closed and not file.writable() and not self.names.isdisjoint(_READS_FILES):
            raise Unsupported("can read from a file at every step")

    def iterator(self, iterator: Any) -> None:
        raise Unsupported(f"can advance an iterator ({type(iterator).__name__}) at every step")

    def instance(self, found: Any) -> None:
        kind = type(found)
        if kind in (dict, list, tuple, set):
            return
        if callable(found):  # It may be compiled, as NumPy's methods are.
            owner = getattr(found, "__self__", None)
            if owner is None or isinstance(owner, ModuleType):
                return (
                    _check_repeatable(found) if kind.__name__.endswith("method") else self._attributes(found)
                )
            self.pending.append(owner)
        else:
            self._attributes(found)

    def _attributes(self, found: Any) -> None:
        self.pending.append(type(found))
        if hasattr(found, "__dict__"):
            self.owners.append(found)
        if slots := _slots(type(found)):
            self.follow(
                lambda: [getattr(found, name, None) for name in slots],
                lambda old: list(map(partial(object.__setattr__, found), slots, old)),
            )


def _find_visitor(kind: type) -> Callable[[_Search, Any], None]:
    visitors: list[tuple[Any, Callable[[_Search, Any], None]]] = [
        ((Tensor, np.generic), _Search.ignore),
        (io.IOBase, _Search.file),
        (nn.Module, _Search.network),
        (FunctionType, _Search.function),
        (CellType, _Search.closure),
        (_WRAPPERS, _Search.wrapper),
        (ModuleType, _Search.module),
        (type, _Search.kind),
        (dict, _Search.mapping),
        ((list, tuple, set, frozenset, deque, bytearray), _Search.collection),
        (np.ndarray, _Search.array),
        (random.Random, _Search.python_generator),
        ((Generator, RandomState, BitGenerator), _Search.numpy_generator),
        (Iterator, _Search.iterator),
    ]
    return next((visit for kinds, visit in visitors if issubclass(kind, kinds)), _Search.instance)


def _namespace(owner: Any) -> _Place:
    """Watch the attributes of an object, a class or a module. Those of a class are written only through it."""
    space = vars(owner)
    copy = space.copy()

    def write(_: list[Any]) -> None:
        is_class = isinstance(owner, type)
        for name in space.keys() - copy.keys():
            delattr(owner, name) if is_class else space.pop(name)
        for name, value in copy.items():
            if name not in space or space[name] is not value:
                setattr(owner, name, value) if is_class else space.update({name: value})

    return _Place(list(copy.values()), lambda: list(space.values()), write)


def _rebind(space: dict[str, Any], names: list[str], values: list[Any]) -> None:
    space.update((name, value) for name, value in zip(names, values, strict=True) if name in space)


@lru_cache(1024)
def _names_in(code: CodeType) -> tuple[frozenset[str], list[str], list[str]]:
    """Find all names in a function's code and, among them, its globals and the modules that it imports."""
    steps = list(dis.get_instructions(code))
    names = frozenset([*code.co_names, *(text for text in code.co_consts if isinstance(text, str))])
    globals_ = [step.argval for step in steps if step.opname.endswith("_GLOBAL")]
    imports = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
    for inner in (_names_in(each) for each in code.co_consts if isinstance(each, CodeType)):
        names, globals_, imports = names | inner[0], globals_ + inner[1], imports + inner[2]
    return names, globals_, imports


def _find_slots(kind: type) -> list[str]:
    return [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]


_visitor: Callable[[type], Callable[[_Search, Any], None]] = lru_cache(1024)(_find_visitor)
_slots: Callable[[type], list[str]] = lru_cache(1024)(_find_slots)


def _check_repeatable(function: Any) -> None:
    """Refuse a clock, or a source of random numbers that has no state to watch."""
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if name == "urandom" or f"{module}.".startswith(_UNREPEATABLE):
        raise Unsupported(f"calls {module}.{name}, which can give another value at every step")


def _numpy_digest(state: Any) -> str:
    if isinstance(state, dict):
        return " ".join(map(_numpy_digest, state.values()))
    return str(hash(state.tobytes()) if isinstance(state, np.ndarray) else state)
