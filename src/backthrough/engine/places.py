"""Find the line of the user's own code that a message is about, and give warnings there."""

import inspect
import sys
import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from traceback import walk_stack, walk_tb
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

# pytest puts calls to its own code into every assert statement.
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "backthrough", "_pytest"}


class Place(NamedTuple):
    file: str
    line: int
    namespace: dict[str, Any]  # These are the globals of the code there.

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


def is_library(module: str) -> bool:
    """Say whether the module of this name is Python's, PyTorch's, NumPy's or ours."""
    return module.partition(".")[0] in _LIBRARIES


def definition(step: Any) -> Place | None:
    """Find where a function, a module's `forward` or an object's `__call__` was written, if the user wrote it."""
    while isinstance(step, partial | MethodType):
        step = step.func if isinstance(step, partial) else step.__func__
    if not isinstance(step, FunctionType):
        step = type(step).forward if isinstance(step, nn.Module) else type(step).__call__
    step = inspect.unwrap(step)
    if not isinstance(step, FunctionType) or is_library(step.__globals__.get("__name__", "")):
        return None
    return Place(step.__code__.co_filename, step.__code__.co_firstlineno, step.__globals__)


def raised_at(error: BaseException) -> Place | None:
    """Find the user's innermost line between where an error, or its cause, was raised and where it was caught."""
    return _first_of_the_users(reversed([*walk_tb((error.__cause__ or error).__traceback__)]))


def running_now() -> Place | None:
    """Find the user's innermost line that is running."""
    return _first_of_the_users(walk_stack(inspect.currentframe()))


def warn(message: str, place: Place | None = None) -> None:
    """Warn at this place, or else at the user's line that is running now."""
    place = place or running_now() or Place("<unknown>", 0, {})
    shown = place.namespace.setdefault("__warningregistry__", {})
    module = place.namespace.get("__name__", "<unknown>")
    warnings.warn_explicit(message, UserWarning, place.file, place.line, module, shown)


def _first_of_the_users(frames: Iterable[tuple[FrameType, int]]) -> Place | None:
    for frame, line in frames:
        if not is_library(frame.f_globals.get("__name__", "")):
            return Place(frame.f_code.co_filename, line, frame.f_globals)
    return None
