"""Find the kernels that compute what a module's step would compute just now.

No inspection of attributes can see all that Python code reads, so a user's step is run on every call, and
its plan is looked up by its recording. A built-in cell reads only its own attributes, which then serve instead.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from backthrough.cells import Cell
from backthrough.engine import places, torch_private
from backthrough.engine.backend import Backend, FailedTrial, Kernels, backend_for, why_not_fused
from backthrough.engine.ir.graph import Program, Unsupported
from backthrough.engine.layout import Layout
from backthrough.engine.precision import autocast_type
from backthrough.engine.reference import why_reference
from backthrough.engine.tracing.calls import Recording
from backthrough.engine.tracing.prologue import Prologue
from backthrough.engine.tracing.side_effects import HOOKED
from backthrough.engine.tracing.trace import STAND_IN_BATCH, Scripts, Step, trace
from backthrough.engine.trial.judging import Case
from backthrough.engine.trial.outcomes import Trial
from backthrough.engine.trial.sequences import Arguments, Loop, case_along_time

MAX_PROGRAMS = 16  # for one module, as each takes about a second to compile
MAX_PLANS = 256  # for one module; each size of batch has its own, and the oldest is dropped

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_BUILT_IN = ("backthrough.cells.", "torch.nn.modules.linear", "torch.nn.modules.module")
_PLAIN = frozenset({bool, int, float, str, type(None)})
_CPU = torch.device("cpu")
_lock = threading.RLock()


class Plan(NamedTuple):
    kernels: Kernels[Any]
    prologue: Prologue
    trial: Trial

    def describe(self, otherwise: str = "Reference loop") -> str:
        failure = self.trial.failure
        return f"{otherwise}: the step {failure}." if failure else self.kernels.describe()

    def prove(self, layout: Layout, given: Arguments, loop: Callable[[], Loop]) -> None:
        """Raise `Unsupported` unless the kernels pass their trial for such a call along time."""
        if not self.prologue.can_be_transformed and torch_private.transforms_are_active():
            raise Unsupported("draws noise or checks its data, which is not compiled under torch.func")
        if not layout.rows:
            return

        def case() -> Case:
            return case_along_time(self.kernels, loop(), layout, given, self.prologue.epilogue is not None)

        # A single sequence cannot show that rows are mixed up, so the first batch of several is tried anew.
        kind, (xs, constants, states, tensors) = (layout.lengths is None, layout.batch > 1), given
        try:
            self.trial.require(kind, [*xs, *constants, *states, *tensors], case)
        except Unsupported as cause:
            steps = self.kernels.rehearsal(layout, torch.is_grad_enabled()).steps
            if isinstance(cause, FailedTrial) or steps <= layout.steps:
                raise
            # A counter may run off its table only there, and the user should not look for that in the call.
            raise type(cause)(f"{cause} in a trial of {steps} steps, more than the call has") from cause


class Survey(NamedTuple):
    """`built_in` holds all that a built-in cell's step depends on. Any other module has None there."""

    tensors: list[Tensor]
    hooked: bool
    built_in: tuple[Any, ...] | None


class History:
    """A history holds the plans of one module or function, and what its user has been told."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, Plan | Unsupported] = {}
        self._programs: defaultdict[Hashable, set[str]] = defaultdict(set)
        self.warned: set[Hashable] = set()
        self.scripts: Scripts = {}

    def plan(
        self,
        key: Hashable,
        lower: Callable[[], tuple[Program, Prologue, Recording]],
        make_kernels: Callable[[Program], Kernels[Any]],
    ) -> Plan:
        """Return the plan for this key, or raise `Unsupported`."""
        if (plan := self._plans.get(key)) is None:
            try:
                program, prologue, recording = lower()
                alike, text = self._programs[program.signature, program.weight_shapes], program.text()
                if text not in alike and len(alike) >= MAX_PROGRAMS:
                    raise Unsupported("reads Python values that keep changing; make them buffers or tensors")
                alike.add(text)
                with torch_private.outside_transforms():
                    kernels = make_kernels(program)
                plan = Plan(kernels, prologue, Trial(kernels, recording))
            except Unsupported as cause:
                # A copy has no traceback, and so keeps no tensor alive.
                plan = FailedTrial(*cause.args) if isinstance(cause, FailedTrial) else Unsupported(str(cause))
            with _lock:
                self._plans[key] = plan
                if len(self._plans) > MAX_PLANS:
                    del self._plans[next(iter(self._plans))]
        if isinstance(plan, Unsupported):
            raise type(plan)(*plan.args)
        return plan


_histories: WeakKeyDictionary[object, History] = WeakKeyDictionary()


def history_of(step: object) -> History:
    owner = _identity(step)[0]
    return _histories.get(owner) or _histories.setdefault(owner, History())


def _identity(step: Any) -> tuple[object, str]:
    """Find what stays the same from call to call, as a closure is made anew each time, and a name for it."""
    if isinstance(step, nn.Module):
        return step, f"the step of {type(step).__name__}"
    if isinstance(step, partial | MethodType):
        return _identity(step.func if isinstance(step, partial) else step.__func__)
    if isinstance(step, FunctionType):
        return step.__code__, f"the step `{step.__name__}`"
    return type(step), f"the step of {type(step).__name__}"


def refusal(step: object, cause: Unsupported, warn: bool = True) -> str:
    """Say why a step runs on the reference loop, and where. Each step gives each reason once as a warning."""
    reason, written = f"{_identity(step)[1]} {cause}", places.definition(step)
    place, warned = places.raised_at(cause) or written, history_of(step).warned
    # Steps under one decorator share its code, and so their history.
    key = reason, *(each and each[:2] for each in (written, place))
    if (warn or isinstance(cause, FailedTrial)) and key not in warned:
        warned.add(key)
        places.warn(f"Running on the reference loop, as {reason}.", place)
    return f"{reason} ({place})" if place else reason


def warn_of_loop(step: object, cause: str | None = None) -> None:
    """Warn of this cause, or of a mode such as autocast, unless the reference loop was asked for."""
    if torch.compiler.is_compiling() or why_reference() or torch_private.MISSING:
        return
    if cause := cause or why_not_fused([], narrow=False):
        refusal(step, Unsupported(f"cannot be compiled: {cause}"))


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
            if isinstance(value, Tensor):
                tensors.append(value)
                values.append((value.shape, value.dtype))
            elif isinstance(value, nn.Module):
                marks: tuple[Any, ...] = (kind.gate, kind.candidate) if isinstance(value, Cell) else ()
                marks += (kind.message,) if hasattr(kind, "message") else ()
                methods = kind.__module__, kind.__call__, kind.forward, *marks
                values.append(methods)
                built_in = built_in and _is_built_in(*methods)
                hooked = hooked or torch_private.has_hooks(value)
                own = vars(value)
                found += [own[name] for name in own.keys() - _BOOKKEEPING]
                for store in torch_private.stores(value):
                    found += store.values()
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
    device: torch.device = _CPU,
    dtype: torch.dtype | None = None,
    batch: int | None = None,
    warn: bool = True,
) -> Plan | str:
    """Return the plan for this use of the module, or why it has none. Each reason is given once as a warning.

    A user's step is recorded on `batch` rows, since it may ask how many there are. Without that number, the plan
    serves any. Its arguments are of the type `dtype`, or else of that of the module's weights.
    """
    if isinstance(backend := backend_for(device.type), str):
        return backend
    history = history_of(module)
    dtype = dtype or next((t.dtype for t in found.tensors if t.is_floating_point()), torch.float32)
    try:
        if found.hooked:
            raise Unsupported(HOOKED)
        step = describe()._replace(dtype=dtype) if found.built_in is None else None
        recording = step and step.record(found.tensors, batch or STAND_IN_BATCH, device, history.scripts)

        def lower() -> tuple[Program, Prologue, Recording]:
            if step and recording and batch is not None:
                return *step.lower(recording), recording
            own = step or describe()._replace(dtype=dtype)
            first = recording or own.record(found.tensors, STAND_IN_BATCH, device)
            return *trace(own, found.tensors, first, device), first

        key = (
            use,
            device,
            dtype,
            autocast_type(),
            (recording.key, batch is None) if recording else found.built_in,
        )
        return history.plan(key, lower, partial(make_kernels, backend))
    except Unsupported as cause:
        return refusal(module, cause, warn)
