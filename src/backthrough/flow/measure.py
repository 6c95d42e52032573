"""`gradient_flow`: every measure, for every recurrent layer of a model."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from backthrough.errors import InputError
from backthrough.flow.backward import backpropagate
from backthrough.flow.capture import Call, capture, precise, undisturbed
from backthrough.flow.curves import quartiles
from backthrough.flow.gates import inspect_gates
from backthrough.flow.jacobians import EXACT_WIDTH, is_exact, jacobian_norms, row_jacobians
from backthrough.flow.loops import Loop
from backthrough.flow.remedies import remedies_for
from backthrough.flow.replay import Trajectory, replay
from backthrough.flow.result import GradientFlow
from backthrough.flow.wiring import Wiring
from backthrough.nn.inspection import recurrent_layers


def gradient_flow(
    model: nn.Module, *inputs: Any, loss: Callable[[Any], Tensor] | None = None
) -> GradientFlow:
    """Measure how the gradient travels through time in `model(*inputs)`.

    `model` is a recurrent layer of `torch.nn` or `backthrough.nn`, or any module that holds some, or
    that loops over a layer or a cell. It runs once, in evaluation mode; its weights, gradients, mode and the
    random state are left as they were.

    `loss` takes the model's output and returns the tensor to differentiate. Without it that is the sum of the
    model's output if that has no time axis, and otherwise of the last layer's last output.
    """
    recurrent_layers(model)
    if loss is not None and not callable(loss):
        raise InputError(
            "`loss` must be a function of the model's output, such as `lambda out: mse(out, y)`."
        )
    curves, gates, units, estimated, remedies = [], [], [], [], {}
    with undisturbed(model):
        output, calls = capture(model, inputs)
        wiring, replays = Wiring(calls), [replay(call) for call in calls]
        gradients = backpropagate(output, loss, wiring, replays)
        top = replays[-1][-calls[-1].directions :]
        for passage in wiring.passages:
            call = calls[passage.calls[0]]
            for index, course in enumerate(gradients.courses[passage.name]):
                trajectory, entries = course.trajectory, course.counted
                suffix = "_reverse" if trajectory.reverse else ""
                name = f"{passage.name}.l{index // call.directions}{suffix}".removeprefix(".")
                steps = int(trajectory.lengths.max())
                sizes = jacobian_norms(
                    trajectory,
                    range(1, steps + 1),
                    counted=entries,
                    push=Loop(wiring, replays, passage, index).push if len(passage.calls) > 1 else None,
                    head=head_jacobian(model, calls[-1], top, trajectory),
                )
                inside = inspect_gates(trajectory, entries)
                if inside.carry is not None:
                    sizes["carry"] = inside.carry
                for first, measures in ((1, sizes), (0, course.sizes)):
                    curves += [_curve(s[:steps], first, layer=name, measure=m) for m, s in measures.items()]
                gates += [(name, gate, *shares) for gate, shares in inside.saturation.items()]
                if inside.time_scales is not None:
                    units += [(name, *unit) for unit in enumerate(inside.time_scales.tolist())]
                if not is_exact(trajectory):
                    estimated.append(name)
                remedies[name] = call.name, len(passage.calls) > 1
        options = remedies_for(model)
    if estimated:
        warnings.warn(
            f"The states of {', '.join(estimated)} are more than {EXACT_WIDTH} wide, so `state` and its "
            "blocks are estimates from below. The other measures are exact.",
            stacklevel=2,
        )
    steps, features = int(gradients.live.sum(0).max()), range(calls[0].x.shape[-1])
    return GradientFlow(
        curves=pd.concat(curves, ignore_index=True),
        inputs=pd.concat([_curve(gradients.by_input([i])[:steps], 0, input=i) for i in features]),
        gates=pd.DataFrame(gates, columns=["layer", "gate", "mean", "closed", "open"]),
        time_scales=pd.DataFrame(units, columns=["layer", "unit", "steps"]),
        estimated=estimated,
        source=gradients.source,
        remedies={name: replace(options[layer], in_loop=loop) for name, (layer, loop) in remedies.items()},
    )


def head_jacobian(
    model: nn.Module, call: Call, top: list[Trajectory], trajectory: Trajectory
) -> Callable[[int], Tensor] | None:
    """For `output/h0`: the slope of `model.read_state` along one direction of the top level, at a step."""
    read_state = getattr(model, "read_state", None)
    if read_state is None or all(trajectory is not other for other in top):
        return None
    outputs = torch.cat([other.output for other in top], -1)[trajectory.order].to(call.output)
    width = trajectory.cell.state_sizes[0]
    own = slice(width, None) if trajectory.reverse else slice(width)

    def head(t: int) -> Tensor:
        h = outputs[t - 1].clone().requires_grad_()
        return precise(row_jacobians(read_state(h).reshape(len(h), -1), h))[..., own]

    return head


def _curve(sizes: Tensor, first: int, **labels: object) -> pd.DataFrame:
    median, low, high = quartiles(sizes).T
    steps = np.arange(first, first + len(sizes))
    return pd.DataFrame({**labels, "step": steps, "log10": median, "q25": low, "q75": high})
