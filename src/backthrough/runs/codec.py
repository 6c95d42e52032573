"""A dataclass becomes JSON values and named arrays, and is read back by its annotations.

A field is stored under its own name, so a change to the fields of a stored class needs a step in `migrate`.
"""

from dataclasses import MISSING, fields, is_dataclass
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import msgspec
import numpy as np
from numpy.typing import NDArray

from backthrough.tasks import Arrays

_ARRAY = get_origin(NDArray[Any])


def encode(record: Any, *, without: str = "") -> tuple[dict[str, Any], Arrays]:
    """Give the values of a dataclass, and its arrays under names such as `scaling.centre`."""
    values: dict[str, Any] = {}
    arrays: Arrays = {}
    for name in (field.name for field in fields(record) if field.name != without):
        value = getattr(record, name)
        if isinstance(value, np.ndarray):
            arrays[name] = _narrowed(value)
        elif is_dataclass(value):
            values[name], inner = encode(value)
            arrays |= {f"{name}.{key}": array for key, array in inner.items()}
        else:
            values[name] = msgspec.to_builtins(value, enc_hook=lambda number: number.item())
    return values, arrays


def decode(kind: Any, values: object, arrays: Arrays, **given: Any) -> Any:
    """Undo `encode`, and check every type. The fields that were left out are `given`."""
    stored, hints = msgspec.convert(values, dict[str, Any]), get_type_hints(kind, include_extras=True)
    for name in (field.name for field in fields(kind) if field.name not in given):
        hint = hints[name]
        choices = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
        if any(get_origin(choice) is _ARRAY for choice in choices):
            if name in arrays:
                given[name] = arrays[name].astype(np.float32) if arrays[name].dtype == "f2" else arrays[name]
        elif isinstance(stored.get(name), dict) and any(map(is_dataclass, choices)):
            # The classes of a union are told apart by the fields that they require.
            chosen = max(
                filter(is_dataclass, choices), key=lambda each: len(_required(each) & {*stored[name]})
            )
            inner = {key.partition(".")[2]: a for key, a in arrays.items() if key.startswith(f"{name}.")}
            given[name] = decode(chosen, stored[name], inner)
        elif name in stored and not (stored[name] is None and type(None) in choices):
            given[name] = msgspec.convert(stored[name], hint)
        elif name in stored:
            given[name] = None
    return kind(**given)


def _required(kind: Any) -> set[str]:
    return {field.name for field in fields(kind) if field.default is field.default_factory is MISSING}


def _narrowed(array: NDArray[Any]) -> NDArray[Any]:
    """Halve an array of float32 where that loses nothing, as for pretrained vectors."""
    if array.dtype != np.float32:
        return array
    with np.errstate(over="ignore"):
        half = array.astype(np.float16)
    return half if np.array_equal(half, array) else array
