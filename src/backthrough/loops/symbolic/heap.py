"""Note all that a step can reach before it runs, so as to see what it changed and put that back.

The search starts from the step's variables. It follows every container, and each attribute or global that the step's
code names. An object whose state it cannot see is refused.
"""

import gc
import io
import re
import sys
import threading
import types
import weakref
from abc import ABC
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from enum import Enum
from functools import lru_cache, partial
from itertools import filterfalse
from operator import is_
from typing import Any, Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from backthrough.engine.places import is_library
from backthrough.engine.torch_private import cached_weights
from backthrough.loops.symbolic.audit import Reach, is_pure, is_trusted
from backthrough.loops.symbolic.bystanders import Bystanders
from backthrough.loops.symbolic.holders import (
    MISSING,
    ORDER,
    Holder,
    Whole,
    contents_of,
    put_attribute,
    put_content,
    put_item,
    some_of,
)
from backthrough.loops.symbolic.stops import ForThisData, Refusal
from backthrough.loops.syntax.source import nested_code

MOST_OBJECTS = 20_000

VALUES = frozenset({type(None), type(...), bool, int, float, complex, str, bytes, range, torch.Size})
VALUES |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
# These have no state, or change it only through a call that the audit refuses.
INERT: tuple[Any, ...] = (
    *VALUES,
    *(np.generic, np.dtype, np.ufunc, type(np.sum), torch.finfo, torch.iinfo, torch.Generator, re.Pattern),
    *(
        io.IOBase,
        type(threading.Lock()),
        type(threading.RLock()),
        type(vars(ABC)["_abc_impl"]),
        slice,
        types.CodeType,
    ),
    *(types.UnionType, types.GenericAlias, types.MemberDescriptorType, types.GetSetDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, type(NamedTuple("Pair", [("a", int)]).a)),  # type: ignore[attr-defined]
)
_WRAPPERS = (types.MethodType, types.MethodWrapperType, partial, property, staticmethod, classmethod)
_PURE_CLASSES = (
    "builtins",
    "collections",
    "itertools",
    "functools",
    "operator",
    "types",
    "typing",
    "numpy",
    "torch",
)
_BOOKKEEPING = frozenset(vars(nn.Module()))
_STORES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_COMPILED_CLASS = 1 << 8  # This flag marks a type whose attributes cannot be set.
_COLLECTED = (
    1 << 14
)  # A class statement sets this one on whatever has attributes. Most other compiled classes lack it.


Choice = Callable[[dict[Any, Any]], Iterable[tuple[Any, Any]]]  # It picks the items that the search follows.


class Changes(NamedTuple):
    places: list[tuple[Holder, Any]]
    grown: list[Holder]  # These lists were appended to.
    others: list[str]  # These are the paths of what changed in any other way.
    foreign: list[str]  # Another thread, or a signal's handler, set these. They are not put back.

    def check_undisturbed(self) -> None:
        if self.foreign:
            raise ForThisData(f"can reach {readable(self.foreign[0])}, which another thread has just changed")


class Heap:
    """The search stops at the places that are `carried` and the lists that are `growing`, which it only notes."""

    def __init__(
        self,
        step: types.FunctionType,
        sources: Iterable[object],
        reach: Reach,
        carried: Mapping[str, Iterable[Hashable]],
        growing: set[str],
        more_names: frozenset[str] = frozenset(),
    ) -> None:
        self.reach, self._carried, self._growing = reach, carried, growing
        self._names, self._more_names, self._any_name = reach.names, more_names, reach.computes_names
        self.links: list[list[Any]] = []  # The search went on to these from objects that are no holders.
        self.holders: list[Holder] = []
        self.bystanders = Bystanders()
        self._stand_ins: dict[tuple[Holder, Any], Any] = {}
        self.carried: list[tuple[Holder, Any]] = []
        self.growing: dict[int, tuple[str, list[Any]]] = {}
        self.lists: list[tuple[Holder | None, Any, list[Any]]] = []  # Each is a place that holds a list.
        self.arrays: list[np.ndarray[Any, Any]] = []
        self._bare: list[Tensor] = []  # These have no attributes of Python's, as nearly every tensor.
        self.seen: dict[int, Any] = {}
        self.searched: set[int] = set()  # It has the code whose closures were followed.
        self._pending: list[tuple[str, Any]] = []
        self._spaces = set(reach.globals)  # These dicts hold attributes or globals.
        self._function("", step)
        self._follow(None, "", [(f"<sequence {k}>", source) for k, source in enumerate(sources)])
        for space, names in reach.globals.values():
            read = partial(some_of, space, sorted(names))
            self._hold(f"{space.get('__name__')}.", space, read, partial(put_item, space))
        self._follow(None, "", [(name, sys.modules.get(name)) for name in reach.imports])
        self._follow(None, "", [("the cached weights", cached_weights())])
        self.search(())

    def search(self, classes: Iterable[type]) -> None:
        """Go on, also from these classes, whose methods the objects at the carried places bring along."""
        self._follow(None, "", [(kind.__qualname__, kind) for kind in classes])
        for path, found in self._pending:  # The list grows as it is read.
            _visitor(type(found))(self, path, found)
            if len(self._pending) > MOST_OBJECTS:
                raise Refusal(f"can reach over {MOST_OBJECTS:,} Python objects, too many to check")
        self._pending.clear()

    def search_states(self) -> None:
        """Go on into all that the carried places hold, and into the last item of each list that grows."""
        self._any_name = True
        self._follow(None, "<state>", [(key, holder.before.get(key)) for holder, key in self.carried])
        self._follow(None, "<last>", [(0, item) for items in self.lists_that_grow() for item in items[-1:]])
        self.search(())

    def lists_that_grow(self) -> list[list[Any]]:
        return [items for _, items in self.growing.values()]

    def put(self, holder: Holder, key: Any, value: Any) -> None:
        """Put a stand-in in a place, until `undo`."""
        self._stand_ins[holder, key] = value
        self.bystanders.begin_own()
        holder.put(key, value)
        self.bystanders.end_own()

    def undo(self) -> Changes:
        """Put back all that this thread has changed, and say what that was."""
        self.bystanders.begin_own()
        changes = Changes([], [], [], self.bystanders.noted)
        for attributes in filter(None, map(vars, self._bare)):
            changes.others.append(f"the attribute {min(attributes)} of a tensor")
            attributes.clear()
        for holder in self.holders:
            if (keys := holder.changed_keys()) and self._spare_foreign(holder, keys, changes.foreign):
                keys = holder.changed_keys()
            if keys:
                if type(holder.target) is list and len(holder.target) != len(holder.before):
                    before, now = [*holder.before.values()], holder.target
                    ends = now[: len(before)], now[len(now) - len(before) :]
                    if len(now) > len(before) and any(all(map(is_, before, end)) for end in ends):
                        changes.grown.append(holder)
                    else:
                        changes.others.append(holder.path)
                elif ORDER in keys or isinstance(holder.target, Whole):
                    changes.others.append(holder.path)
                else:
                    changes.places.extend((holder, key) for key in keys)
                holder.restore(keys)
        self.bystanders.end_own()
        return changes

    def _spare_foreign(self, holder: Holder, keys: list[Any], found: list[str]) -> bool:
        """What is under a name that the step's code never assigns is not the step's work."""
        if id(holder.target) not in self._spaces:
            return False
        now = holder.read()
        foreign = {
            key: now[key]
            for key in keys
            if key in now
            and now[key] is not self._stand_ins.get((holder, key), MISSING)
            and not self.reach.may_assign(key, by_library=type(now[key]) not in VALUES)
        }
        holder.before = holder.before | foreign
        found += [f"{holder.path}{key}" for key in foreign]
        return bool(foreign)

    def _hold(self, path: str, target: Any, read: Any, put: Any, followed: Choice = dict.items) -> None:
        holder = Holder(path, target, read, put)
        self.holders.append(holder)
        if self.bystanders.are_about and isinstance(target, list | dict) and id(target) not in self._spaces:
            self.bystanders.watch(holder, target)
        items = followed(holder.before)
        if carried := self._carried.get(path):
            # A list's place may be gone since the last call, whereas a name may yet be bound.
            self.carried += [
                (holder, key) for key in carried if type(target) is not list or key in holder.before
            ]
            items = [item for item in items if item[0] not in carried]
        if items:
            self._follow(holder, path, items)

    def _follow(self, holder: Holder | None, path: str, items: Iterable[tuple[Any, Any]]) -> None:
        if holder is None:
            items = list(items)
            self.links.append([value for _, value in items])
        for key, value in items:
            if (kind := type(value)) not in VALUES:
                if kind is list:
                    self.lists.append((holder, key, value))
                if id(value) not in self.seen:
                    self.seen[id(value)] = value
                    if (kind is Tensor or kind is nn.Parameter) and not vars(value):
                        self._bare.append(value)
                    else:
                        self._pending.append((f"{path}{key if type(key) in VALUES else id(key)}.", value))

    def _is_named(self, key: Any) -> bool:
        return (
            key in self._names
            or key in self._more_names
            or (self._any_name and not str(key).startswith("__"))
        )

    def _named(self, space: dict[Any, Any]) -> list[tuple[Any, Any]]:
        return [item for item in space.items() if self._is_named(item[0]) or isinstance(item[1], Tensor)]

    def _ignore(self, path: str, found: Any) -> None:
        pass

    def _opaque(self, path: str, found: Any) -> None:
        advice = "Draw random numbers with torch, and make other values before the loop."
        raise Refusal(
            f"uses {readable(path)}, a {type(found).__name__} whose state cannot be checked", advice
        )

    def _function(self, path: str, function: types.FunctionType) -> None:
        code = function.__code__
        if id(code) in self.reach.code:
            self.searched.update(map(id, nested_code(code)))
            self._follow(
                None, path, [("defaults", function.__defaults__), ("options", function.__kwdefaults__)]
            )
        elif not is_trusted(function.__globals__.get("__name__", "")):
            return self._attributes(path, function)  # The audit stops the step if it calls this.
        self.links.append(list(function.__closure__ or ()))
        named = zip(code.co_freevars, function.__closure__ or (), strict=True)
        if cells := {name: cell for name, cell in named if id(cell) not in self.seen}:
            self.seen.update((id(cell), cell) for cell in cells.values())
            self._hold(path, None, partial(contents_of, cells), partial(put_content, cells))
        if path:
            self._attributes(path, function)

    def _builtin(self, path: str, function: types.BuiltinFunctionType) -> None:
        """The audit does not see a call that `map` or `partial` makes, so its owner is searched."""
        if not isinstance(owner := function.__self__, types.ModuleType | type):
            self._follow(None, path, [("owner", owner)])

    def _wrapper(self, path: str, wrapper: Any) -> None:
        if (
            isinstance(wrapper, partial)
            and type(wrapper.func) is types.BuiltinFunctionType
            and not is_pure(wrapper.func)
        ):
            self._opaque(path, wrapper)  # The audit does not see a call that compiled code makes.
        self._follow(None, path, enumerate(gc.get_referents(wrapper)))

    def _weak(self, path: str, reference: weakref.ref[Any]) -> None:
        self._follow(None, path, [("referent", reference())])

    def _module(self, path: str, module: types.ModuleType) -> None:
        if not is_trusted(module.__name__):
            self._spaces.add(id(space := vars(module)))
            whole = self.reach.computes_names and not is_library(module.__name__)
            names = {*self.reach.names, *(filter(self._is_named, space) if whole else ())}
            names -= self.reach.globals.get(id(space), (space, frozenset()))[
                1
            ]  # Each place must have one holder.
            self._hold(path, space, partial(some_of, space, sorted(names)), partial(put_item, space))
        elif module.__name__.startswith("torch"):
            named = ((name, vars(module)[name]) for name in sorted(vars(module).keys() & self._names))
            self._follow(None, path, [each for each in named if _may_hold_users_state(type(each[1]))])

    def _class(self, path: str, kind: type) -> None:
        if kind.__flags__ & _COMPILED_CLASS:
            if kind.__module__.partition(".")[0] not in _PURE_CLASSES or "random" in kind.__module__:
                self._opaque(path, kind)
            return
        if not is_trusted(kind.__module__):
            self._hold(path, kind, vars(kind).copy, partial(put_attribute, type, kind), self._named)
        if kinds := [each for each in (*kind.__bases__, type(kind)) if _is_users(each)]:
            self._follow(None, path, [(each.__name__, each) for each in kinds])

    def _attributes(self, path: str, found: Any, followed: Choice | None = None) -> None:
        if id(space := getattr(found, "__dict__", None)) in self.seen:
            self.links.append([found, space])
        elif space is not None:
            self.seen[id(space)] = space
            self._spaces.add(id(space))
            self._hold(path, space, space.copy, partial(put_item, space), followed or self._named)

    def _instance(self, path: str, found: Any, followed: Choice | None = None) -> None:
        kind = type(found)
        # PyTorch's code, and `==` on a namespace, read attributes that the step's code does not name.
        if kind.__module__.startswith("torch.") or isinstance(found, types.SimpleNamespace):
            followed = followed or dict.items
        if _is_users(kind) and not kind.__flags__ & _COMPILED_CLASS:
            self._follow(None, path, [("__class__", kind)])
            followed = followed or (dict.items if kind.__mro__[-2].__module__.startswith("torch.") else None)
        self._attributes(path, found, followed)
        if names := slots_of(kind):
            self._hold(path, found, partial(slot_values, found, names), partial(put_attribute, object, found))

    def _network(self, path: str, module: nn.Module) -> None:
        space = vars(module)
        own = {name: space[name] for name in filterfalse(_BOOKKEEPING.__contains__, space)}
        followed = own.items() if is_trusted(type(module).__module__) else self._named(own)
        self._instance(path, module, lambda _: followed)
        # A store may be empty, and still gain an entry.
        self._follow(
            None, path, [(name, space[name]) for name in _STORES if space.get(name) or name == "_buffers"]
        )

    def _mapping(self, path: str, items: dict[Any, Any]) -> None:
        base = OrderedDict if isinstance(items, OrderedDict) else dict
        self._hold(path, items, lambda: dict(base.items(items)), partial(put_item, items))
        if keys := [("key", key) for key in base.keys(items) if type(key) is not str]:
            self._follow(None, path, keys)
        if type(items) is not base:
            self._follow(
                None, path, [("factory", items.default_factory)] if isinstance(items, defaultdict) else []
            )
            self._instance(path, items)

    def _list(self, path: str, items: list[Any]) -> None:
        if path in self._growing:
            self.growing[id(items)] = path, items
        else:
            self._hold(path, items, lambda: dict(enumerate(items)), items.__setitem__)

    def _tuple(self, path: str, items: tuple[Any, ...]) -> None:
        self._follow(None, path, enumerate(tuple.__iter__(items) if isinstance(items, tuple) else items))
        if type(items) is not tuple:
            self._instance(path, items)

    def _collection(self, path: str, items: Any) -> None:
        def write(contents: list[Any]) -> None:
            items.clear()
            (items.update if isinstance(items, set) else items.extend)(contents)

        self._whole(
            path, Whole(lambda: list(items), write, lambda a, b: len(a) == len(b) and all(map(is_, a, b)))
        )
        self.bystanders.watch(self.holders[-1], items)
        self._follow(None, path, enumerate(items))
        self._instance(path, items)

    def _array(self, path: str, array: np.ndarray[Any, Any]) -> None:
        if array.dtype.hasobject:
            self._opaque(path, array)

        def write(contents: bytes) -> None:
            array[...] = np.frombuffer(contents, array.dtype).reshape(array.shape)

        self.arrays.append(array)
        self._whole(path, Whole(array.tobytes, write, bytes.__eq__))

    def _whole(self, path: str, whole: Whole) -> None:
        self.holders.append(Holder(path, whole, whole.read, whole.put))


def readable(path: str) -> str:
    """Spell a path as the user's code would."""
    return ".".join(part for part in path.split(".") if part and part not in (*_STORES, "__main__"))


def is_plain_class(kind: type) -> bool:
    """Say whether all the state of an instance is in its attributes."""
    return all(
        not base.__flags__ & _COMPILED_CLASS and (base.__flags__ & _COLLECTED or "__slots__" in vars(base))
        for base in kind.__mro__
        if base not in (object, types.SimpleNamespace, Generic)
    )


def _find_visitor(kind: type) -> Callable[[Heap, str, Any], None]:
    visitors: list[tuple[Any, Callable[[Heap, str, Any], None]]] = [
        (Enum, Heap._instance),
        ((*INERT, type(MISSING)), Heap._ignore),
        (Tensor, Heap._attributes),
        (nn.Module, Heap._network),
        (types.FunctionType, Heap._function),
        (types.BuiltinFunctionType, Heap._builtin),
        (_WRAPPERS, Heap._wrapper),
        (weakref.ref, Heap._weak),
        (types.ModuleType, Heap._module),
        (type, Heap._class),
        (dict, Heap._mapping),
        ((tuple, frozenset), Heap._tuple),
        ((list, set, deque), Heap._list if kind is list else Heap._collection),
        (np.ndarray, Heap._array),
    ]
    otherwise = Heap._instance if is_plain_class(kind) else Heap._opaque
    return next((visit for kinds, visit in visitors if issubclass(kind, kinds)), otherwise)


def _find_slots(kind: type) -> list[str]:
    members: Iterator[tuple[str, Any]] = (
        item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()
    )
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _find_if_users(kind: type) -> bool:
    """A class that PyTorch has made may derive from the user's, as that of a parametrised module does."""
    return any(
        not is_trusted(home) and home != "builtins"
        for home in (str(base.__module__) for base in kind.__mro__)
    )


def _may_hold_users_state(kind: type) -> bool:
    """A user may store such an object on one of PyTorch's modules, or on a module within that."""
    return kind in (types.ModuleType, types.SimpleNamespace, dict, list, set, np.ndarray) or _is_users(kind)


_is_users: Callable[[type], bool] = lru_cache(1024)(_find_if_users)
_visitor: Callable[[type], Callable[[Heap, str, Any], None]] = lru_cache(1024)(_find_visitor)
slots_of: Callable[[type], list[str]] = lru_cache(1024)(_find_slots)


def slot_values(found: Any, names: list[str]) -> dict[str, Any]:
    values = {name: getattr(found, name, MISSING) for name in names}
    return {name: value for name, value in values.items() if value is not MISSING}
