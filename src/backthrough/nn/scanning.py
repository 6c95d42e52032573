"""`scan` runs any step along time, on the kernels where they serve and as a plain loop otherwise."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import repeat
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from backthrough.engine.autograd import outside_dynamo, run_fused
from backthrough.engine.backend import backend_for, floating_point, why_not_fused
from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.layout import Layout
from backthrough.engine.plans import History, Plan, history_of, refusal, warn_of_loop
from backthrough.engine.reference import reference, unroll, without_padding
from backthrough.engine.tracing.calls import Recording, Varies
from backthrough.engine.tracing.integers import require_exact
from backthrough.engine.tracing.record import StandIn
from backthrough.engine.tracing.trace import Scripts, lower_batch, lower_freely, record_step
from backthrough.engine.trial.sequences import Arguments, Launch, Loop
from backthrough.engine.watching import FlatScan, Watcher, watcher
from backthrough.errors import InputError
from backthrough.nn.nested import filled, leaves
from backthrough.nn.stack import Lengths, as_lengths

ScanStep = Callable[[Any, Any], tuple[Any, Any]]
FlatStep = Callable[..., Sequence[Tensor]]  # It takes (*xs, *states), and returns (*new states, *ys).


def scan(
    step: ScanStep, state: Any, xs: Any, reverse: bool = False, lengths: Lengths | None = None
) -> tuple[Any, Any]:
    """Run `state, y = step(state, x)` along the first axis of `xs`. Return the last state and the stacked `y`.

    Args:
        step: any function or module. Whatever it closes over gets gradients.
        state: a tensor, or a tuple or dict of them. So are `xs` and `y`.
        xs: the inputs, with time as their first axis; or a count of steps, and then `x` is None.
        reverse: whether to start from the end. The `y` stay in the order of time.
        lengths: each sequence's number of steps. The state, `x` and `y` must then have the batch as their first
            axis. Past its length a sequence's state stands still, its `x` is not read and its `y` is zero.
    """
    loop = _Loop(step, state, xs, reverse, lengths)
    if (follow := watcher()) is not None and (followed := loop.run_watched(follow)):
        return followed
    if cause := why_not_fused([], func=True):
        warn_of_loop(step, cause)
        return loop.run_plain()
    return loop.run_fused() or loop.run_plain()


class _Loop:
    def __init__(self, step: ScanStep, state: Any, xs: Any, reverse: bool, lengths: Lengths | None) -> None:
        self.step, self.state, self.reverse = step, state, bool(reverse)
        self.states = leaves(state, state)
        self.xs_form = None if isinstance(xs, Integral) else xs
        self.xs = leaves(self.xs_form, self.xs_form)
        if not all(isinstance(x, Tensor) and x.dim() for x in self.xs):
            raise InputError("xs must hold tensors whose first axis is time, or be a count of steps.")
        counts = {int(xs)} if isinstance(xs, Integral) else {x.shape[0] for x in self.xs}
        if len(counts) != 1 or min(counts) < 0:
            raise InputError(
                f"xs must give one number of steps, by its first axis or as a count, not {sorted(counts)}."
            )
        self.steps, self.y_forms = counts.pop(), list[Any]()
        self.lengths = None if lengths is None else as_lengths(lengths)
        if self.lengths is not None:
            Layout.padded(self.steps, self.lengths.numel(), self.lengths)
            self._check_batch("state", self.states)
            self._check_batch("x", self.xs, axis=1)

    def run_plain(self) -> tuple[Any, Any]:
        if self.lengths is not None:
            ys, last = unroll(self._flat_step, self.xs, self.states, self.lengths, self.reverse, self.steps)
            return self._nested(last, ys)

        # With nothing to hold still, the state may be anything, and may change its form from step to step.
        def step(xs: Sequence[Tensor], states: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
            state, ys = self._advance(states[0], xs)
            return [state], ys

        ys, (state,) = unroll(step, self.xs, [self.state], None, self.reverse, self.steps, self.step)
        return state, filled(self.y_forms[0], iter(ys))

    def run_watched(self, follow: Watcher) -> tuple[Any, Any] | None:
        keys = self.state if isinstance(self.state, Mapping) else getattr(self.state, "_fields", ())
        names = list(map(str, keys)) if len(keys) == len(self.states) else []
        step = partial(self._flat_step, error=Unsupported)
        found = follow(FlatScan(step, self.states, names, self.xs, self.steps, self.reverse, self.lengths))
        return found and self._nested(*found)

    @outside_dynamo
    def run_fused(self) -> tuple[Any, Any] | None:
        try:
            return self._try_fused() if self.steps else None
        except Unsupported as cause:
            refusal(self.step, cause)
            self.y_forms.clear()
            return None

    def _try_fused(self) -> tuple[Any, Any] | None:
        xs, states, count = self.xs, self.states, len(self.xs)
        if not states or not all(isinstance(state, Tensor) for state in states):
            raise Unsupported("has a state that is not made of tensors")
        if not all(tensor.numel() for tensor in (*xs, *states)):
            return None

        def function(*given: Tensor) -> list[Tensor]:
            with reference():  # A layer or a scan within the step is recorded call by call, as part of it.
                new, ys = self._flat_step(given[:count], given[count:], Unsupported)
            return [*new, *ys]

        history, tensors = history_of(self.step), list[Tensor]()
        given = Arguments(xs, (), states, tensors)
        recording = record_scan(function, self.step, given, tensors, history.scripts)
        found, _ = run_scan(function, recording, history, given, self.steps, self.reverse, self.lengths)
        return self._nested(found[-len(states) :], found[: -len(states)])

    def _nested(self, states: Sequence[Tensor], ys: Sequence[Tensor]) -> tuple[Any, Any]:
        return filled(self.state, iter(states)), filled(self.y_forms[0], iter(ys))

    def _advance(self, state: Any, xs: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
        returned = self.step(state, filled(self.xs_form, iter(xs)))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise InputError("The step must return a pair: (state, y). Its y may be None.")
        state, y = returned
        if not self.y_forms:
            self.y_forms.append(filled(y, repeat(...)))
        try:
            ys = leaves(y, self.y_forms[0])
        except ValueError:
            raise InputError("The step must return a y of the same form at every step.") from None
        return state, [each if isinstance(each, Tensor) else torch.tensor(each) for each in ys]

    def _flat_step(
        self, xs: Sequence[Tensor], states: Sequence[Tensor], error: type[Exception] = InputError
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Take a step whose state must keep its form."""
        state, ys = self._advance(filled(self.state, iter(states)), xs)
        try:
            new = leaves(state, self.state)
        except ValueError:
            new = []
        before, after = (
            [(getattr(s, "shape", None), getattr(s, "dtype", None)) for s in each] for each in (states, new)
        )
        if before != after:
            changes = "changes the form, shape or type of its state"
            raise error(
                changes if error is Unsupported else f"The step {changes}, and so cannot take lengths."
            )
        if self.lengths is not None:
            self._check_batch("y", ys)
        return new, ys

    def _check_batch(self, name: str, tensors: Sequence[Any], axis: int = 0) -> None:
        assert self.lengths is not None
        for shape in (tuple(getattr(tensor, "shape", ()))[axis:] for tensor in tensors):
            if shape[:1] != (len(self.lengths),):
                raise InputError(
                    f"With {len(self.lengths)} lengths, each tensor of the step's {name} needs a first axis of that "
                    f"size, but one has the shape {shape}."
                )


def record_scan(
    step: FlatStep, owner: object, given: Arguments, tensors: list[Tensor], scripts: Scripts | None = None
) -> Recording:
    """Record a step, which runs the code of `owner`. Whatever else it reads is added to `tensors`."""
    xs, states, device = given.xs, given.states, given.states[0].device
    _check_served(
        [*floating_point(xs), *floating_point(states)]
        or [torch.empty(0, dtype=torch.float32, device=states[0].device)]
    )
    if any(tensor.device != device for tensor in (*xs, *states)):
        raise Unsupported("has inputs and states on two devices")
    rows = [StandIn(x.shape[1:], x.dtype, Varies.WITH_TIME) for x in xs]
    rows += [StandIn(state.shape, state.dtype, Varies.WITH_STATE) for state in states]
    recording = record_step(step, owner, rows, tensors, device, scripts, closed=False)
    _check_served(floating_point(tensors))
    return recording


def run_scan(
    step: FlatStep,
    recording: Recording,
    history: History,
    given: Arguments,
    steps: int,
    reverse: bool = False,
    lengths: Tensor | None = None,
) -> tuple[list[Tensor], Plan]:
    """Return (*ys, *last states) from the kernels, and their plan. Raises `Unsupported` if there are none."""
    inputs, states, device = len(given.xs), len(given.states), given.states[0].device
    backend = backend_for(device.type)
    assert not isinstance(backend, str)
    if lengths is None:
        lower = partial(lower_freely, recording, inputs, states)
    else:
        lower = partial(lower_batch, recording, (inputs, 0, states), len(lengths), checks=True)
    plan = history.plan(
        (recording.key, lengths is None),
        lambda: (*lower(), recording),
        partial(backend.along_time, device=device),
    )
    layout = Layout.padded(steps, plan.prologue.sequences, lengths)._replace(reverse=reverse)
    fused = partial(_run_plan, plan)
    plan.prove(layout, given, lambda: Loop(step, fused, given.tensors))
    return fused(layout, given), plan


def _run_plan(plan: Plan, layout: Layout, given: Arguments, launch: Launch = run_fused) -> list[Tensor]:
    """Return (*ys, *last states), in the shapes that the step gives them."""
    prologue, xs = plan.prologue, given.xs
    if prologue.works_on_inputs and (lengths := layout.lengths_in_order()) is not None:
        xs = without_padding(xs, lengths)
    if layout.lengths is not None and not layout.lengths.all():
        # An empty sequence's state passes through the kernels, but no step checks it.
        for state in given.states:
            require_exact(state, prologue.dtype)
    device = given.states[0].device
    with prologue.undoing_noise(device):
        inputs, constants, weights = prologue.arguments(
            given.tensors, xs, layout.steps, layout.reverse, device
        )
        first = [
            port.rows(state, layout.batch, prologue.dtype)
            for port, state in zip(prologue.states, given.states, strict=True)
        ]
        results = launch(plan.kernels, layout, [*inputs, *constants, *first, *weights])
        return prologue.finished(results, given.tensors)


def _check_served(tensors: Sequence[Tensor]) -> None:
    if cause := why_not_fused(tensors, gpu=True, func=True):
        raise Unsupported(f"cannot be compiled: {cause}")
