"""`gradient_flow`: every measure, for every recurrent layer of a model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from backthrough.engine.places import warn
from backthrough.errors import InputError
from backthrough.flow.backward import backpropagate
from backthrough.flow.calls import Call, Scan, precise
from backthrough.flow.capture import capture, undisturbed
from backthrough.flow.curves import quartiles
from backthrough.flow.gates import Gates, inspect_gates
from backthrough.flow.jacobians import EXACT_WIDTH, is_exact, jacobian_norms, row_jacobians
from backthrough.flow.loops import Loop
from backthrough.flow.remedies import remedies_for, remedies_for_scan
from backthrough.flow.replay import Trajectory, replay
from backthrough.flow.result import GradientFlow
from backthrough.flow.scans import closed_up
from backthrough.flow.wiring import Wiring
from backthrough.nn.inspection import layers_over_time

MOST_PARTS = 4  # of a scan's state, for there to be a curve for each pair of them


def gradient_flow(
    model: nn.Module, *inputs: Any, loss: Callable[[Any], Tensor] | None = None
) -> GradientFlow:
    """Measure how the gradient travels through time in `model(*inputs)`.

    `model` is a recurrent layer of `torch.nn` or `backthrough.nn`, or any module that holds some, loops
    over a layer or a cell, or calls `scan`. It runs once, in evaluation mode; its weights, gradients, mode and
    the random state are left as they were.

    `loss` takes the model's output and returns the tensor to differentiate. Without it that is the sum of the
    model's output if that has no time axis, and otherwise of the last layer's last output.
    """
    layers_over_time(model)
    if loss is not None and not callable(loss):
        raise InputError(
            "`loss` must be a function of the model's output, such as `lambda out: mse(out, y)`."
        )
    curves, gates, units, estimated, remedies = [], [], [], [], {}
    with undisturbed(model):
        output, calls = capture(model, inputs)
        wiring, replays = Wiring(calls), [replay(call) for call in calls]
        gradients = backpropagate(output, loss, wiring, replays)
        options = remedies_for(model)
        for passage in wiring.passages:
            call = calls[passage.calls[0]]
            for level, course in enumerate(gradients.courses[passage.name]):
                path, loop = course.trajectory, Loop(wiring, replays, passage, level)
                if isinstance(path, Scan):
                    name, sizes, inside = passage.name, _scan_sizes(path, course.counted, loop), Gates({})
                    remedies[name] = remedies_for_scan(
                        [options[layer] for layer in dict.fromkeys(path.layers)]
                    )
                else:
                    suffix = "_reverse" if path.reverse else ""
                    name = f"{passage.name}.l{level // call.directions}{suffix}".removeprefix(".")
                    sizes, inside = _layer_sizes(model, path, course.counted, loop)
                    remedies[name] = replace(
                        options[call.name], in_loop=len(passage.calls) > 1, has_resets=call.resets is not None
                    )
                for first, measures in ((1, sizes), (0, course.sizes)):
                    curves += [_curve(s, first, layer=name, measure=m) for m, s in measures.items()]
                gates += [(name, gate, *shares) for gate, shares in inside.saturation.items()]
                if inside.time_scales is not None:
                    units += [(name, *unit) for unit in enumerate(inside.time_scales.tolist())]
                if not is_exact(path):
                    estimated.append(name)
    if estimated:
        warn(
            f"The states of {', '.join(estimated)} are more than {EXACT_WIDTH} wide, so `state` and its "
            "blocks are estimates from below. The other measures are exact."
        )
    features = range(calls[0].x.shape[-1])
    return GradientFlow(
        curves=pd.concat(curves, ignore_index=True),
        inputs=pd.concat([_curve(gradients.by_input([i]), 0, input=i) for i in features]),
        gates=pd.DataFrame(gates, columns=["layer", "gate", "mean", "closed", "open"]),
        time_scales=pd.DataFrame(units, columns=["layer", "unit", "steps"]),
        estimated=estimated,
        source=gradients.source,
        remedies=remedies,
    )


def _layer_sizes(
    model: nn.Module, trajectory: Trajectory, counted: Tensor, loop: Loop
) -> tuple[dict[str, Tensor], Gates]:
    """Measure the flow by step along one cell, and look into its gates."""
    last = loop.wiring.calls[-1]
    sizes = jacobian_norms(
        trajectory,
        range(1, int(trajectory.lengths.max()) + 1),
        counted=counted,
        push=loop.push if len(loop.passage.calls) > 1 else None,
        head=head_jacobian(model, last, loop.replays[-1][-last.directions :], trajectory),
    )
    inside = inspect_gates(trajectory, counted)
    return sizes if inside.carry is None else sizes | {"carry": inside.carry}, inside


def _scan_sizes(scan: Scan, counted: Tensor, loop: Loop) -> dict[str, Tensor]:
    """Measure the flow by step along a scan, counting each sequence's own steps."""
    steps, blocks = range(1, len(scan.live) + 1), len(scan.parts) <= MOST_PARTS
    sizes = jacobian_norms(scan, steps, counted=counted, push=loop.push, blocks=blocks)
    index, live = closed_up(scan.live)
    return {measure: size[index].masked_fill(~live, torch.nan) for measure, size in sizes.items()}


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
    sizes = sizes[~sizes.isnan().all(1)]  # Steps beyond the longest sequence are padding.
    median, low, high = quartiles(sizes).T
    steps = np.arange(first, first + len(sizes))
    return pd.DataFrame({**labels, "step": steps, "log10": median, "q25": low, "q75": high})
