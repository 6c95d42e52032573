"""Gradient flow around one fit of a comparison, at a small share of the fit's cost."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from backthrough.errors import InputError
from backthrough.flow.backward import Gradients, backpropagate
from backthrough.flow.calls import Call
from backthrough.flow.capture import capture, undisturbed
from backthrough.flow.curves import quartiles
from backthrough.flow.gates import inspect_gates
from backthrough.flow.jacobians import is_exact, jacobian_norms
from backthrough.flow.measure import head_jacobian
from backthrough.flow.replay import replay
from backthrough.flow.wiring import Wiring
from backthrough.nn.inspection import recurrent_layers
from backthrough.training.initialisation import shortfall

WINDOWS = 8  # on which Jacobians are multiplied out; the gradient of the loss uses the whole probe
POINTS = 16  # steps of a curve at which norms are taken
EPOCHS = 4  # measured after the start; closer together early on, when most changes
LAGS = 200  # columns of the heat map

Record = dict[str, Any]
"""What was measured, as JSON values. Tables are dicts of columns, and None stands for log10(0)."""


@dataclass(frozen=True, kw_only=True)
class Probe:
    """Validation cases on which a task's models are examined."""

    inputs: tuple[Any, ...]
    """The arguments of the model, for a few dozen cases."""
    loss: Callable[[Any], Tensor] | None = None
    """The training loss of those cases, from the model's output."""
    input_names: Sequence[str] = ()
    """A name for each feature of the first recurrent layer's input. Features of one name are pooled."""
    step: float = 1
    """The length of a step, in `unit`."""
    unit: str = "steps"


class FlowWatch:
    """Follows the first recurrent layer of a model, in its forward direction, through a fit.

    Each epoch leaves only a copy of the layer's weights and inputs. `finish` measures a few of them.
    """

    def __init__(self, model: nn.Module, probe: Probe) -> None:
        self.model, self.probe = model, probe
        device = next(model.parameters()).device
        self.inputs = [x.to(device) if isinstance(x, Tensor) else x for x in probe.inputs]
        self.history: list[Call] = []
        self.after_epoch()

    def after_epoch(self) -> None:
        with undisturbed(self.model), torch.no_grad():
            self.history.append(capture(self.model, self.inputs)[1][0])

    def finish(self) -> Record:
        """Measure the model as it now is. A fit is not lost if that fails: the record then says why."""
        try:
            with undisturbed(self.model):
                return self._measure()
        except InputError as error:
            return {"failure": str(error)}

    def _measure(self) -> Record:
        probe = self.probe
        output, calls = capture(self.model, self.inputs)
        replays = [replay(call) for call in calls]
        gradients = backpropagate(output, probe.loss, Wiring(calls), replays)
        layer, course = recurrent_layers(self.model)[calls[0].name], gradients.courses[calls[0].name][0]
        entries = course.counted
        first, lengths = replays[0][0], calls[0].lengths
        length = int(lengths[lengths > 0].median())
        long_enough = (lengths >= length).nonzero()[:, 0]
        windows = long_enough[_spread(0, len(long_enough) - 1, WINDOWS)]
        steps = _spread(1, length, POINTS)

        everyone = torch.arange(len(windows))
        trained = first.take(windows, length)
        alone = len(calls) == len(replays[0]) == 1
        head = head_jacobian(self.model, calls[0], [trained], trained) if alone else None
        after = jacobian_norms(trained, steps, counted=entries, head=head)
        inside = inspect_gates(trained, entries)
        if inside.carry is not None:
            after["carry"] = inside.carry[[t - 1 for t in steps]]

        def earlier(epoch: int, steps: list[int]) -> Tensor:
            trajectory = replay(self.history[epoch].of_sequences(windows))[0].take(everyone, length)
            return jacobian_norms(trajectory, steps, counted=entries, blocks=False)["state"]

        before = earlier(0, steps)
        last = len(self.history) - 1
        epochs = [max(i, round(last * (i / EPOCHS) ** 2)) for i in range(min(EPOCHS, last) + 1)]
        ends = [earlier(epoch, [length]) for epoch in epochs[1:]]
        return {
            "length": length,
            "step": probe.step,
            "unit": probe.unit,
            "windows": len(windows),
            "exact": is_exact(first),
            "before": _table(before, step=steps),
            "after": {measure: _table(sizes, step=steps) for measure, sizes in after.items()},
            "epochs": _table(torch.cat([before[-1:], *ends]), epoch=epochs),
            "loss": _table(course.sizes["loss"][:length], lag=list(range(length))),
            "input": _plain(quartiles(course.sizes["input"][:length])[:, 0]),
            "inputs": _by_input(gradients, probe.input_names, length),
            "gates": inside.saturation,
            "schemes": [scheme for scheme in ("orthogonal", "chrono") if shortfall(layer, scheme) is None],
            "time_scales": [] if inside.time_scales is None else _plain(inside.time_scales.numpy()),
        }


def _by_input(gradients: Gradients, names: Sequence[str], length: int) -> dict[str, list[float | None]]:
    """The median size at each named input by lag; for a long window, the largest in each run of lags."""
    width = math.ceil(length / LAGS)
    curves = {}
    for name in dict.fromkeys(names):
        sizes = gradients.by_input([i for i, other in enumerate(names) if other == name])[:length]
        curves[name] = _plain(np.maximum.reduceat(quartiles(sizes)[:, 0], np.arange(0, length, width)))
    return curves


def _spread(first: int, last: int, count: int) -> list[int]:
    return sorted({round(value) for value in np.linspace(first, last, count).tolist()})


def _table(sizes: Tensor, **index: list[int]) -> dict[str, Any]:
    median, low, high = map(_plain, quartiles(sizes).T)
    return {**index, "log10": median, "q25": low, "q75": high}


def _plain(values: Any) -> list[float | None]:
    return [round(value, 4) if math.isfinite(value) else None for value in values.tolist()]
