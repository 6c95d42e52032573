"""Rewrite a function so that a runtime sees its loops, and the functions that it calls.

    for t in range(n):              def step(item):
        h = cell(x[t], h)      →        nonlocal h
                                        t = item
                                        h = runtime.within(cell)(runtime.item(x, t), h)
                                    route = runtime.router(site)
                                for t in runtime.loop(site, range(n), step):
                                        h = route(cell)(x[t], h)

The loop itself stays, and takes every step that the runtime hands it. `step` is only ever run on stand-ins.
"""

import ast
import builtins
import copy
import dis
import inspect
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from backthrough.engine.places import is_library
from backthrough.loops.syntax import liveness
from backthrough.loops.syntax.source import recompiled, with_constants

_RUNTIME, _SITE, _STEP, _ITEM = "\0runtime", "\0site", "<step>", "<item>"
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_WRAPS_A_SEQUENCE = {"zip", "enumerate", "reversed", "unbind"}
_ASKS_FOR_GRADIENTS = {"retain_grad", "register_hook", "grad"}
_OBSTACLES: list[tuple[Any, str]] = [
    (ast.Try | ast.TryStar, "catches exceptions"),
    (ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, "defines a function or a class"),
    (ast.Import | ast.ImportFrom, "imports a module"),
    (ast.Global | ast.Nonlocal, "declares a variable global or nonlocal"),
    (ast.Match, "has a match statement"),
]


@dataclass(frozen=True, eq=False)
class Site:
    """A site is one `for` statement."""

    file: str
    line: int
    function: str
    variables: liveness.Variables
    obstacle: str | None  # It says why the body cannot be made into a function.
    asks_for_gradients: bool
    writes_its_inputs: bool  # The function may change, in place, a tensor that the loop reads.

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


def has_loop(code: CodeType) -> bool:
    return dis.opmap["FOR_ITER"] in code.co_code[::2]


def rewritten(function: FunctionType, runtime: object) -> CodeType | None:
    """Return code that has the same free variables, or None if it needs no change. Raises `OSError` without source."""
    code = function.__code__
    if code.co_flags & _SUSPENDS or code.co_name == "<lambda>":
        return None
    rewriter = _Rewriter(function)
    new = recompiled(function, rewriter.edit)
    if new is None or new.co_freevars != code.co_freevars:
        return None
    return with_constants(new, {_RUNTIME: runtime, **rewriter.sites})


def _runtime(method: str, *arguments: ast.expr, at: ast.AST) -> ast.Call:
    function = ast.Attribute(ast.Constant(_RUNTIME), method, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), at)


class _OwnScope(ast.NodeTransformer):
    """An inner function keeps its code, and is rewritten in turn if it is called."""

    def visit(self, node: ast.AST) -> Any:
        inner = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda)
        return node if inner else super().visit(node)


class _Rewriter(_OwnScope):
    def __init__(self, function: FunctionType) -> None:
        self.function, self.code = function, function.__code__
        self.locals = {*self.code.co_varnames, *self.code.co_cellvars, *self.code.co_freevars}
        self.sites: dict[str, object] = {}
        self.steps: dict[ast.For, tuple[str, ast.stmt | None]] = {}
        self.changed = False
        self.router = ""  # This variable routes the calls of the loop that is being rewritten.

    def edit(self, definition: ast.FunctionDef) -> bool:
        if any(map(_sees_the_frame, ast.walk(definition))):
            return False
        self._find_loops([definition])
        definition.body = [new for old in definition.body for new in _as_list(self.visit(old))]
        return self.changed

    def _find_loops(self, path: list[ast.AST]) -> None:
        """Make the steps first, while the function is as it was written."""
        node = path[-1]
        if isinstance(node, ast.For):
            obstacles = (
                f"{why} ({Path(self.code.co_filename).name}:{each.lineno})"
                for each in ast.walk(node)
                for kinds, why in _OBSTACLES
                if isinstance(each, kinds)
            )
            variables, name = liveness.variables(path), f"{_SITE}{len(self.sites)}"
            site = Site(
                self.code.co_filename,
                node.lineno,
                self.code.co_qualname,
                variables,
                next(obstacles, None),
                not _ASKS_FOR_GRADIENTS.isdisjoint(self.code.co_names),
                liveness.writes_what_it_indexes(path[0], node),
            )
            self.sites[name] = site
            self.steps[node] = name, None if site.obstacle else self._step(node, path[0], variables)
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
                self._find_loops([*path, child])

    def _step(self, loop: ast.For, definition: ast.AST, variables: liveness.Variables) -> ast.stmt:
        """The step returns the temporaries that are read after the loop."""
        carried, read_later = variables
        step = ast.parse("def step(item): pass").body[0]
        assert isinstance(step, ast.FunctionDef)
        step.name, step.args.args[0].arg = _STEP, _ITEM
        globals_ = liveness.declared(definition, ast.Global)
        step.body = [
            kind(sorted(names))
            for kind, names in ((ast.Global, globals_), (ast.Nonlocal, carried - globals_))
            if names
        ]
        body = [ast.copy_location(ast.Assign([loop.target], ast.Name(_ITEM, ast.Load())), loop), *loop.body]
        body.append(ast.copy_location(ast.Continue(), loop))
        step.body += map(_StepWriter(self, sorted(read_later - carried)).visit, copy.deepcopy(body))
        for node in (step, step.args.args[0]):
            ast.copy_location(node, loop)
        return step

    def visit_For(self, loop: ast.For) -> list[ast.stmt]:
        name, step = self.steps[loop]
        source, loop.iter = self._sequence(loop.iter), ast.Constant(None)
        outer, self.router = self.router, f"<route {loop.lineno}>"
        choice = ast.Assign(
            [ast.Name(self.router, ast.Store())], _runtime("router", ast.Constant(name), at=loop)
        )
        self.generic_visit(loop)
        self.router = outer
        function = ast.Name(_STEP, ast.Load()) if step else ast.Constant(None)
        loop.iter, self.changed = _runtime("loop", ast.Constant(name), source, function, at=source), True
        return [*filter(None, [step]), ast.copy_location(choice, loop), loop]

    def _sequence(self, node: ast.expr) -> ast.expr:
        """`zip` and its like hide what they were given, so the runtime makes those of a loop's head."""
        if not (isinstance(node, ast.Call) and _last_name(node.func) in _WRAPS_A_SEQUENCE):
            visited: ast.expr = self.visit(node)
            return visited
        node.args = list(map(self._sequence, node.args))
        node.func = _runtime("sequence", self.visit(node.func), at=node.func)
        return node

    def visit_Call(self, call: ast.Call) -> ast.Call:
        plain = self.is_library_call(call.func)
        self.generic_visit(call)
        if not plain:
            call.func, self.changed = _runtime("route", call.func, at=call.func), True
            if self.router:
                call.func.func = ast.Name(self.router, ast.Load())
        return call

    def is_library_call(self, node: ast.expr) -> bool:
        """Guess whether the callee is PyTorch's or Python's own. A wrong guess only leaves a loop unfound."""
        if "checkpoint" in _last_name(node):
            return False
        if isinstance(node, ast.Attribute):
            on_self = isinstance(node.value, ast.Name) and node.value.id in self.code.co_varnames[:1]
            if not on_self and (hasattr(Tensor, node.attr) or hasattr(list, node.attr)):
                return True
        while isinstance(node, ast.Attribute):
            node = node.value
        if not isinstance(node, ast.Name) or node.id in self.locals:
            return False
        found = self.function.__globals__.get(node.id, builtins)
        if found is builtins:
            return node.id in vars(builtins)
        return isinstance(found, ModuleType) and is_library(found.__name__)


class _StepWriter(_OwnScope):
    """Make a loop's body into that of a function, in which Python's own lists and functions can take a stand-in."""

    def __init__(self, rewriter: _Rewriter, returned: list[str]) -> None:
        self.code, self.returned, self.depth = rewriter.code, returned, 0

    def visit_For(self, loop: ast.For | ast.While) -> ast.AST:
        orelse, loop.orelse = list(map(self.visit, loop.orelse)), []
        self.depth += 1
        self.generic_visit(loop)
        self.depth -= 1
        loop.orelse = orelse
        return loop

    def visit_While(self, loop: ast.While) -> ast.AST:
        return self.visit_For(loop)

    def visit_Continue(self, node: ast.Continue) -> ast.AST:
        returned = ast.Tuple([ast.Name(name, ast.Load()) for name in self.returned], ast.Load())
        return node if self.depth else ast.copy_location(ast.Return(returned), node)

    def visit_Break(self, node: ast.Break) -> ast.AST:
        return node if self.depth else self.visit_Return(node)

    def visit_Return(self, node: ast.stmt) -> ast.AST:
        return ast.copy_location(ast.Expr(_runtime("leave", at=node)), node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return self.generic_visit(ast.copy_location(plain, node))

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.slice, ast.Slice | ast.Tuple | ast.Constant) or not isinstance(node.ctx, ast.Load):
            return node
        node.value = _runtime("indexed", node.value, at=node.value)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        operands = [node.left, *node.comparators]
        with_none = any(isinstance(each, ast.Constant) and each.value is None for each in operands)
        if not with_none and any(isinstance(op, ast.Is | ast.IsNot) for op in node.ops):
            operands = [_runtime("real", each, at=each) for each in operands]
            node.left, *node.comparators = operands
        return node

    def visit_Call(self, call: ast.Call) -> ast.Call:
        self.generic_visit(call)
        if isinstance(call.func, ast.Name) and call.func.id == "super":
            if not call.args and self.code.co_argcount:
                call.args = [ast.Name(name, ast.Load()) for name in ("__class__", self.code.co_varnames[0])]
        else:
            call.func = _runtime("within", call.func, at=call.func)
        return call


def _sees_the_frame(node: ast.AST) -> bool:
    match node:
        case (
            ast.Name("locals" | "eval" | "exec")
            | ast.Call(ast.Name("vars" | "dir"), [])
            | ast.Attribute(_, "f_locals")
        ):
            return True
    return False


def _last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _as_list(statements: Any) -> list[ast.stmt]:
    return statements if isinstance(statements, list) else [statements]
