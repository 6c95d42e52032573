"""`accelerate` gives a module a class of its own, or a function a wrapper. Nothing that others use is changed."""

import copy
import warnings
from collections.abc import Callable
from functools import cache, wraps
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from backthrough.engine.reference import why_reference
from backthrough.engine.torch_private import compiling_one_graph
from backthrough.errors import InputError
from backthrough.loops.records import is_switched_off, journal_of, journals
from backthrough.loops.runtime import entered
from backthrough.loops.search import methods_with_loops
from backthrough.nn.dropin import fused_class, plain_class

Subject = TypeVar("Subject", bound=Callable[..., Any])


def accelerate(model: Subject, *, enabled: bool = True) -> Subject:
    """Put the recurrences of a model or a function on the fused kernels, with the results that it gave before.

    Those are its `torch.nn.RNN`, `LSTM` and `GRU` layers, and the `for` loops along time that it runs. A module is
    converted in place and returned. Its parameters and hooks stay the same objects, so an existing optimiser keeps
    working. A function is left as it is, and the fast one is returned. `enabled=False` is the way back.
    """
    if not callable(model) or isinstance(model, type):
        raise InputError(f"The model must be a torch.nn.Module or a function, not {type(model).__name__}.")
    if not isinstance(model, nn.Module):
        original: Any = model
        if is_accelerated_function(model):
            inner = original.__wrapped__
            original = MethodType(inner, model.__self__) if isinstance(model, MethodType) else inner
        return _fast_function(original) if enabled else original  # type: ignore[no-any-return]
    converted = False
    for module in model.modules():
        if not enabled or is_switched_off(module):
            journal_of(module).switched_off = not enabled
        kind = type_before_parametrizations(module)
        new = plain_class(vars(kind).get("_as_written", kind))
        if enabled and not isinstance(module, torch.jit.ScriptModule):
            new, own = _converted(new, methods_with_loops(module, new)), new
            converted |= new is not own
        if new is not kind:
            # PyTorch made a class for any parametrised weights. Copies share it, so it must not change.
            made = type(module)
            module.__class__ = new if made is kind else type(made.__name__, (new,), dict(vars(made)))
    if enabled and not converted:
        warnings.warn(
            f"accelerate converted nothing: {type(model).__name__} holds no torch.nn.RNN, LSTM or GRU, and no loop. "
            "backthrough.explain(model) says how each of its recurrent layers runs.",
            stacklevel=2,
        )
    return model


def is_accelerated_function(function: object) -> bool:
    return isinstance(function, FunctionType | MethodType) and getattr(function, "__code__", None) is _FAST


def is_converted(module: object) -> bool:
    return isinstance(module, _Converted) and bool(module._methods)


def _fast_function(function: Any) -> Any:
    @wraps(function)
    def fast(*args: Any, **kwargs: Any) -> Any:
        if _runs_as_written(fast, "", args, kwargs):
            return function(*args, **kwargs)
        return entered(fast, function, args, kwargs)

    return fast


def _runs_as_written(owner: object, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A graph that may not be broken gets the loop as it was written, and so does an outer loop's step."""
    if torch.compiler.is_compiling():
        return torch.compiler.is_exporting() or _wants_one_graph()
    if why_reference():
        return True
    return (journal := journals.get(id(owner))) is not None and journal.rests(name, args, kwargs)


def _wants_one_graph() -> bool:
    return compiling_one_graph()


_wants_one_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


_FAST = _fast_function(id).__code__


class _Converted(nn.Module):
    """A converted class derives from this first, and then from the user's, whose name it takes."""

    _as_written: Any
    _methods: tuple[str, ...]

    def __init_subclass__(cls) -> None:
        """The user's class may keep a register of its subclasses, in which this one has no place."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced: Any = super().__reduce_ex__(max(protocol, 2))
        kind, (make, arguments, *rest) = type(self), reduced
        if "_as_written" not in vars(kind) or kind not in (make, *arguments[:1]):
            return make, arguments, *rest
        return (
            _revived,
            (kind._as_written, kind._methods, None if make is kind else make, arguments[make is not kind :]),
            *rest,
        )

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript gets the user's own class, on the same weights."""
        plain = copy.copy(self)
        plain.__class__ = self._as_written
        return plain


def _revived(kind: Any, methods: tuple[str, ...], make: Any, arguments: tuple[Any, ...]) -> Any:
    new = _converted(kind, methods)
    return make(new, *arguments) if make else new(*arguments)


@cache
def _converted(kind: Any, methods: tuple[str, ...]) -> Any:
    fused = fused_class(kind)
    if not methods and (fused is None or issubclass(fused, kind)):
        return fused or kind
    space = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    space |= {"_as_written": kind, "_methods": methods} | {name: _method(kind, name) for name in methods}
    return _forwarding(kind.__class__)(kind.__name__, (_Converted, kind, *filter(None, [fused])), space)


def _method(kind: Any, name: str) -> Any:
    @wraps(getattr(kind, name))
    def method(*args: Any, **kwargs: Any) -> Any:
        if _runs_as_written(args[0], name, args, kwargs):
            return getattr(kind, name)(*args, **kwargs)
        return entered(args[0], getattr(kind, name), args, kwargs)

    return method


@cache
def _forwarding(metaclass: Any) -> Any:
    class Forwarding(metaclass):  # type: ignore[misc]
        def __setattr__(cls, name: str, value: Any) -> None:
            """`type(self).calls += 1` must reach the class that the user wrote."""
            if "_as_written" in vars(cls) and name not in vars(cls) and not name.startswith(("__", "_abc")):
                setattr(cls._as_written, name, value)
            else:
                super().__setattr__(name, value)

    return Forwarding
