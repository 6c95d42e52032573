"""Rewritten code calls this object, and finds it among its constants."""

import gc
import math
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch.utils.checkpoint
from torch import Tensor, nn

from backthrough.engine.places import is_library
from backthrough.engine.reference import why_reference
from backthrough.engine.torch_private import has_global_hooks, has_hooks
from backthrough.loops import driver, sequences
from backthrough.loops.records import Journal, is_switched_off, running
from backthrough.loops.symbolic.numbers import Varying, lifted, real, values_of
from backthrough.loops.symbolic.sinks import Sink
from backthrough.loops.symbolic.stops import Refusal, this_thread
from backthrough.loops.syntax.rewriting import Site, has_loop, rewritten

_OF_NUMBERS = {id(each) for each in (int, float, min, max, abs, round, pow, *vars(math).values())}
_SELECTS = ("Tensor.select", "Parameter.select", "_VariableFunctionsClass.select")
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
    return torch.utils.checkpoint.checkpoint(partial(entered, running.journal, function), *args, **kwargs)


def entered(journal: Journal, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function with its loops in the driver's hands, and in this journal."""
    if why_reference():
        return function(*args, **kwargs)
    running.loops += 1  # It may hold one.
    outer, running.journal, journal.has_run = running.journal, journal, True
    try:
        return route(function)(*args, **kwargs)
    finally:
        running.journal = outer


class _ByStep:
    """This lets the step's number index one of Python's own sequences."""

    def __init__(self, items: Any) -> None:
        self.items = items

    def __getitem__(self, index: Any) -> Any:
        return (
            this_thread.audit.unwatched(self._at_every_step, index)
            if type(index) is Varying
            else self.items[index]
        )

    def _at_every_step(self, index: Varying) -> Any:
        tape, places, size = this_thread.tape, values_of(index), len(self.items)
        inside = next((k for k, place in enumerate(places) if not -size <= place < size), len(places))
        tape.run.end_after(inside, "indexes past the end of a list", "")
        return tape.items([self.items[place] for place in places[:inside]])


def _select(function: Any, *arguments: Any, **options: Any) -> Any:
    """PyTorch would ask the step's number for its value before the tape saw the call."""
    match (function.__self__, *arguments) if isinstance(function.__self__, Tensor) else arguments:
        case (Tensor() as tensor, int(axis), index) if type(index) is Varying and not options:
            whole: Any = *[slice(None)] * range(tensor.dim())[axis], index
            return tensor[whole]
    return function(*arguments, **options)


class _Runtime:
    loop = staticmethod(driver.loop)
    route = staticmethod(route)
    real = staticmethod(real)

    @staticmethod
    def router(site: Site) -> Callable[[Any], Any]:
        """The calls of a loop that is known to lead to no other are left as they are, which costs nothing."""
        record = running.journal.records.get(site)
        return _itself if record and record.is_innermost else route

    @staticmethod
    def sequence(function: Any) -> Any:
        return partial(sequences.deferred, function)

    @staticmethod
    def indexed(items: Any) -> Any:
        kind = type(items)
        return (
            _ByStep(items)
            if kind in (list, tuple, range) or (kind is np.ndarray and items.ndim == 1)
            else items
        )

    @staticmethod
    def within(function: Any) -> Any:
        """Python's functions of numbers are applied at every step, and `type` sees through a stand-in."""
        if function is type:
            return _type
        if type(function) is BuiltinFunctionType and function.__qualname__ in _SELECTS:
            return partial(_select, function)
        return (
            partial(lifted, function)
            if id(function) in _OF_NUMBERS or type(function) is np.ufunc
            else function
        )

    @staticmethod
    def leave() -> None:
        raise Refusal("ends early", "Run all of the steps, and hold the state still with torch.where.")


def _itself(function: Any) -> Any:
    return function


def _type(*arguments: Any) -> Any:
    kind: Any = type(*arguments)
    return arguments[0].__class__ if kind in (Varying, Sink) else kind


RUNTIME = _Runtime()
