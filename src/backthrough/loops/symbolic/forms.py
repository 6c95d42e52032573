"""Take a value apart into its *form*, which must be the same at every step, and its tensors and numbers."""

from collections import OrderedDict
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from backthrough.loops.symbolic.heap import VALUES, is_plain_class, slot_values, slots_of
from backthrough.loops.symbolic.holders import MISSING
from backthrough.loops.symbolic.numbers import NUMBERS, Varying
from backthrough.loops.symbolic.stops import Refusal


class Leaf(NamedTuple):
    number: int
    kind: object  # It is a tensor's shape, type and device, or a number's type.


class Fixed(NamedTuple):
    """This is a plain value, or an object that lasts through the loop."""

    identity: object
    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and self.identity == other.identity

    def __ne__(self, other: object) -> bool:
        return not self == other


class Branch(NamedTuple):
    """This is a container or an object. One that is met again has only its number."""

    number: int
    kind: Any = None
    keys: tuple[Any, ...] = ()
    parts: tuple[Any, ...] = ()


class Held(NamedTuple):
    """This takes the place of an object that lasts through the loop, in a form that is kept for other calls."""

    number: int


Form = Leaf | Fixed | Branch | Held


class Parts:
    """Values that are taken apart together share their leaves, so the forms also show which are the same object."""

    def __init__(self, lasting: Container[int], growing: Container[int] = ()) -> None:
        self.lasting, self.growing = lasting, growing  # The leaves that are `growing` may change their shape.
        self.classes: set[type] = set()
        self.fixed: set[int] = set()
        self.leaves: list[Any] = []
        self._numbers: dict[int, int] = {}
        self.containers: dict[int, tuple[int, Any]] = {}

    def form(self, value: Any) -> Form:
        kind = type(value)
        if kind is Varying or kind in NUMBERS:
            self.leaves.append(value)
            return Leaf(len(self.leaves) - 1, value.__class__)
        if kind in VALUES:
            return Fixed((kind, value), value)
        if id(value) in self.lasting or value is MISSING:
            self.fixed.add(id(value))
            return Fixed(id(value), value)
        if isinstance(value, Tensor):
            if (number := self._numbers.setdefault(id(value), len(self.leaves))) == len(self.leaves):
                self.leaves.append(value)
            return Leaf(number, (number in self.growing or value.shape, value.dtype, value.device))
        if id(value) in self.containers:
            return Branch(self.containers[id(value)][0])
        number = -1  # Nothing can change a tuple, so it does not matter which are the same.
        if not isinstance(value, tuple):
            number, _ = self.containers[id(value)] = len(self.containers), value
        items = items_of(value)
        self.classes.add(kind)
        return Branch(number, kind, tuple(items), tuple(map(self.form, items.values())))


def items_of(value: Any) -> dict[Any, Any]:
    kind = type(value)
    if kind is list or (isinstance(value, tuple) and not hasattr(value, "__dict__")):
        return dict(enumerate(value))
    if kind in (dict, OrderedDict) and all(type(key) in VALUES for key in value):
        return dict(value)
    if is_plain_class(kind) and not isinstance(value, nn.Module | list) and not hasattr(kind, "__del__"):
        return {**getattr(value, "__dict__", {}), **slot_values(value, slots_of(kind))}
    advice = "Keep it in tuples, lists, dicts or dataclasses."
    raise Refusal(f"keeps a {value.__class__.__name__} from step to step", advice)


def numbered(form: Form, number: Callable[[Any], int]) -> Form:
    if isinstance(form, Branch):
        return form._replace(parts=tuple(numbered(part, number) for part in form.parts))
    if isinstance(form, Fixed) and type(form.value) not in VALUES and form.value is not MISSING:
        return Held(number(form.value))
    return form


def built(form: Form, leaves: Sequence[Any], containers: dict[int, Any], held: Sequence[Any] = ()) -> Any:
    """Make a value of this form. `containers` keeps those that have been made, for forms that share them."""
    if isinstance(form, Leaf):
        return leaves[form.number]
    if isinstance(form, Fixed):
        return form.value
    if isinstance(form, Held):
        return held[form.number]
    kind = form.kind
    if kind is None:
        return containers[form.number]
    if issubclass(kind, tuple):
        parts = [built(part, leaves, containers, held) for part in form.parts]
        return kind(parts) if hasattr(kind, "n_sequence_fields") else tuple.__new__(kind, parts)
    compiled = (
        kind.__new__ if kind in (list, dict, OrderedDict) or kind.__module__ == "types" else object.__new__
    )
    value = containers[form.number] = compiled(kind)
    for key, part in zip(form.keys, form.parts, strict=True):
        item = built(part, leaves, containers, held)
        if kind is list:
            value.append(item)
        elif key in slots_of(kind):
            object.__setattr__(value, key, item)
        else:
            (value if isinstance(value, dict) else vars(value))[key] = item
    return value
