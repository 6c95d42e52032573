"""A loop's own body passes through these, so that Python's lists and functions can take the step's number."""

import math
from functools import partial
from types import BuiltinFunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backthrough.loops.symbolic.numbers import Varying, lifted, real, values_of
from backthrough.loops.symbolic.sinks import Sink
from backthrough.loops.symbolic.stops import NotYet, this_thread

_OF_NUMBERS = {id(each) for each in (int, float, min, max, abs, round, pow, *vars(math).values())}
_SELECTS = ("Tensor.select", "Parameter.select", "_VariableFunctionsClass.select")


def indexed(items: Any) -> Any:
    kind = type(items)
    return (
        _ByStep(items) if kind in (list, tuple, range) or (kind is np.ndarray and items.ndim == 1) else items
    )


def within(function: Any) -> Any:
    """Python's functions of numbers are applied at every step, and `type` sees through a stand-in."""
    if function is type:
        return _type
    if function is torch.tensor or function is torch.full:
        return partial(_made_at_every_step, function)
    if type(function) is BuiltinFunctionType and function.__qualname__ in _SELECTS:
        return partial(_select, function)
    return (
        partial(lifted, function) if id(function) in _OF_NUMBERS or type(function) is np.ufunc else function
    )


def leave() -> None:
    raise NotYet("ends early")


class _ByStep:
    """This lets the step's number index one of Python's own sequences."""

    def __init__(self, items: Any) -> None:
        self.items = items

    def __getitem__(self, index: Any) -> Any:
        return (
            this_thread.audit.unwatched(self._at_every_step, index)
            if type(index) is Varying
            else self.items[index]
        )

    def _at_every_step(self, index: Varying) -> Any:
        tape, places, size = this_thread.tape, values_of(index), len(self.items)
        inside = next((k for k, place in enumerate(places) if not -size <= place < size), len(places))
        tape.run.end_after(inside, "indexes past the end of a list", "")
        return tape.items([self.items[place] for place in places[:inside]])


def _made_at_every_step(function: Any, *arguments: Any, **options: Any) -> Any:
    """A tensor that is made from the step's number is one more input."""
    shape, number = arguments[:-1], arguments[-1] if arguments else None
    if (
        type(number) is not Varying
        or len(shape) != (function is torch.full)
        or options.keys() - {"dtype", "device"}
    ):
        return function(*arguments, **options)
    tape, sizes = this_thread.tape, [[*map(real, each)] for each in shape]

    def make() -> Tensor:
        series = torch.stack([function(*sizes, value, **options) for value in values_of(number)])
        return tape.input(series[0], lambda _, steps: series[:steps])  # type: ignore[no-any-return]

    return this_thread.audit.unwatched(make)


def _select(function: Any, *arguments: Any, **options: Any) -> Any:
    """PyTorch would ask the step's number for its value before the tape saw the call."""
    match (function.__self__, *arguments) if isinstance(function.__self__, Tensor) else arguments:
        case (Tensor() as tensor, int(axis), index) if type(index) is Varying and not options:
            whole: Any = *[slice(None)] * range(tensor.dim())[axis], index
            return tensor[whole]
    return function(*arguments, **options)


def _type(*arguments: Any) -> Any:
    kind: Any = type(*arguments)
    return arguments[0].__class__ if kind in (Varying, Sink) else kind
