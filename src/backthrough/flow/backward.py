"""Backpropagation through a whole model, with a separate scale for every step of every sequence."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from backthrough.errors import InputError
from backthrough.flow.calls import Call, Scan, precise
from backthrough.flow.loops import joined
from backthrough.flow.relevance import read_entries, written_entries
from backthrough.flow.replay import Trajectory, from_the_end, live_steps
from backthrough.flow.scaled import BAND, Scaled
from backthrough.flow.scans import closed_up
from backthrough.flow.wiring import Wiring

# The gradient at a call's (T, B, H·directions) output and at its (cells, B, D) last state.
Arriving = tuple[Scaled, Scaled]


@dataclass(frozen=True)
class Course:
    """One cell's way through a whole passage, and the gradient along it."""

    trajectory: Trajectory | Scan
    counted: Tensor  # (D,): the entries of the state that are both written and read
    sizes: dict[str, Tensor]  # `loss` and `input`, (lag, B) in log10; empty if the loss does not depend on it


@dataclass(frozen=True)
class Gradients:
    """What reaches the states and inputs of a model's recurrent layers."""

    source: str  # what was differentiated, in words
    courses: dict[str, list[Course]]  # by passage
    at_input: Scaled  # (lag, B, I) at the first passage's input, over all its directions
    live: Tensor  # (lag, B)

    def by_input(self, features: list[int]) -> Tensor:
        """(lag, B): log10 of the gradient's size at some of the first layer's input features."""
        return self.at_input.entries(features).norm().masked_fill(~self.live, torch.nan)


class _Tally:
    """Gathers a `Course` call by call, from the last to the first."""

    def __init__(self, trajectory: Trajectory) -> None:
        self.trajectory, self.written = trajectory, written_entries(trajectory)
        self.touched = torch.zeros_like(self.written)
        self.sizes: dict[str, list[Tensor]] = {"loss": [], "input": []}

    def finish(self, reached: bool) -> Course:
        counted = self.written & read_entries(self.trajectory, self.touched)
        sizes = {measure: torch.cat(parts) for measure, parts in self.sizes.items()} if reached else {}
        return Course(self.trajectory, counted if counted.any() else ~counted, sizes)


def _scan_course(scan: Scan, at_cuts: list[Arriving], reached: bool) -> tuple[Course, tuple[Scaled, Tensor]]:
    """From the gradients at a scan's cuts, last first, make its course and the gradient at its inputs by lag."""
    lags, live = closed_up(scan.live.flip(0))
    written, touched, at_states = scan.written, torch.zeros(scan.width, dtype=torch.bool), []
    for _, at_state in at_cuts[:-1]:
        touched |= at_state.unit[0].ne(0).any(0)
        at_states.append(at_state.entries(written).norm())
    at_x = Scaled.end_to_end([at_x for at_x, _ in at_cuts[1:]])[lags]
    sizes = {"loss": torch.cat(at_states)[lags]} | ({"input": at_x.norm()} if scan.has_input else {})
    sizes = {measure: size.masked_fill(~live, torch.nan) for measure, size in sizes.items() if reached}
    return Course(scan, written & touched if (written & touched).any() else written, sizes), (at_x, live)


def backpropagate(
    output: Any, loss: Callable[[Any], Tensor] | None, wiring: Wiring, replays: list[list[Trajectory]]
) -> Gradients:
    """Follow the gradient of `loss(output)`, or else of the last output, back through every call."""
    source, objective = _objective(output, loss, wiring)
    arriving = _pull(objective, None, 0.0, wiring)
    if not arriving:
        raise InputError(
            "The loss does not depend on any recurrent layer. Is the output detached on the way?"
        )
    names = {index: passage.name for passage in wiring.passages for index in passage.calls}
    tallies = {
        passage.name: [
            _Tally(joined(parts)) for parts in zip(*(replays[i] for i in passage.calls), strict=True)
        ]
        for passage in wiring.passages
    }
    reached, at_inputs = set(), []
    at_cuts: dict[Scan, list[Arriving]] = {}
    for index, call in reversed(list(enumerate(wiring.calls))):
        if index in arriving:
            reached.add(names[index])
        else:
            arriving[index] = Scaled.of(0 * precise(call.output)), Scaled.of(0 * precise(call.final))
        if call.scan is None:
            at_x, at_initial = _through_call(call, replays[index], arriving.pop(index), tallies[names[index]])
        else:
            at_x, at_initial = arriving.pop(index)
            at_cuts.setdefault(call.scan, []).append((at_x, at_initial))
        if names[index] == names[0] and call.scan is None:
            shape = len(call.x), call.lengths
            at_inputs.append((at_x[from_the_end(*shape)], live_steps(*shape)))
        # In float32, the gradient of a scan's constants would round that of its other entries away.
        masks = (call.scan.written, ~call.scan.written) if call.scan else ()
        at_states = [at_initial.only(mask) for mask in masks] or [at_initial]
        for tensor, gradient in ((call.x, at_x), *((call.initial, part) for part in at_states)):
            for values, log10 in gradient.bands(BAND) if wiring.sources(tensor) else ():
                for earlier, (a, b) in _pull(tensor, values.to(tensor), log10, wiring).items():
                    before = arriving.get(earlier)
                    arriving[earlier] = (a, b) if before is None else (before[0] + a, before[1] + b)
    courses = {name: [tally.finish(name in reached) for tally in own] for name, own in tallies.items()}
    for scan, gradients in at_cuts.items():
        course, at_input = _scan_course(scan, gradients, scan.name in reached)
        courses[scan.name] = [course]
        if scan.name == names[0]:
            at_inputs = [at_input]
    by_lag, live = zip(*at_inputs, strict=True)
    return Gradients(source, courses, Scaled.end_to_end(by_lag), torch.cat(live))


def _objective(output: Any, loss: Callable[[Any], Tensor] | None, wiring: Wiring) -> tuple[str, Tensor]:
    if loss is not None:
        value = loss(output)
        if not isinstance(value, Tensor):
            raise InputError(f"`loss` must return a tensor, not {type(value).__name__}.")
        return "the loss", value.sum()
    last, passage = wiring.calls[-1], max(wiring.passages, key=lambda passage: passage.calls[-1])
    steps, batch = sum(len(wiring.calls[index].x) for index in passage.calls), last.x.shape[1]
    if last.scan is not None:
        steps = len(last.scan.live)
    no_time_axis = isinstance(output, Tensor) and output.shape[:1] in ((), (batch,))
    if no_time_axis and output.requires_grad and steps not in output.shape[1:]:
        if _has_constant_sum(output):
            return "the model's largest output", output.amax(-1).sum()
        return "the model's output", output.sum()
    if last.scan is not None:
        return "the scan's last state", last.final.sum()
    return "the layer's last output", last.final[-last.directions :, :, : last.cells[-1].state_sizes[0]].sum()


def _has_constant_sum(output: Tensor) -> bool:
    """Probabilities add up to 1 and normalised values to 0. The gradient of either sum is only rounding."""
    if output.dim() < 2 or output.shape[-1] < 2:
        return False
    rounding = 16 * torch.finfo(output.dtype).eps * output.abs().sum(-1)
    return any(((output.sum(-1) - total).abs() < rounding).all() for total in (0, 1))


def _pull(tensor: Tensor, gradient: Tensor | None, log10: float, wiring: Wiring) -> dict[int, Arriving]:
    """Take `gradient · 10^log10` from a tensor of the model back to the calls that feed it directly."""
    sources = {index: wiring.calls[index] for index in wiring.sources(tensor)}
    if not sources:
        return {}
    leaves = [leaf for call in sources.values() for leaf in (call.output, call.final)]
    found = map(
        precise, torch.autograd.grad(tensor, leaves, gradient, retain_graph=True, materialize_grads=True)
    )
    arriving = {}
    for index, call in sources.items():
        output, state = next(found), next(found)
        output = torch.where(live_steps(len(output), call.lengths)[..., None], output, 0)
        if not (output.isfinite().all() and state.isfinite().all()):
            raise InputError("The gradient is not finite even before it enters the recurrent layers.")
        arriving[index] = Scaled.of(output, log10), Scaled.of(state, log10)
    return arriving


def _through_call(
    call: Call, trajectories: list[Trajectory], arriving: Arriving, tallies: list[_Tally]
) -> Arriving:
    """Return the gradient at a call's input and initial state."""
    from_above, at_final = arriving
    at_initial = {}
    for level in reversed(range(0, len(trajectories), call.directions)):
        to_below = []
        for direction, trajectory in enumerate(trajectories[level : level + call.directions]):
            index, width, live = level + direction, trajectory.cell.state_sizes[0], trajectory.live
            own = from_above.entries(slice(direction * width, (direction + 1) * width))[trajectory.order]
            at_x, at_initial[index] = _through_time(
                trajectory, own.where(live), at_final[index], tallies[index]
            )
            to_below.append(at_x[trajectory.order].where(live))
        from_above = sum(to_below[1:], to_below[0])
    return from_above, Scaled.stack([at_initial[index] for index in range(len(trajectories))])


def _through_time(
    trajectory: Trajectory, at_output: Scaled, gradient: Scaled, tally: _Tally
) -> tuple[Scaled, Scaled]:
    """Run BPTT from the last state's `gradient`, and return what reaches each input and the initial state.

    What has reached an entry that no input writes travels apart, or its size would round all the rest away.
    """
    width, live = at_output.unit.shape[-1], trajectory.live
    read = at_output.log10.isfinite().any(1).tolist()
    kept = tally.written | (torch.arange(trajectory.width) < width)
    whole, apart = bool(kept.all()), Scaled.of(0 * gradient.unit)
    sizes, at_inputs = [], []
    for t in reversed(range(len(live))):
        if read[t]:
            gradient += Scaled(pad(at_output.unit[t], (0, trajectory.width - width)), at_output.log10[t])
        if not whole:
            gradient, apart = (gradient.only(mask) + apart.only(mask) for mask in (kept, ~kept))
        tally.touched |= gradient.unit.ne(0).any(0)
        sizes.append(gradient.norm())
        at_x, gradient = _step_back(trajectory, t, live[t], gradient)
        if not whole:
            also_at_x, apart = _step_back(trajectory, t, live[t], apart)
            at_x += also_at_x
        at_inputs.append(at_x)
    at_x, lags = Scaled.stack(at_inputs[::-1]), from_the_end(len(live), trajectory.lengths)
    for measure, size in ("loss", torch.stack(sizes[::-1])), ("input", at_x.norm()):
        tally.sizes[measure].append(size[lags].masked_fill(~live, torch.nan))
    return at_x, gradient + apart


def _step_back(trajectory: Trajectory, t: int, live: Tensor, gradient: Scaled) -> tuple[Scaled, Scaled]:
    x, state = (rows[t].clone().requires_grad_() for rows in (trajectory.x, trajectory.states))
    new = trajectory.step(x, trajectory.cleared(t, state))
    at_x, at_state = torch.autograd.grad(new, (x, state), gradient.unit, materialize_grads=True)
    return Scaled.of(at_x, gradient.log10), Scaled.of(at_state, gradient.log10).where(live, gradient)
