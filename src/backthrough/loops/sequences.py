"""A sequence describes what a loop iterates over, so that any step's item can be had, real or as a stand-in."""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from backthrough.loops.symbolic.indexing import Rows
from backthrough.loops.symbolic.tape import Tape

_FOREVER = range(sys.maxsize)
_OF_PYTHON = (range, list, tuple)


@dataclass(slots=True)
class Indexed:
    """This takes the items of a range, a list or a tuple, or a tensor's rows along an axis, at some places."""

    source: Any
    places: range = _FOREVER
    axis: int = 0

    def __len__(self) -> int:
        """A list may change its length while the loop runs."""
        if self.places.step < 0:
            return len(self.places)
        return len(self.source) if type(self.source) in _OF_PYTHON else self.source.shape[self.axis]

    def has(self, step: int) -> bool:
        return step < len(self) and (type(self.source) is not list or self.places[step] < len(self.source))

    def at(self, step: int) -> Any:
        place = self.places[step]
        return self.source.select(self.axis, place) if isinstance(self.source, Tensor) else self.source[place]

    def rest(self, step: int) -> Iterator[Any]:
        if isinstance(
            self.source, Tensor
        ):  # One `unbind` has a cheaper gradient than a `select` for each step.
            return replace(self, source=self.source.unbind(self.axis), axis=0).rest(step)
        return map(self.at, _while(self.has, step))

    def stand_in(self, step: int, tape: Tape) -> Any:
        places = self.places[step : step + tape.run.steps]
        if isinstance(self.source, Tensor):
            return tape.rows(self.source, Rows(self.axis, places, None))
        if type(self.source) is range:
            return tape.run.number(self.source[places.start : places.stop])
        return tape.items([self.source[place] for place in places])

    def sources(self) -> list[object]:
        return [self.source]

    def form(self) -> Hashable:
        return self.places, self.axis


@dataclass(slots=True)
class Zipped:
    parts: tuple["Indexed | Zipped", ...]

    def __len__(self) -> int:
        return min(map(len, self.parts))

    def has(self, step: int) -> bool:
        return all(part.has(step) for part in self.parts)

    def at(self, step: int) -> Any:
        return tuple(part.at(step) for part in self.parts)

    def rest(self, step: int) -> Iterator[Any]:
        return zip(*(part.rest(step) for part in self.parts), strict=False)

    def stand_in(self, step: int, tape: Tape) -> Any:
        return tuple(part.stand_in(step, tape) for part in self.parts)

    def sources(self) -> list[object]:
        return [source for part in self.parts for source in part.sources()]

    def form(self) -> Hashable:
        return tuple(part.form() for part in self.parts)


Sequence = Indexed | Zipped


@dataclass(slots=True)
class Deferred:
    """This is a call in a loop's head, such as `zip(x, y)`, that is made only if the loop runs as Python."""

    sequence: Sequence
    call: Callable[[], Iterable[Any]]


def described(source: Any) -> Sequence | None:
    if type(source) is Deferred:
        return source.sequence
    if type(source) in (Tensor, nn.Parameter):
        return Indexed(source) if source.dim() and source.layout is torch.strided else None
    if type(source) is range and source[sys.maxsize - 1 :]:
        return None
    return Indexed(source) if type(source) in _OF_PYTHON else None


def as_written(source: Any) -> Any:
    return source.call() if type(source) is Deferred else source


def deferred(function: Any, *arguments: Any, **options: Any) -> Any:
    """Stand for a call of `zip`, `enumerate`, `reversed` or `unbind`, or make it if it is not understood."""

    def call() -> Any:
        return function(*map(as_written, arguments), **options)

    sequence = _sequence(function, arguments, options)
    return call() if sequence is None else Deferred(sequence, call)


def _sequence(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Sequence | None:
    if isinstance(owner := getattr(function, "__self__", None), Tensor) and function.__name__ == "unbind":
        function, arguments = torch.unbind, (owner, *arguments)
    if not arguments or (first := described(arguments[0])) is None:
        return None
    if function is zip:
        parts = tuple(part for part in map(described, arguments) if part is not None)
        even = not options.get("strict") or len(set(map(len, parts))) == 1
        return (
            Zipped(parts) if len(parts) == len(arguments) and options.keys() <= {"strict"} and even else None
        )
    numbers = [*arguments[1:], *options.values()]
    if len(numbers) > 1 or any(type(number) is not int for number in numbers):
        return None
    number = sum(numbers)
    if function is enumerate and options.keys() <= {"start"}:
        return Zipped((Indexed(range(number, number + sys.maxsize // 2)), first))
    if not isinstance(first, Indexed) or first.places is not _FOREVER:
        return None
    if function is torch.unbind and options.keys() <= {"dim"} and isinstance(tensor := arguments[0], Tensor):
        return Indexed(tensor, axis=number % tensor.dim()) if -tensor.dim() <= number < tensor.dim() else None
    if function is reversed and not numbers and not isinstance(arguments[0], Tensor):
        if type(first.source) is range:
            return Indexed(first.source[::-1])
        return replace(first, places=range(len(first))[::-1])
    return described(reversed(arguments[0])) if function is reversed and not numbers else None


def _while(test: Callable[[int], bool], step: int) -> Iterator[int]:
    while test(step):
        yield step
        step += 1
