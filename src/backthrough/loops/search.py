"""Guess, without running it, whether a method may lead to a loop. Only the modules whose methods may are converted."""

import dis
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from backthrough.engine.places import is_library
from backthrough.loops.syntax.rewriting import has_loop
from backthrough.loops.syntax.source import nested_code

_MOST_FUNCTIONS = 500
_NOT_A_PASS = ("__", "init", "_init", "reset_param", "load_")


def methods_with_loops(module: nn.Module, kind: type) -> tuple[str, ...]:
    """Look at `forward`, and at the public methods that were written in a file with it or with the class."""
    users = [base for base in kind.__mro__ if not is_library(base.__module__)]
    files = {kind.__module__, *(base.__module__ for base in users if "forward" in vars(base))}
    methods = {
        name: method
        for base in reversed(kind.__mro__)
        for name, method in (
            (name, each if base.__module__ in files else None) for name, each in vars(base).items()
        )
    }
    return tuple(
        name
        for name, method in methods.items()
        if type(method) is FunctionType
        and not name.startswith(_NOT_A_PASS)
        and _leads_to_loop(method, module)
    )


def _leads_to_loop(method: FunctionType, module: nn.Module) -> bool:
    """Follow the functions that the code names: globals, closures, and attributes of the module and what it holds."""
    pending: list[Any] = [method]
    owners: list[Any] = [module]
    names: set[str] = set()
    seen = {id(module): module, id(method): method}
    while pending and len(seen) < _MOST_FUNCTIONS:
        found, pending = pending, []
        for each in found:
            if isinstance(each, FunctionType):
                pending += [cell.cell_contents for cell in each.__closure__ or () if _is_filled(cell)]
                if not is_library(each.__globals__.get("__name__", "")):
                    loops, own, globals_ = _summary(each.__code__)
                    if loops:
                        return True
                    names |= own
                    pending += [each.__globals__.get(name) for name in globals_]
            elif isinstance(each, partial | MethodType | staticmethod | classmethod):
                pending += (
                    [each.func]
                    if isinstance(each, partial)
                    else [each.__func__, getattr(each, "__self__", None)]
                )
            elif not is_library(_home(each)) and not isinstance(each, nn.Module):
                owners.append(each)
        for owner in owners:
            kinds = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
            for space in (
                getattr(owner, "__dict__", {}),
                *(vars(kind) for kind in kinds if not is_library(kind.__module__)),
            ):
                pending += [space[name] for name in space.keys() & (names | {"__call__"})]
        pending = [seen.setdefault(id(each), each) for each in pending if id(each) not in seen]
    return False


def _home(found: Any) -> str:
    kind = type(found)
    home = (
        found.__name__
        if issubclass(kind, ModuleType)
        else (found if issubclass(kind, type) else kind).__module__
    )
    return str(home)


def _is_filled(cell: Any) -> bool:
    try:
        return cell.cell_contents is not None
    except ValueError:
        return False


@lru_cache(4096)
def _summary(code: CodeType) -> tuple[bool, frozenset[str], frozenset[str]]:
    family = list(nested_code(code))
    steps = [step for each in family for step in dis.get_instructions(each)]
    return (
        any(has_loop(each) for each in family if not each.co_name.startswith("<")),
        frozenset(name for each in family for name in each.co_names),
        frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL"),
    )
