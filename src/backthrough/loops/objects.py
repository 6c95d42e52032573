"""What is kept from one call to the next names each of the call's objects by a number, and so keeps none alive."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from backthrough.loops.symbolic.holders import Holder


class Numbering:
    def __init__(self) -> None:
        self.objects: list[Any] = []
        self._numbers: dict[int, int] = {}

    def __call__(self, value: object) -> int:
        if (number := self._numbers.setdefault(id(value), len(self.objects))) == len(self.objects):
            self.objects.append(value)
        return number


class Scene(NamedTuple):
    """A scene has one call's objects by their numbers, the places that the loop rebinds and the lists that it grows."""

    objects: Sequence[Any]
    places: Sequence[tuple[Holder, Any]]
    lists: Sequence[list[Any]]
