"""Structures that are Python objects: nested tuples, and lists of edges. Each object is visited once."""

import numbers
import reprlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from backthrough.errors import InputError
from backthrough.structure import limits
from backthrough.structure.forest import Forest
from backthrough.structure.merging import Merger

_OPEN = -1  # a node whose descendants are being visited


def from_nested(structures: Iterable[Any], *, arity: int | None = None) -> Forest:
    """Read a list of structures such as `("f", "X", ("g", "a", "Y"))`: a symbol and then its children.

    A symbol is text, a number, or None for no symbol.
    """
    if isinstance(structures, str | tuple):
        raise InputError("from_nested takes a list of structures. Put a single one in a list.")

    def expand(item: Any) -> tuple[Any, Sequence[Any]]:
        return (item[0], item[1:]) if isinstance(item, tuple | list) and item else (item, ())

    def where(structure: int, path: list[tuple[Any, int]]) -> str:
        indices = [f"[{structure}]", *(f"[{child + 1}]" for _, child in path[:-1])]
        return "At " + "".join(indices if len(indices) <= 12 else [*indices[:6], "…", *indices[-6:]])

    return _walk(list(structures), id, expand, where, arity)


def from_edges(
    symbols: Mapping[Any, Any] | Sequence[Any],
    edges: Iterable[Sequence[Any]],
    *,
    roots: Iterable[Any] | None = None,
    arity: int | None = None,
) -> Forest:
    """Read a graph from each node's symbol and (parent, child) pairs, which give the children's order.

    Its structures are those under `roots`; by default, under the nodes that have no parent.
    """
    limits.check_nodes(len(symbols))
    named = symbols if isinstance(symbols, Mapping) else dict(enumerate(_plain(symbols)))
    children: dict[Any, list[Any]] = {node: [] for node in named}
    places: dict[Any, list[int]] = {node: [] for node in named}
    for place, edge in enumerate(_plain(edges), 1):
        if not isinstance(edge, tuple | list) or len(edge) != 2:
            raise InputError(f"Edge {place} must be a (parent, child) pair, not {reprlib.repr(edge)}.")
        _check_known(edge, named, f"Edge {place}")
        children[edge[0]].append(edge[1])
        places[edge[0]].append(place)

    def where(structure: int, path: list[tuple[Any, int]]) -> str:
        node = f"node {reprlib.repr(path[-1][0])}"
        if len(path) == 1:
            return f"At {node}"
        parent, child = path[-2]
        return f"Edge {places[parent][child]}, from {reprlib.repr(parent)} to {node}"

    if roots is None:
        below = {child for each in children.values() for child in each}
        chosen = [node for node in named if node not in below]
    else:
        _check_known(chosen := list(_plain(roots)), named, "roots")
    # Nodes that no root reaches are walked too, or a cycle among them would pass unnoticed.
    everything = [*chosen, *named]
    forest = _walk(everything, lambda node: node, lambda node: (named[node], children[node]), where, arity)
    return forest[: len(chosen)]


def _plain(values: Any) -> Any:
    """Arrays and tensors as lists of Python's numbers, which hash by value."""
    return values.tolist() if hasattr(values, "tolist") else values


def _check_known(nodes: Iterable[Any], named: Mapping[Any, Any], where: str) -> None:
    for node in nodes:
        if not isinstance(node, Hashable) or node not in named:
            raise InputError(f"{where} names the node {reprlib.repr(node)}, which is not among the symbols.")


def _walk(
    roots: list[Any],
    key: Callable[[Any], Hashable],
    expand: Callable[[Any], tuple[Any, Sequence[Any]]],
    where: Callable[[int, list[tuple[Any, int]]], str],
    arity: int | None,
) -> Forest:
    """Depth first. `where` names the end of a path: items, each with the place of the child taken."""
    merger, nodes = Merger(), dict[Hashable, int]()
    path: list[
        tuple[Any, Any, Sequence[Any], list[int]]
    ] = []  # item, symbol, children, and their nodes so far

    def fault(cause: str) -> InputError:
        return InputError(f"{where(structure, [(step[0], len(step[3])) for step in path])}: {cause}.")

    def enter(item: Any) -> None:
        symbol, children = expand(item)
        path.append((item, symbol, children, []))
        if key(item) in nodes:
            raise fault("this closes a cycle, as the node is its own descendant")
        if not (symbol is None or isinstance(symbol, str | numbers.Real)):
            raise fault(f"a symbol must be text, a number or None, not {reprlib.repr(symbol)}")
        if arity is not None and len(children) > arity:
            raise fault(limits.too_many_children(len(children), arity))
        if len(path) > limits.MOST_DEPTH + 1:
            raise fault(limits.TOO_DEEP)
        nodes[key(item)] = _OPEN
        limits.check_nodes(len(nodes))

    for structure, root in enumerate(roots):  # noqa: B007 (`fault` reads it)
        if key(root) not in nodes:
            enter(root)
        while path:
            item, symbol, children, done = path[-1]
            if len(done) == len(children):
                node = nodes[key(item)] = merger.node(None if symbol is None else str(symbol), done)
                if merger.heights[node] > limits.MOST_DEPTH:
                    raise fault(limits.TOO_DEEP)
                path.pop()
            elif (node := nodes.get(key(children[len(done)]), _OPEN)) == _OPEN:
                enter(children[len(done)])
            else:
                done.append(node)
        merger.finish_structure(nodes[key(root)])
    return merger.forest()
