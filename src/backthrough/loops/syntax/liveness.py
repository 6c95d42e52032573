"""Tell the variables that a loop carries from the temporaries, whose values no later step can see."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_CONSUMERS = {
    "sum",
    "prod",
    "min",
    "max",
    "any",
    "all",
    "sorted",
    "reduce",
    "extend",
    "update",
    "join",
    "_make",
}
_CONSUMERS |= {"tuple", "list", "dict", "set"}


class Variables(NamedTuple):
    """These are the names that a loop binds."""

    carried: frozenset[str]  # Some step may see what an earlier one left in them.
    read_later: frozenset[str]  # Code outside the loop may read them. The others are dead once it ends.


def variables(path: Sequence[ast.AST]) -> Variables:
    """Sort the variables of the loop at the end of `path`, which starts at the function's definition."""
    function, loop = path[0], path[-1]
    assert isinstance(loop, ast.For)
    step = [ast.Assign([loop.target], ast.Constant(None)), *loop.body]
    bound = {name for statement in step for name in _bound(statement)}
    anytime = _read_at_any_time(path) | declared(function, ast.Nonlocal) | declared(function, ast.Global)
    later = anytime | _read_afterwards(path)
    # The last step runs as Python when a variable is read later. That renews those that every step assigns.
    until_a_jump = next(
        (k for k, each in enumerate(step) if _holds(each, ast.Break, ast.Continue)), len(step)
    )
    renewed = _walk(step[:until_a_jump], set(), set())
    carried = _exposed(step) | anytime | (later - renewed)
    return Variables(frozenset(bound & carried), frozenset(bound & later))


def declared(function: ast.AST, kind: type[ast.Global] | type[ast.Nonlocal]) -> set[str]:
    return {name for node in own_nodes(function) if isinstance(node, kind) for name in node.names}


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Walk the tree, without entering the functions and classes that it defines."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPES):
            yield from own_nodes(child)


def _holds(node: ast.AST, *kinds: type) -> bool:
    return any(isinstance(each, kinds) for each in ast.walk(node))


def _bound(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _SCOPES) and not (
            isinstance(node, ast.comprehension) and child is node.target
        ):
            yield from _bound(child)


def _reads(*nodes: ast.AST | None) -> set[str]:
    names = set()
    for each in (each for node in nodes if node for each in ast.walk(node)):
        if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Store):
            names.add(each.id)
        elif isinstance(each, ast.AugAssign) and isinstance(each.target, ast.Name):
            names.add(each.target.id)
    return names


def _exposed(statements: Iterable[ast.stmt]) -> set[str]:
    """Find the names that these statements may read before they assign them."""
    exposed: set[str] = set()
    _walk(statements, set(), exposed)
    return exposed


def _walk(statements: Iterable[ast.stmt], before: set[str], exposed: set[str]) -> set[str]:
    """Return the names that are certainly assigned after the statements, and add to those `exposed`."""
    assigned = set(before)
    for statement in statements:
        match statement:
            case ast.If(test, body, orelse):
                exposed |= _reads(test) - assigned
                assigned = _walk(body, assigned, exposed) & _walk(orelse, assigned, exposed)
            case ast.For(target, source, body, orelse):
                exposed |= _reads(source, target) - assigned
                _walk(body, assigned | _targets(target), exposed)
                _walk(orelse, assigned, exposed)
            case ast.With(items, body):  # It may swallow an exception, and so cut its body short.
                exposed |= _reads(*items) - assigned
                _walk(body, assigned, exposed)
            case _:
                exposed |= _reads(statement) - assigned
                if isinstance(statement, ast.Assign):
                    assigned = assigned.union(*map(_targets, statement.targets))
                elif isinstance(statement, ast.AnnAssign) and statement.value:
                    assigned |= _targets(statement.target)
    return assigned


def _targets(node: ast.expr) -> set[str]:
    if isinstance(node, ast.Tuple | ast.List):
        return set[str]().union(*map(_targets, node.elts))
    if isinstance(node, ast.Starred):
        return _targets(node.value)
    return {node.id} if isinstance(node, ast.Name) else set()


def _read_afterwards(path: Sequence[ast.AST]) -> set[str]:
    names = _exposed(getattr(path[-1], "orelse", ()))
    for parent, child in pairwise(path):
        for _, block in ast.iter_fields(parent):
            if isinstance(block, list) and child in block and isinstance(child, ast.stmt):
                names |= _exposed(block[block.index(child) + 1 :])
        if isinstance(parent, ast.For | ast.While):
            names |= _exposed(parent.body) | _exposed(parent.orelse) | _reads(getattr(parent, "test", None))
    return names


def _read_at_any_time(path: Sequence[ast.AST]) -> set[str]:
    """Find what closures read, and what is read after an exception has been caught in the middle of a step."""
    nodes = list(own_nodes(path[0]))
    consumed = {id(each) for node in nodes if _consumes(node) for each in ast.iter_child_nodes(node)}
    lazy = [node for node in nodes if isinstance(node, ast.GeneratorExp) and id(node) not in consumed]
    names = _reads(*lazy, *(node for node in nodes if isinstance(node, _SCOPES)))
    for each in path:
        if isinstance(each, ast.Try | ast.TryStar):
            names |= _reads(*each.handlers, *each.orelse, *each.finalbody) | _read_afterwards(path)
        elif isinstance(each, ast.With):
            names |= _read_afterwards(path) if _may_swallow(each) else set()
    return names


def _consumes(node: ast.AST) -> bool:
    """Say whether this runs a generator to its end at once, as `sum` does and `zip` does not."""
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(_, name)):
            return name in _CONSUMERS
    return isinstance(node, ast.Starred)


def _may_swallow(block: ast.With) -> bool:
    """PyTorch's switches for gradients let every exception through."""
    return not all(ast.unparse(item.context_expr).startswith("torch.") for item in block.items)


def writes_what_it_indexes(function: ast.AST, loop: ast.For) -> bool:
    indexed = [
        node.value
        for node in ast.walk(loop)
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load)
    ]
    written: list[ast.AST] = []
    for node in ast.walk(function):
        match node:
            case ast.Subscript(target, _, ast.Store()) | ast.AugAssign(target):
                written.append(target)
            case ast.Attribute(target, name) if name.endswith("_"):
                written.append(target)
    names = {node.id for node in written if isinstance(node, ast.Name)}
    return not names.isdisjoint(_reads(loop.iter, *indexed))
