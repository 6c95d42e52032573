"""Trees whose nodes are another program's objects are read one occurrence at a time, without recursion."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from backthrough.errors import InputError
from backthrough.structure import limits
from backthrough.structure.forest import Forest
from backthrough.structure.merging import Merger

Expansion = tuple[str | None, list[Any], str | None]  # a node's symbol, children and target


class Fault(Exception):
    """An item cannot be a node. The message gives the cause, and `unfold` adds the place."""


def unfold(
    roots: Iterable[Any],
    expand: Callable[[Any], Expansion],
    where: Callable[[int, list[Any]], str],
    arity: int | None,
) -> Forest:
    """Read each root's tree. `where` names a place, from a structure's number and the items that lead there."""
    merger, count = Merger(), 0
    for structure, root in enumerate(roots):
        path: list[Any] = []
        unclosed: list[tuple[str | None, str | None, Iterator[Any], list[int]]] = [
            (None, None, iter([root]), [])
        ]
        try:
            while unclosed:
                for item in unclosed[-1][2]:
                    path.append(item)
                    symbol, children, target = expand(item)
                    if arity is not None and len(children) > arity:
                        raise Fault(limits.too_many_children(len(children), arity))
                    if len(path) > limits.MOST_DEPTH + 1:
                        raise Fault(limits.TOO_DEEP)
                    limits.check_nodes(count := count + 1)
                    unclosed.append((symbol, target, iter(children), []))
                    break
                else:
                    symbol, target, _, done = unclosed.pop()
                    if not unclosed:
                        merger.finish_structure(done[0])
                        break
                    path.pop()
                    unclosed[-1][3].append(node := merger.node(symbol, done))
                    if target is not None:
                        merger.mark(node, target)
        except Fault as fault:
            raise InputError(f"{where(structure, path)}: {fault}.") from None
    return merger.forest()
