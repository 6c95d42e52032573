"""An option is declared once, and the command line, Python and the run folder all follow from that."""

import datetime
import difflib
import math
import numbers
import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import partial
from inspect import get_annotations
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, Self, TypedDict, Union, Unpack, get_args, get_origin

from backthrough.errors import InputError

REQUIRED = MISSING
_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}


class Details(TypedDict, total=False):
    """An option may declare these beside its default and its help."""

    at_least: float
    above: float
    at_most: float
    below: float
    placeholder: str  # Help shows this word after the flag, such as COL.
    commas: bool  # Values may be typed as a,b,c. Never for names of columns, which can hold commas.
    file: bool  # The value may name a further input file, whose content then counts as data.


def option(default: Any, help: str | None = None, **details: Unpack[Details]) -> Any:
    """Declare a field of `Options`. A subclass that declares it again inherits what it leaves out."""
    return field(default=default, metadata={**details, "help": help} if help else details)


column = partial(option, placeholder="COL")
duration = partial(option, placeholder="DURATION")
input_file = partial(option, placeholder="FILE", file=True)


def flag(name: str) -> str:
    """Spell a field as the command line does: `batch_size` is `--batch-size`."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Declaration:
    """A declaration holds all that a class and its bases say of one option."""

    hint: Any
    default: Any
    owner: type  # This class declared it first.
    details: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The fields, each made by `option`, convert what a user types and check it against their bounds.

    A field is a `bool`, `int`, `float`, `str` or `Literal`, a `tuple[X, ...]` of one of those, or either
    with `| None`. A lone value stands for a tuple of one; a number, path or date stands for its text.
    """

    unused: ClassVar[tuple[str, ...]] = ()
    """These inherited options do not apply here: they keep their defaults, and nobody can give them."""

    def __post_init__(self) -> None:
        for name, declared in declarations(type(self)).items():
            value = _coerce(name, getattr(self, name), declared.hint, declared.details.get("commas", False))
            _check_bounds(name, value, declared.details)
            object.__setattr__(self, name, value)
        self.check()

    def check(self) -> None:
        """Raise `InputError` on what bounds cannot say, such as options that clash. Call `super()`."""

    def not_both(self, first: str, second: str) -> None:
        """Refuse two options that are both set."""
        if getattr(self, first) is not None and getattr(self, second) is not None:
            raise InputError(f"Give {flag(first)} or {flag(second)}, not both.")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Build from names and values; an unknown or missing name is an `InputError`."""
        check_names(values, cls)
        required = [name for name, declared in declarations(cls).items() if declared.default is REQUIRED]
        if absent := [flag(name) for name in required if name not in values]:
            raise InputError(f"{' and '.join(absent)} {'are' if absent[1:] else 'is'} required.")
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """Return the options as JSON would give them back."""
        values = {name: getattr(self, name) for name in declarations(type(self))}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def declarations(cls: type[Options]) -> dict[str, Declaration]:
    """Gather the options that a class offers."""
    found = {}
    for each in fields(cls):
        if each.name not in cls.unused:
            bases = [base for base in reversed(cls.__mro__) if each.name in get_annotations(base)]
            said = (vars(base)["__dataclass_fields__"][each.name].metadata for base in bases)
            details = {key: value for metadata in said for key, value in metadata.items()}
            found[each.name] = Declaration(each.type, each.default, bases[0], details)
    return found


def check_names(given: Iterable[str], *classes: type[Options]) -> None:
    """Refuse a name that is an option of none of the classes, and suggest the nearest."""
    names = [name for cls in classes for name in declarations(cls)]
    for name in given:
        if name not in names:
            near = difflib.get_close_matches(name, names, n=1)
            raise InputError(
                f"There is no option {name!r}." + (f" Did you mean {near[0]!r}?" if near else "")
            )


def _check_bounds(name: str, value: Any, details: Mapping[str, Any]) -> None:
    bounds = [bound for bound in _BOUNDS if bound in details]
    for number in () if value is None else value if isinstance(value, tuple) else (value,):
        if broken := [bound for bound in bounds if not _BOUNDS[bound](number, details[bound])]:
            # A share is told its whole range, as 90 may have been meant for 0.9.
            told = broken if isinstance(number, int) else bounds
            wanted = " and ".join(f"{bound.replace('_', ' ')} {details[bound]:,}" for bound in told)
            if told == ["above", "below"]:
                wanted = f"between {details['above']:,} and {details['below']:,}"
            raise InputError(f"{flag(name)} must be {wanted}, not {number:,.15g}.")


def _coerce(name: str, value: Any, hint: Any, commas: bool) -> Any:
    if get_origin(hint) in (Union, UnionType):
        if value is None:
            return None
        (hint,) = (kind for kind in get_args(hint) if kind is not NoneType)
    if get_origin(hint) is not tuple:
        return _scalar(name, value, hint)
    if value is None:
        return ()
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if commas:
        pieces = (item.split(",") if isinstance(item, str) else [item] for item in items)
        items = [part.strip() if isinstance(part, str) else part for p in pieces for part in p]
        items = [item for item in items if item != ""]
    return tuple(_scalar(name, item, get_args(hint)[0]) for item in items)


def _scalar(name: str, value: Any, hint: Any) -> Any:
    if get_origin(hint) is Literal:
        if value in get_args(hint):
            return value
        wanted = "one of " + ", ".join(word if word[0].isalnum() else repr(word) for word in get_args(hint))
    elif hint is bool:
        if isinstance(value, bool):
            return value
        wanted = "true or false"
    elif hint is str:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, datetime.timedelta):
            return f"{value.total_seconds():.15g}s"
        if isinstance(value, str | numbers.Real | datetime.date) and not isinstance(value, bool):
            return str(value)
        wanted = "text"
    else:
        number = _number(value)
        if number is not None and (hint is float or number == int(number)):
            return hint(number)
        wanted = "a whole number" if hint is int else "a number"
    raise InputError(f"{flag(name)} must be {wanted}, not {value!r}.")


def _number(value: Any) -> float | None:
    if isinstance(value, bool):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None
