"""Find the kernels that compute what a module's step would compute just now.

No inspection of attributes can see all that Python code reads, so a user's step is recorded on every call, and
its plan is looked up by the recording. A built-in cell reads only its own attributes, which then serve instead.
"""

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from backthrough.engine import torch_private
from backthrough.engine.codegen.target import Target, host
from backthrough.engine.graph import Program, Unsupported
from backthrough.engine.record import Recording
from backthrough.engine.trace import STAND_IN_BATCH, Prologue, Step, record_step, trace

MAX_PROGRAMS = 16  # for one module, as each takes about a second to compile
MAX_PLANS = 256  # for one module; each size of batch has its own, and the oldest is dropped

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_BUILT_IN = ("backthrough.cells.", "torch.nn.modules.linear", "torch.nn.modules.module")
_PLAIN = (bool, int, float, str, type(None))
_lock = threading.RLock()

K = TypeVar("K")


@dataclass(frozen=True)
class Plan(Generic[K]):
    kernels: K
    prologue: Prologue


class Facts(NamedTuple):
    """`values` holds all that a built-in cell's step depends on. Any other module has None."""

    hooked: bool
    values: tuple[Any, ...] | None


@dataclass
class _History:
    plans: dict[Hashable, Plan[Any] | str] = field(default_factory=dict)  # or why there is none
    programs: set[str] = field(default_factory=set)
    warned: set[str] = field(default_factory=set)


_histories: WeakKeyDictionary[nn.Module, _History] = WeakKeyDictionary()
_kernels: dict[tuple[Any, str, Target], Any] = {}  # modules with equal programs share their kernels


def inspect(module: nn.Module) -> tuple[list[Tensor], Facts]:
    """Find the module's tensors, and whether it is a built-in cell as it was shipped."""
    tensors: list[Tensor] = []
    values: list[Any] = []
    seen: dict[int, int] = {}
    hooked, built_in = False, True
    found: list[Any] = [module]
    for value in found:
        kind = type(value)
        if kind in _PLAIN:
            values.append(value)
        elif id(value) in seen:
            values.append((seen[id(value)],))
        else:
            seen[id(value)] = len(seen)
            if isinstance(value, nn.Module):
                methods = kind.__call__, kind.forward, getattr(kind, "gate", 0), getattr(kind, "candidate", 0)
                values.append(methods)
                built_in = built_in and kind.__module__.startswith(_BUILT_IN) and _are_built_in(methods)
                hooked = hooked or torch_private.has_hooks(value)
                own = vars(value)
                found += [own[name] for name in own.keys() - _BOOKKEEPING]
                for store in torch_private.stores(value):
                    found += store.values()
            elif isinstance(value, Tensor):
                tensors.append(value)
                values.append((value.shape, value.dtype))
            else:
                built_in = False
                if isinstance(value, (list, tuple, dict)):
                    found += value.values() if isinstance(value, dict) else value
    return tensors, Facts(hooked, tuple(values) if built_in else None)


@cache
def _are_built_in(methods: tuple[Any, ...]) -> bool:
    # A wrapper can copy a function's `__module__`, but not its globals.
    homes = (getattr(method, "__globals__", {}).get("__name__", "") for method in methods if method)
    return all(home.startswith(_BUILT_IN) for home in homes)


def has_hooks(facts: Facts) -> bool:
    return facts.hooked


def plan_for(
    module: nn.Module,
    tensors: Sequence[Tensor],
    facts: Facts,
    use: Hashable,
    driver: Callable[[Program, Target], K],
    describe: Callable[[], Step],
    batch: int = 0,
    warn: bool = True,
) -> Plan[K] | str:
    """The plan for this use of the module, or why it has none. Each reason is given once as a warning.

    `tensors` and `facts` come from `inspect`. A user's step is recorded on `batch` rows, as it may ask their number.
    """
    history = _histories.get(module) or _histories.setdefault(module, _History())
    key, recording = None, None
    try:
        if facts.hooked:
            raise Unsupported("has hooks on its modules, which must run at every step")
        if facts.values is None:
            recording = record_step(describe(), tensors, batch or STAND_IN_BATCH)
        key = use, recording.key if recording else facts.values
        found = history.plans.get(key)
        if found is not None and not isinstance(found, str):
            return found
        found = found or _make_plan(history, driver, describe(), tensors, recording)
    except Unsupported as cause:
        found = f"the step of {type(module).__name__} {cause}"
    with _lock:
        if key:
            history.plans[key] = found
        if len(history.plans) > MAX_PLANS:
            del history.plans[next(iter(history.plans))]
    if warn and isinstance(found, str) and found not in history.warned:
        history.warned.add(found)
        warnings.warn(f"Running on the reference loop, as {found}.", stacklevel=2)
    return found


def _make_plan(
    history: _History,
    driver: Callable[[Program, Target], K],
    step: Step,
    tensors: Sequence[Tensor],
    recording: Recording | None,
) -> Plan[K]:
    program, prologue = trace(step, tensors, recording or record_step(step, tensors, STAND_IN_BATCH))
    text = program.text()
    with _lock:
        if text not in history.programs and len(history.programs) >= MAX_PROGRAMS:
            raise Unsupported("reads Python values that keep changing; make them buffers")
        history.programs.add(text)
        key = (driver, text, host())
        if key not in _kernels:
            _kernels[key] = driver(program, host())
    return Plan(_kernels[key], prologue)
