"""Find the syntax tree from which a function was compiled, and compile a changed one in its place."""

import __future__

import ast
import copy
import linecache
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType


def recompiled(function: FunctionType, change: Callable[[ast.FunctionDef], bool]) -> CodeType | None:
    """Compile the function after `change` has edited its definition. None if it edits nothing.

    Raises `OSError` unless the source compiles to the very code that is running. A file may have been edited since.
    """
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    tree = _parsed(text)
    top = next(
        (each for each in tree.body if _first_line(each) <= code.co_firstlineno <= _last_line(each)), None
    )
    if top is None:
        raise OSError("its source is not at hand")
    edited = copy.deepcopy(top)
    definition = next(
        (
            node
            for node in ast.walk(edited)
            if isinstance(node, ast.FunctionDef)
            and (node.name, _first_line(node)) == (code.co_name, code.co_firstlineno)
        ),
        None,
    )
    if definition is None:
        raise OSError("its source is not at hand")
    # A module's imports change how its calls are compiled, whereas a notebook compiles each statement alone.
    imports = [each for each in _module_level(tree) if isinstance(each, ast.Import | ast.ImportFrom)]
    if not any(_compiled([*context, top], code) == code for context in (imports, [])):
        raise OSError("its source is not what was imported")
    return _compiled([edited], code) if change(definition) else None


def with_constants(code: CodeType, values: dict[str, object]) -> CodeType:
    """Put objects, which a syntax tree cannot hold, in place of the strings that stood for them."""
    constants = (
        with_constants(each, values)
        if isinstance(each, CodeType)
        else values.get(each, each)
        if type(each) is str
        else each
        for each in code.co_consts
    )
    return code.replace(co_consts=tuple(constants))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from nested_code(each)


@lru_cache(16)
def _parsed(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError):
        raise OSError("its source is not what was imported") from None


def _module_level(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            if getattr(child, "module", None) != "__future__":
                yield child
            yield from _module_level(child)


def _compiled(statements: list[ast.stmt], like: CodeType) -> CodeType | None:
    module = ast.fix_missing_locations(ast.Module(statements, []))
    flags = like.co_flags & __future__.annotations.compiler_flag
    try:
        with warnings.catch_warnings(action="ignore"):
            whole = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    except SyntaxError:
        return None
    wanted = like.co_qualname, like.co_firstlineno
    return next(
        (each for each in nested_code(whole) if (each.co_qualname, each.co_firstlineno) == wanted), None
    )


def _first_line(node: ast.stmt) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _last_line(node: ast.stmt) -> int:
    return node.end_lineno or node.lineno
