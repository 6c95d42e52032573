"""Watch every call that a symbolic step makes, and stop the step before one that the heap cannot account for.

Python code may run only once the heap has been searched under the names in it. Compiled code may run only if it is
known to change nothing but what the heap or the tape will show.
"""

import dis
import gc
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from itertools import pairwise
from types import CodeType, FrameType, GeneratorType, MappingProxyType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from backthrough.engine.places import is_library
from backthrough.loops.symbolic.bystanders import Bystanders
from backthrough.loops.symbolic.numbers import Varying, real
from backthrough.loops.symbolic.stops import Again, Refusal, failure, this_thread
from backthrough.loops.syntax.source import nested_code

Result = TypeVar("Result")

_CHEAP_TO_UNHOOK = sys.version_info < (3, 12)  # Later versions instrument all running code anew.
_APPLY: CodeType = torch.autograd.Function.apply.__code__
_COMPUTED_NAMES = {
    "getattr",
    "setattr",
    "vars",
    "__dict__",
    "attrgetter",
    "methodcaller",
}
_COMPUTED_NAMES |= {"__getattribute__", "__setattr__", "__getattr__"}
_SETS_BY_NAME = {"setattr", "__setattr__", "vars", "__dict__"}
_PURE_MODULES = {"builtins", "math", "cmath", "_operator", "_abc", "_functools", "_bisect", "_heapq"}
_PURE_MODULES |= {"torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft"}
_IMPURE = {
    "print",
    "input",
    "open",
    "exec",
    "eval",
    "globals",
    "locals",
    "breakpoint",
    "tofile",
    "dump",
    "fromfile",
}
_QUESTIONS: tuple[str, ...] = (
    "is_",
    "get_",
    "_is_",
    "_get_",
    "_has_",
    "_are_",
    "_len_",
    "_set_grad_enabled",
    "unwrap_if_dead",
)
_QUESTIONS += (
    "_pop_torch_function_stack",
    "_push_on_torch_function_stack",
)  # The tape lies below any other mode.
# These have one answer wherever a loop is captured, or ask about an argument, or are part of a survey.
_SETTLED = re.compile(
    "torch_function|tracing|functorch|unwrap|(grad|autocast)_enabled|default_dtype|get_ident"
)
_PLAIN_DATA = (Tensor, list, dict, tuple, set, frozenset, deque, str, bytes, int, float, range, slice)
_OWNERS: tuple[type, ...] = (
    *_PLAIN_DATA,
    GeneratorType,
    MappingProxyType,
    type({}.keys()),
    np.ndarray,
    np.generic,
    property,
)
_OF_ANY_OBJECT = {
    "__new__",
    "__setattr__",
    "__delattr__",
    "__getattribute__",
    "__instancecheck__",
    "__subclasscheck__",
}
_READS_A_NAME = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
_BEFORE_THE_LOOP = "Move that out of the loop."


@cache
def is_trusted(module: str) -> bool:
    """These modules keep no state of their own that a step could change, save through compiled calls."""
    ours = module.partition(".")[0] in ("torch", "backthrough") and module != "torch.utils.hooks"
    return ours or module in ("abc", "collections.abc", "contextlib", "enum", "typing")


class Reach:
    """A reach holds the code that a loop's steps have been seen to run, and the names by which it finds things."""

    def __init__(self) -> None:
        self.code: dict[int, CodeType] = {}
        self.names = {"forward", "backward", "__call__", "__new__", "_value_"}
        self.globals: dict[int, tuple[dict[str, Any], frozenset[str]]] = {}
        self.imports: frozenset[str] = frozenset()
        self.tells_stand_ins: set[int] = set()  # This code asks for a type, or compares identities.
        self.computes_names = False
        self._assigned: set[str] = set()
        self._homes: set[tuple[int, int]] = set()  # One code may run on the globals of several modules.
        # PyTorch's code is trusted to change nothing unseen, but what it reads may change between calls.
        self.library_code: dict[int, CodeType] = {}
        self.library_names: frozenset[str] = frozenset()
        self.library_modules: frozenset[ModuleType | None] = frozenset()

    def knows(self, code: CodeType, space: dict[str, Any]) -> bool:
        return (id(code), id(space)) in self._homes

    def extent(self) -> tuple[int, int]:
        return len(self._homes), len(self.library_code)

    def may_assign(self, name: object, by_library: bool) -> bool:
        """Say whether the code could have set the attribute or global of this name."""
        setters = _SETS_BY_NAME | ({"train", "eval"} if name == "training" else set())
        if by_library and not self.library_names.isdisjoint({name, "setattr", "__setattr__"}):
            return True
        return name in self._assigned or not setters.isdisjoint(self.names)

    def learn_of_library(self, code: CodeType, module: str) -> None:
        if not module.startswith("backthrough.loops."):
            words = (each for each in code.co_consts if type(each) is str)
            self.library_names |= {code.co_name, *code.co_names, *words}
            self.library_modules |= {sys.modules.get(module)}
        self.library_code = self.library_code | {id(code): code}

    def learn(self, code: CodeType, space: dict[str, Any]) -> None:
        """Nothing is changed in place that another thread's search may be reading."""
        family = list(nested_code(code))
        steps = [step for each in family for step in dis.get_instructions(each)]
        names = {
            name
            for each in family
            for name in (each.co_name, *each.co_names, *each.co_consts)
            if type(name) is str
        }
        self.names = self.names | names
        self.computes_names |= not _COMPUTED_NAMES.isdisjoint(
            name for each in family for name in each.co_names
        ) or any(step.opname == "MATCH_CLASS" for step in steps)
        own = {step.argval for step in steps if step.opname.endswith("_GLOBAL")}
        self.globals = self.globals | {
            id(space): (space, self.globals.get(id(space), (space, frozenset()))[1] | own)
        }
        self.imports |= set(_imported(steps, space.get("__package__")))
        self._assigned = self._assigned | {
            step.argval for step in steps if type(step.argval) is str and step.opname not in _READS_A_NAME
        }
        if "type" in own or any(b.opname == "IS_OP" and a.argval is not None for a, b in pairwise(steps)):
            self.tells_stand_ins.update(map(id, family))
        self.code = self.code | {id(each): each for each in family}
        self._homes = self._homes | {(id(each), id(space)) for each in family}


def _imported(steps: list[dis.Instruction], package: str | None) -> Iterator[str]:
    """Name the modules that import statements lead to. Each has its number of dots two instructions before."""
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for dots, step in zip(steps, steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):  # Python will raise it, if it comes to that statement.
                yield (name := resolve_name("." * dots.argval + step.argval, package))
                yield name.partition(".")[0]


def _signal_for(frame: FrameType) -> int | None:
    """A signal's handler is called with the signal's number and the frame that it interrupts."""
    given = [
        each for value in frame.f_locals.values() for each in (value if type(value) is tuple else [value])
    ]
    return next(
        (number for number, each in pairwise(given) if each is frame.f_back and type(number) is int), None
    )


class Audit:
    """The profiler's hook sees each call before it is made, whether the code spells it out or not."""

    def __init__(self, reach: Reach, searched: set[int], bystanders: Bystanders) -> None:
        self.reach, self.searched, self.bystanders = reach, searched, bystanders
        self.paused = True
        self.asked_pytorch = (
            False  # The step has read a switch of PyTorch's that may be set otherwise next time.
        )
        self.on_custom_function: Callable[[FrameType, bool, Any], None] = lambda *_: None

    def call(self, function: Callable[[Any], Result], argument: Any) -> Result:
        """The collector is held back, as it would run other objects' finalisers in the middle of the step."""
        other: Any = sys.getprofile()
        collecting, self.paused = gc.isenabled(), False
        try:
            if collecting:
                gc.disable()
            self.bystanders.begin_own()
            sys.setprofile(self._event)
            return function(argument)
        finally:
            self.paused = True
            sys.setprofile(other if callable(other) else None)
            self.bystanders.end_own()
            if other is not None and not callable(other):
                other.enable()  # It is cProfile's.
            if collecting:
                gc.enable()

    def unwatched(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Do work of our own within the step. The user's code must not catch its errors, as other steps differ."""
        before, self.paused = self.paused, True
        if unhooked := _CHEAP_TO_UNHOOK and not before and this_thread.stop is None:
            sys.setprofile(None)
        try:
            with self.bystanders.aside():
                return function(*arguments)
        except Exception as error:
            raise failure(error) from error
        finally:
            if unhooked:
                sys.setprofile(self._event)
            self.paused = before

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self.paused or event == "c_return":
            return
        if event == "c_call":
            module = frame.f_globals.get("__name__", "")
            trusted = is_trusted(module)
            # PyTorch's own clearing up, once the step has been stopped, must not be cut short.
            exempt = trusted and (this_thread.stop is not None or module.startswith("backthrough."))
            if not exempt and not is_pure(argument, trusted):
                name = argument.__qualname__
                raise Refusal(f"calls {name}, which must happen at every step", _BEFORE_THE_LOOP)
            self.asked_pytorch |= _reads_a_switch(argument)
        elif frame.f_code is _APPLY:
            if event in ("call", "return"):
                self.paused = True
                with self.bystanders.aside():
                    self.on_custom_function(frame, event == "return", argument)
                self.paused = False
        elif event == "call" and id(frame.f_code) not in self.reach.library_code:
            if is_trusted(module := frame.f_globals.get("__name__", "")):
                self.reach.learn_of_library(frame.f_code, module)
            else:
                self._admit(frame)

    def _admit(self, frame: FrameType) -> None:
        code = frame.f_code
        module = frame.f_globals.get("__name__", "")
        if not self.reach.knows(code, frame.f_globals):
            if module == "torch.utils.hooks":
                raise Refusal("has hooks for gradients, which must run at every step", "Remove the hooks.")
            if (number := _signal_for(frame)) is None:
                with self.bystanders.aside():
                    self.reach.learn(code, frame.f_globals)
            else:
                this_thread.signals.append(number)
            raise Again
        # The search did not come this way, as it does not to an object that was patched into PyTorch.
        if id(code) not in self.searched and (
            set(code.co_freevars) - {"__class__"} or not is_library(module)
        ):
            raise Refusal(f"calls {code.co_qualname}, whose variables cannot be checked")
        if id(code) in self.reach.tells_stand_ins and not code.co_name.startswith("<step"):
            for value in frame.f_locals.values():
                if type(value) is Varying:
                    raise Refusal(
                        f"hands the number {real(value)} to {code.co_qualname}, which asks what it is"
                    )


def _reads_a_switch(function: Any) -> bool:
    """A question about a tensor is no switch, and goes to the tape."""
    name = function.__name__
    return (
        name.startswith(_QUESTIONS)
        and not isinstance(function.__self__, _OWNERS)
        and not function.__qualname__.startswith("_VariableFunctionsClass.")
        and not _SETTLED.search(name)
    )


def is_pure(function: Any, by_pytorch: bool = False) -> bool:
    owner, name = function.__self__, function.__name__
    if name in _IMPURE or (name == "id" and not by_pytorch):
        return False
    if isinstance(owner, _OWNERS) or name in _OF_ANY_OBJECT:
        return True
    if isinstance(owner, type):
        return name in ("apply", "fromkeys")
    if function.__qualname__.startswith("_VariableFunctionsClass."):
        return True
    module = owner.__name__ if isinstance(owner, ModuleType) else function.__module__ or ""
    if module.startswith("numpy"):
        return not module.startswith("numpy.random")
    return module in _PURE_MODULES or (module.startswith("torch._C") and name.startswith(_QUESTIONS))
