"""Python's syntax trees are read as the `ast` module gives them."""

import ast
import reprlib
from collections.abc import Iterable
from typing import Any

from backthrough.errors import InputError
from backthrough.structure.forest import Forest
from backthrough.structure.unfolding import Expansion, unfold

_IGNORED = frozenset({"ctx", "type_comment", "type_ignores", "kind"})
_LONGEST_CONSTANT = 20


def from_ast(nodes: Iterable[ast.AST] | ast.AST, *, names: bool = True, arity: int | None = None) -> Forest:
    """Read nodes of Python's `ast`, such as modules or functions. A node's symbol is the name of its class.

    Identifiers and short constants are leaves. Without `names`, identifiers are left out and a constant is its type.
    """

    def expand(item: Any) -> Expansion:
        if isinstance(item, ast.Constant):
            return _constant(getattr(item, "value", None), names), [], None
        if isinstance(item, ast.Name) and names:
            return item.id, [], None
        if isinstance(item, ast.AST):
            return type(item).__name__, _children(item, names), None
        if isinstance(item, tuple):
            return f".{item[0]}", item[1], None
        return None if item is None else str(item), [], None

    def where(structure: int, path: list[Any]) -> str:
        lines = [item.lineno for item in path if hasattr(item, "lineno")]
        return f"Structure {structure + 1}" + (f", line {lines[-1]}" if lines else "")

    roots = [nodes] if isinstance(nodes, ast.AST | str) else list(nodes)
    for at, root in enumerate(roots):
        if not isinstance(root, ast.AST):
            raise InputError(f"{where(at, [])} must be a node as ast.parse gives, not {reprlib.repr(root)}.")
    return unfold(roots, expand, where, arity)


def _children(node: ast.AST, names: bool) -> list[Any]:
    """List a node's fields in order. Any list but its first gets a node of its own, so `else` stays apart."""
    children: list[Any] = []
    first = True
    for field, value in ast.iter_fields(node):
        if field in _IGNORED or value is None:
            continue
        items = value if isinstance(value, list) else [value]
        items = items if names else [item for item in items if not isinstance(item, str)]
        children += [(field, items)] if items and isinstance(value, list) and not first else items
        first = first and not isinstance(value, list)
    return children


def _constant(value: object, names: bool) -> str:
    # Python refuses to write out a very long integer.
    written = "" if not names or (isinstance(value, int) and value.bit_length() > 64) else repr(value)
    return written if 0 < len(written) <= _LONGEST_CONSTANT else f"<{type(value).__name__}>"
