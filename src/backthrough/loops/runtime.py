"""Rewritten code calls this object, and finds it among its constants."""

import gc
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType
from typing import Any

import torch.utils.checkpoint
from torch import nn

from backthrough.engine.autograd import outside_dynamo
from backthrough.engine.places import is_library
from backthrough.engine.reference import why_reference
from backthrough.engine.torch_private import has_global_hooks, has_hooks
from backthrough.loops import driver, sequences
from backthrough.loops.records import Journal, is_switched_off, journal_of, running
from backthrough.loops.symbolic import lifting
from backthrough.loops.symbolic.numbers import real
from backthrough.loops.syntax.rewriting import Site, has_loop, rewritten

_MOST_FUNCTIONS = 4096
_codes: dict[
    int, tuple[CodeType, CodeType | None, str]
] = {}  # the original, the rewritten, and why there is none


def route(function: Any) -> Any:
    """Return the callable that does the same with its loops in the driver's hands. Nothing else is changed."""
    kind = type(function)
    if kind is FunctionType:
        return _function(function)
    if kind is MethodType:
        inner = route(function.__func__)
        return function if inner is function.__func__ else MethodType(inner, function.__self__)
    if kind is BuiltinFunctionType or kind is type:
        return function
    if isinstance(function, nn.Module):
        forward = function.forward
        routed = route(forward) if kind.__call__ is nn.Module.__call__ else forward
        return routed if routed is not forward and _calls_only_forward(function) else function
    if kind is partial:
        return partial(route(function.func), *function.args, **function.keywords)
    if type(call := getattr(kind, "__call__", None)) is FunctionType and not isinstance(function, type):  # noqa: B004
        is_method = any(vars(base).get("__call__") is call for base in kind.__mro__)
        return MethodType(_function(call), function) if is_method else function
    return function


def _calls_only_forward(module: nn.Module) -> bool:
    hooked = has_hooks(module) or has_global_hooks() or vars(module).get("_compiled_call_impl")
    return not hooked and not is_switched_off(module)


def _function(function: FunctionType) -> Any:
    code = function.__code__
    _, new, unread = _codes.get(id(code)) or _rewrite(function)
    if new is not None:
        return _with(function, new, function.__closure__)
    if unread:
        running.journal.unread[code.co_filename, code.co_firstlineno, code.co_qualname] = unread
    elif function is torch.utils.checkpoint.checkpoint:
        return _checkpoint
    elif (inner := vars(function).get("__wrapped__")) and function.__closure__:
        return _rewrapped(function, inner)
    return function


def _rewrite(function: FunctionType) -> tuple[CodeType, CodeType | None, str]:
    code, new, unread = function.__code__, None, ""
    if not is_library(function.__globals__.get("__name__", "")):
        try:
            new = rewritten(function, RUNTIME)
        except OSError as error:
            unread = f"Python: {error}." if has_loop(code) else ""
        except RecursionError:
            unread = "Python: its source is nested too deeply." if has_loop(code) else ""
    if len(_codes) >= _MOST_FUNCTIONS:
        _codes.clear()
    return _codes.setdefault(id(code), (code, new, unread))


def _with(function: FunctionType, code: CodeType, closure: Any) -> FunctionType:
    new = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new


def _rewrapped(wrapper: FunctionType, inner: Any) -> FunctionType:
    """PyTorch's decorators, such as `no_grad`, only call the function that their closure holds."""
    if not wrapper.__globals__.get("__name__", "").startswith("torch.") or (routed := route(inner)) is inner:
        return wrapper
    closure = [
        CellType(routed) if any(held is inner for held in gc.get_referents(each)) else each
        for each in wrapper.__closure__ or ()
    ]
    return _with(wrapper, wrapper.__code__, tuple(closure))


def _checkpoint(function: Any, *args: Any, **kwargs: Any) -> Any:
    """The backward pass calls the function again, and it must then run as it does now."""
    journal = running.journal

    def again(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if why_reference() else entered(journal, function, args, kwargs)

    return torch.utils.checkpoint.checkpoint(again, *args, **kwargs)


@outside_dynamo
def entered(owner: object, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a function with its loops in the driver's hands, and in this journal or that of this owner."""
    journal = owner if type(owner) is Journal else journal_of(owner)
    running.loops += 1  # It may hold one.
    outer, running.journal, journal.has_run = running.journal, journal, True
    try:
        return route(function)(*args, **kwargs)
    finally:
        running.journal = outer


class _Runtime:
    loop = staticmethod(driver.loop)
    route = staticmethod(route)
    real = staticmethod(real)
    indexed = staticmethod(lifting.indexed)
    within = staticmethod(lifting.within)
    leave = staticmethod(lifting.leave)

    @staticmethod
    def router(site: Site) -> Callable[[Any], Any]:
        """The calls of a loop that is known to lead to no other are left as they are, which costs nothing."""
        record = running.journal.records.get(site)
        return _itself if record and record.is_innermost else route

    @staticmethod
    def sequence(function: Any) -> Any:
        return partial(sequences.deferred, function)


def _itself(function: Any) -> Any:
    return function


RUNTIME = _Runtime()
