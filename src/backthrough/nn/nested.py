"""Tensors come nested in tuples, lists and dicts. Here they are taken out in order, and put back."""

from collections.abc import Iterator, Mapping
from typing import Any


def leaves(nested: Any, like: Any) -> list[Any]:
    """List what `nested` holds in the places where `like` holds something. Raise `ValueError` if they differ."""
    if isinstance(like, Mapping):
        fits = isinstance(nested, Mapping) and nested.keys() == like.keys()
    elif isinstance(like, tuple | list):
        fits = isinstance(nested, tuple | list) and len(nested) == len(like)
    else:
        fits = not isinstance(nested, Mapping | tuple | list) and (nested is None) == (like is None)
    if not fits:
        raise ValueError
    if isinstance(like, Mapping | tuple | list):
        keys = like if isinstance(like, Mapping) else range(len(like))
        return [leaf for key in keys for leaf in leaves(nested[key], like[key])]
    return [] if like is None else [nested]


def filled(like: Any, values: Iterator[Any]) -> Any:
    """Copy `like`, with the next of `values` in place of each thing that it holds."""
    if isinstance(like, Mapping):
        return {key: filled(item, values) for key, item in like.items()}
    if isinstance(like, tuple | list):
        items = [filled(item, values) for item in like]
        return type(like)(*items) if hasattr(like, "_fields") else type(like)(items)
    return None if like is None else next(values)
