"""Nested JSON is read as trees."""

import json
import re
import reprlib
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

from backthrough.errors import InputError
from backthrough.structure.forest import Forest
from backthrough.structure.unfolding import Expansion, Fault, unfold

_SPACE = re.compile(r"\s*")
_NESTED = dict, list, tuple

Item = tuple[str | int | None, Any]  # a value, after its key in an object or its place in an array


def from_json(
    documents: Iterable[Any] | str,
    *,
    symbol: str | None = None,
    target: str | None = None,
    arity: int | None = None,
) -> Forest:
    """Read JSON text, or a list of values as `json.loads` gives them. An object's member `target` is its target.

    By default all else is kept: `{"a": 1, "b": [2, 3]}` is `{}(a=1, b(2, 3))`, and `["f", "x"]` is `f(x)`. With
    `symbol`, the nodes are the objects alone, and each one's symbol is that member.
    """
    if isinstance(documents, str):
        values, places = parse_json(documents, "Line")
        return read_documents(values, symbol, target, arity, places.__getitem__)
    values = [documents] if isinstance(documents, dict) else list(documents)
    return read_documents(values, symbol, target, arity, lambda at: f"Structure {at + 1}")


def parse_json(text: str, line_word: str) -> tuple[list[Any], list[str]]:
    """Parse one value after another, or one array of structures. Return the values and their places."""
    decoder, values, places = json.JSONDecoder(), [], []
    start, end, line = 0, 0, 1
    while space := _SPACE.match(text, end):
        line, start = line + text.count("\n", start, space.end()), space.end()
        if start == len(text):
            break
        places.append(f"{line_word} {line}")
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"this is cut off or is not JSON ({error.msg.removesuffix(' at')})"
            raise InputError(f"{line_word} {error.lineno}, position {error.colno}: {cause}.") from None
        except RecursionError:
            raise InputError(
                f"{places[-1]}: this is nested too deeply for JSON. Write it as a term."
            ) from None
        except ValueError:
            raise InputError(f"{places[-1]}: this holds a number with too many digits.") from None
        values.append(value)
    if len(values) == 1 and isinstance(only := values[0], list) and not _has_symbol(only):
        return only, [f"{places[0]}, structure {at + 1}" for at in range(len(only))]
    return values, places


def read_documents(
    values: list[Any], symbol: str | None, target: str | None, arity: int | None, place: Callable[[int], str]
) -> Forest:
    def whole(item: Item) -> Expansion:
        key, value = item
        member = isinstance(key, str)
        if isinstance(value, dict):
            # Members have no order in JSON, so they are given one.
            members = [(_text(str(name)), held) for name, held in value.items() if name != target]
            members.sort(key=lambda pair: pair[0])
            return str(key) if member else "{}", members, _target(value, target)
        if not isinstance(value, _NESTED):
            return f"{key}={_text(value)}" if member else _text(value), [], None
        items = list(enumerate(value))
        if not member and _has_symbol(value):
            return _text(value[0]), items[1:], None
        return str(key) if member else "[]", items, None

    def objects(item: Item) -> Expansion:
        if not isinstance(value := item[1], dict):
            raise Fault(f"expected an object with the key {symbol!r}, not {reprlib.repr(value)}")
        name = value.get(symbol)
        return None if name is None else _text(name), _objects_in(value, target), _target(value, target)

    def where(structure: int, path: list[Item]) -> str:
        keys = [f"[{reprlib.repr(key)}]" for key, _ in path[1:]]
        shown = keys if len(keys) <= 12 else [*keys[:6], "…", *keys[-6:]]
        return place(structure) + (", at " + "".join(shown) if keys else "")

    return unfold(((None, value) for value in values), whole if symbol is None else objects, where, arity)


def has_below(value: Any, key: str) -> bool:
    """Say whether an object that this one holds has the key."""
    return isinstance(value, dict) and any(key in below for _, below in _objects_in(value, None))


def _objects_in(value: dict[Any, Any], skipped: str | None) -> list[Item]:
    """List the objects that an object holds, directly or in arrays, as they were written."""
    found, seen = [], set()
    pending = [item for item in reversed(value.items()) if item[0] != skipped]
    while pending:
        key, held = pending.pop()
        if isinstance(held, dict):
            found.append((key, held))
        elif isinstance(held, _NESTED) and id(held) not in seen:
            seen.add(id(held))
            pending += [(key, each) for each in reversed(held)]
    return found


def _has_symbol(array: Any) -> bool:
    return bool(array) and isinstance(array[0], str)


def _target(value: dict[Any, Any], key: str | None) -> str | None:
    given = None if key is None else value.get(key)
    if isinstance(given, _NESTED):
        raise Fault(f"the target {key!r} must be text or a number, not {reprlib.repr(given)}")
    return None if given is None or given != given else _text(given).strip() or None


def _text(value: Any) -> str:
    """Write a plain value. JSON has one kind of number, so 3.0 is 3."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    if value is not None and not isinstance(value, int | float):
        raise Fault(f"expected text, a number, true, false or null, not {reprlib.repr(value)}")
    return json.dumps(value).removesuffix(".0")
