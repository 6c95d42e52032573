"""Find the kernels that compute what a module's step would compute just now.

No inspection of attributes can see all that Python code reads, so a user's step is recorded on every call, and
its plan is looked up by the recording. A built-in cell reads only its own attributes, which then serve instead.
"""

import threading
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from backthrough.cells import Cell
from backthrough.engine import torch_private
from backthrough.engine.backend import Backend, Kernels, backend_for
from backthrough.engine.ir.graph import Program, Unsupported
from backthrough.engine.tracing.trace import STAND_IN_BATCH, Prologue, Step, record_step, trace

MAX_PROGRAMS = 16  # for one module, as each takes about a second to compile
MAX_PLANS = 256  # for one module; each size of batch has its own, and the oldest is dropped

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_BUILT_IN = ("backthrough.cells.", "torch.nn.modules.linear", "torch.nn.modules.module")
_PLAIN = (bool, int, float, str, type(None))
_lock = threading.RLock()


class Plan(NamedTuple):
    kernels: Kernels[Any]
    prologue: Prologue


class Survey(NamedTuple):
    """`built_in` holds all that a built-in cell's step depends on. Any other module has None there."""

    tensors: list[Tensor]
    hooked: bool
    built_in: tuple[Any, ...] | None


@dataclass
class _History:
    plans: dict[Hashable, Plan | str] = field(default_factory=dict)  # or why there is none
    programs: set[str] = field(default_factory=set)
    warned: set[str] = field(default_factory=set)


_histories: WeakKeyDictionary[nn.Module, _History] = WeakKeyDictionary()


def survey(module: nn.Module) -> Survey:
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
                marks = (kind.gate, kind.candidate) if isinstance(value, Cell) else ()
                methods = kind.__module__, kind.__call__, kind.forward, *marks
                values.append(methods)
                built_in = built_in and _is_built_in(*methods)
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
    return Survey(tensors, hooked, tuple(values) if built_in else None)


@cache
def _is_built_in(module: str, *methods: Any) -> bool:
    # A wrapper can copy a function's `__module__`, but not its globals.
    homes = (getattr(method, "__globals__", {}).get("__name__", "") for method in methods)
    return all(home.startswith(_BUILT_IN) for home in (module, *homes))


def plan_for(
    module: nn.Module,
    found: Survey,
    use: Hashable,
    describe: Callable[[], Step],
    make_kernels: Callable[[Backend, Program], Kernels[Any]],
    *,
    device: str = "cpu",
    batch: int = 0,
    warn: bool = True,
) -> Plan | str:
    """Return the plan for this use of the module, or why it has none. Each reason is given once as a warning.

    A user's step is recorded on `batch` rows, since it may ask how many there are.
    """
    if isinstance(backend := backend_for(device), str):
        return backend
    history = _histories.get(module) or _histories.setdefault(module, _History())
    key, recording = None, None
    try:
        if found.hooked:
            raise Unsupported("has hooks on its modules, which must run at every step")
        if found.built_in is None:
            recording = record_step(describe(), found.tensors, batch or STAND_IN_BATCH)
        key = use, device, recording.key if recording else found.built_in
        plan = history.plans.get(key)
        if isinstance(plan, Plan):
            return plan
        if plan is None:
            program, prologue = trace(describe(), found.tensors, recording)
            if len(programs := history.programs | {program.text()}) > MAX_PROGRAMS:
                raise Unsupported("reads Python values that keep changing; make them buffers")
            history.programs = programs
            plan = Plan(make_kernels(backend, program), prologue)
    except Unsupported as cause:
        plan = f"the step of {type(module).__name__} {cause}"
    with _lock:
        if key:
            history.plans[key] = plan
        if len(history.plans) > MAX_PLANS:
            del history.plans[next(iter(history.plans))]
    if warn and isinstance(plan, str) and plan not in history.warned:
        history.warned.add(plan)
        warnings.warn(f"Running on the reference loop, as {plan}.", stacklevel=2)
    return plan
