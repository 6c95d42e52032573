"""A Python number that differs from step to step, such as `t`, carries its value at every step of a run."""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from backthrough.loops.symbolic.stops import NotYet, this_thread

SHORTEST_RUN = 12  # Fewer steps than this never pay for their capture.
NUMBERS = (int, float, np.float64, np.float32, np.int64, np.int32)

_SPLITS = "takes another path, or uses another Python value, every few steps"
_ADVICE = "Keep what changes in a tensor that the loop indexes, and choose with torch.where."

# It gives a counter's next value: (operation, the other operand, whether that comes first).
Rule = tuple[Callable[[Any, Any], Any], Any, bool]


class Run:
    """A run is the steps for which the symbolic step stands. It ends before the first that would differ from it."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def end_after(self, steps: int, cause: str = _SPLITS, advice: str = _ADVICE) -> None:
        if steps < self.steps:
            self.steps = steps
            if steps < SHORTEST_RUN:
                raise NotYet(cause, advice, max(steps, 1))

    def constant(self, values: Sequence[Any]) -> Any:
        """Return the first value, and end the run where another comes."""
        first = values[0]
        if type(values) is not list or values.count(first) < len(values):
            self.end_after(next((k for k, value in enumerate(values) if value != first), len(values)))
        return first

    def number(self, values: Sequence[Any]) -> Any:
        """Make the stand-in for these values. Anything but a number must stay the same."""
        kind = type(values[0])
        if type(values) is not range and len(set(map(type, values))) > 1:
            self.end_after(next(k for k, value in enumerate(values) if type(value) is not kind))
        return Varying(self, values) if kind in NUMBERS else self.constant(values)


class Varying:
    """Arithmetic gives another of these. Whatever needs a real number gets the first, and so ends the run early."""

    __slots__ = ("_run", "_values", "made_from")
    __array_ufunc__ = None  # NumPy's scalars then leave their arithmetic to this class.

    def __init__(self, run: Run, values: Sequence[Any]) -> None:
        self._run, self._values = run, values
        self.made_from: tuple[Varying, Rule] | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._values[0])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """This lets the number pass PyTorch's check of arguments, on its way to the tape."""
        return NotImplemented

    def __getattr__(self, name: str) -> Any:
        getattr(self._values[0], name)
        return getattr(real(self), name)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return np.array(real(self), *args, **kwargs)


def values_of(number: Varying) -> Sequence[Any]:
    return number._values[: number._run.steps]


def is_steady(number: Varying) -> bool:
    values = values_of(number)
    return type(values) is list and values.count(values[0]) == len(values)


def real(value: Any) -> Any:
    return value._run.constant(values_of(value)) if type(value) is Varying else value


def lifted(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Apply a pure function of numbers at every step."""
    run = next((each._run for each in arguments if type(each) is Varying), None)
    if run is None or options or not all(type(each) in (Varying, bool, *NUMBERS) for each in arguments):
        return function(*arguments, **options)
    columns = [values_of(each) if type(each) is Varying else repeat(each) for each in arguments]
    if (audit := this_thread.audit) is None:  # The step is over, and has left this number as a key of a dict.
        return function(*map(real, arguments))
    return run.number(audit.unwatched(_at_every_step, function, columns))


def _at_every_step(function: Callable[..., Any], columns: list[Any]) -> list[Any]:
    with np.errstate(all="raise"):
        return list(map(function, *columns))


def counted(run: Run, first: Any, rule: Rule | None) -> Varying:
    """Guess a counter's values. The step must then bear the guess out."""
    if rule is None:
        return Varying(run, [first] * run.steps)
    operation, operand, reflected = rule
    if operation is operator.add and type(first) is type(operand) is int and operand:
        return Varying(run, range(first, first + operand * run.steps, operand))
    values = [first]
    for _ in range(run.steps - 1):
        values.append(operation(operand, values[-1]) if reflected else operation(values[-1], operand))
    return run.number(values)  # type: ignore[no-any-return]


def _binary(operation: Callable[[Any, Any], Any], reflected: bool) -> Callable[[Varying, Any], Any]:
    def method(self: Varying, other: Any) -> Any:
        if type(other) not in (Varying, bool, *NUMBERS):
            if hasattr(other, "__torch_function__"):
                return NotImplemented
            return operation(other, real(self)) if reflected else operation(real(self), other)
        values = self._values
        if type(values) is range and type(other) is int and operation in _SHIFTS and not reflected:
            result = Varying(
                self._run, range(operation(values.start, other), operation(values.stop, other), values.step)
            )
        else:
            result = lifted(operation, *((other, self) if reflected else (self, other)))
        if type(result) is Varying and type(other) is not Varying:
            result.made_from = self, (operation, other, reflected)
        return result

    return method


_SHIFTS = (operator.add, operator.sub)
for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
):
    setattr(Varying, f"__{_name}__", _binary(getattr(operator, f"__{_name}__"), False))
    setattr(Varying, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Varying, f"__{_name}__", _binary(getattr(operator, _name), False))
_function: Any
for _function in (
    operator.neg,
    operator.pos,
    operator.invert,
    abs,
    round,
    bool,
    math.floor,
    math.ceil,
    math.trunc,
):
    setattr(Varying, f"__{_function.__name__}__", lambda *given, f=_function: lifted(f, *given))
for _function in (operator.index, int, float, complex, hash, str, repr, format, divmod):
    setattr(Varying, f"__{_function.__name__}__", lambda *given, f=_function: f(*map(real, given)))
