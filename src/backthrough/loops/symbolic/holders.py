"""A holder gives one way to read and write the places of a dict, a list, an object, a class or a closure."""

import gc
import types
from collections import OrderedDict
from collections.abc import Callable
from operator import is_
from typing import Any

MISSING: Any = type("Missing", (), {})()  # It stands for the value of a name that is not bound.


class Holder:
    """A holder keeps values under keys, as a dict, a list, an object or a closure does. Each key is a *place*."""

    __slots__ = ("before", "path", "put", "read", "target")

    def __init__(
        self, path: str, target: Any, read: Callable[[], dict[Any, Any]], put: Callable[[Any, Any], Any]
    ):
        self.path, self.target, self.read, self.put, self.before = path, target, read, put, read()

    def changed_keys(self) -> list[Any]:
        before, now = self.before, self.read()
        if len(before) == len(now) and all(map(is_, before.values(), now.values())) and [*before] == [*now]:
            return []
        keys = [key for key in before | now if before.get(key, MISSING) is not now.get(key, MISSING)]
        return keys or [ORDER]

    def restore(self, keys: list[Any]) -> None:
        if type(self.target) is list:
            self.target[:] = self.before.values()
        elif isinstance(self.target, dict) and (ORDER in keys or any(key not in self.target for key in keys)):
            for key in [*self.read()]:
                self.put(key, MISSING)
            for key, value in self.before.items():
                self.put(key, value)
        else:
            for key in keys:
                self.put(key, self.before.get(key, MISSING))


ORDER = object()  # It stands for a change in the order of the keys.


class Whole:
    """This shows as one place what can be compared and put back, but not carried from step to step."""

    def __init__(
        self, get: Callable[[], Any], write: Callable[[Any], None], same: Callable[[Any, Any], bool]
    ) -> None:
        self.get, self.write, self.same, self.first = get, write, same, get()

    def read(self) -> dict[Any, Any]:
        return {"same": self.same(self.first, self.get())}

    def put(self, key: Any, value: Any) -> None:
        self.write(self.first)


def some_of(space: dict[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: space[name] for name in names if name in space}


def contents_of(cells: dict[str, types.CellType]) -> dict[str, Any]:
    return {name: value for name, cell in cells.items() for value in gc.get_referents(cell)}


def put_content(cells: dict[str, types.CellType], name: str, value: Any) -> None:
    if value is MISSING:
        del cells[name].cell_contents
    else:
        cells[name].cell_contents = value


def put_item(items: dict[Any, Any], key: Any, value: Any) -> None:
    """The methods of a subclass are passed over, as they have run already."""
    base = OrderedDict if isinstance(items, OrderedDict) else dict
    if value is not MISSING:
        base.__setitem__(items, key, value)
    elif base.__contains__(items, key):
        base.__delitem__(items, key)


def put_attribute(base: Any, owner: Any, name: str, value: Any) -> None:
    base.__delattr__(owner, name) if value is MISSING else base.__setattr__(owner, name, value)
