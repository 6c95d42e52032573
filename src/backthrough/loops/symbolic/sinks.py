"""A list that the loop appends to is replaced by a sink, which cannot be read without the step knowing."""

import weakref
from collections.abc import Callable, Iterable
from threading import get_ident
from typing import Any, NoReturn

from backthrough.loops.symbolic.heap import readable
from backthrough.loops.symbolic.numbers import real
from backthrough.loops.symbolic.stops import NotYet, Refusal


class Sink:
    """Only the last item may be read, which then becomes one more state."""

    __slots__ = ("_carry", "_items", "_path", "_thread", "added", "at_front")

    def __init__(self, path: str, items: list[Any], carry: weakref.WeakMethod[Any]) -> None:
        self._path, self._items, self._thread = path, items, get_ident()
        self._carry: Any = carry  # It is weak, as a cycle would keep the step's tensors alive.
        self.added: list[Any] = []
        self.at_front: bool | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def append(self, item: Any) -> None:
        self.extend([item])

    def insert(self, index: Any, item: Any) -> None:
        if real(index) != 0 or self.at_front is False:
            self._refuse()
        self.at_front = True
        self.added.append(item)

    def extend(self, items: Iterable[Any]) -> None:
        if self.at_front:
            self._refuse()
        self.at_front = False
        self.added += items

    def __iadd__(self, items: Iterable[Any]) -> "Sink":
        self.extend(items)
        return self

    def __bool__(self) -> bool:
        if not self._items and not self.added:
            raise NotYet(f"asks whether {readable(self._path)} is empty")
        return True

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, int) or real(index) != -1 or self.at_front:
            self._refuse()
        self.at_front = False
        return self.added[-1] if self.added else self._carry()(self, self._path, self._items[-1])

    def _refuse(self, *_: Any) -> NoReturn:
        advice = "Keep what the next step needs in a variable."
        raise Refusal(f"reads back the list {readable(self._path)}, which it appends to", advice)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._items, name)
        return self._refuse() if get_ident() == self._thread else found


def _shared(name: str, own: Callable[..., Any]) -> Callable[..., Any]:
    """Another thread that comes upon a sink works on the list itself."""
    theirs: Any = (
        getattr(list, name, None) or {"__bool__": bool, "__radd__": lambda items, other: other + items}[name]
    )

    def method(sink: Sink, *arguments: Any) -> Any:
        return own(sink, *arguments) if get_ident() == sink._thread else theirs(sink._items, *arguments)

    return method


_REFUSED = "len iter reversed contains setitem delitem add radd mul rmul imul eq ne lt le gt ge repr"
for _name in (
    "append",
    "insert",
    "extend",
    *(f"__{each}__" for each in f"iadd bool getitem {_REFUSED}".split()),
):
    setattr(Sink, _name, _shared(_name, vars(Sink).get(_name, Sink._refuse)))
