"""From the curves of a user's own model to sentences, which name only remedies that apply to it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import nn

from backthrough.cells import RNN
from backthrough.flow.curves import LOST, NOTICEABLE, lost_beyond
from backthrough.nn.inspection import cells_of, layers_over_time
from backthrough.training.initialisation import Shortfall, shortfall

SCHEMES = ("chrono", "orthogonal")


@dataclass(frozen=True)
class Remedies:
    """What `initialise` can do for a layer."""

    target: dict[str, str]  # by scheme: the expression to give it, which leaves out layers that it refuses
    shortfalls: dict[str, Shortfall | None]  # by scheme
    has_no_gates: bool
    in_loop: bool = False
    has_resets: bool = False


def remedies_for(model: nn.Module) -> dict[str, Remedies]:
    """Try the schemes on a copy of each layer."""
    layers = layers_over_time(model)
    tried = {name: {s: shortfall(layer, s) for s in SCHEMES} for name, layer in layers.items()}
    refused = {scheme for own in tried.values() for scheme, found in own.items() if found and found.cure}
    return {
        name: Remedies(
            target={
                s: f'model.get_submodule("{name}")' if s in refused and name else "model" for s in SCHEMES
            },
            shortfalls=tried[name],
            has_no_gates=isinstance(cells_of(layer)[0], RNN),
        )
        for name, layer in layers.items()
    }


def remedies_for_scan(inside: Sequence[Remedies]) -> Remedies:
    """A scan can be helped through the layer that its step calls, if it calls just one."""
    if len(inside) == 1:
        return inside[0]
    cause = Shortfall("its step is not one layer or cell")
    return Remedies(dict.fromkeys(SCHEMES, "model"), dict.fromkeys(SCHEMES, cause), has_no_gates=False)


def advise_on_layers(
    summary: pd.DataFrame, frame: pd.DataFrame, remedies: Mapping[str, Remedies]
) -> list[str]:
    """Write a sentence for each finding. Layers with the same finding and remedy share one."""
    curves = {
        str(layer): {str(measure): rows["log10"].to_numpy() for measure, rows in own.groupby("measure")}
        for layer, own in frame.groupby("layer", sort=False)
    }
    findings: dict[str, list[str]] = {}
    for layer, verdict in zip(summary["layer"], summary["gradient"], strict=True):
        if verdict == "explodes":
            remedy = _against_explosion(remedies[layer])
        elif verdict == "vanishes":
            remedy = _against_vanishing(remedies[layer], curves[layer])
        else:
            continue
        findings.setdefault(f"{verdict} across {len(curves[layer]['state'])} steps. {remedy}.", []).append(
            layer
        )
    if findings:
        return [
            f"The gradient of {', '.join(layers)} {finding}" for finding, layers in sorted(findings.items())
        ]
    return list(_lost_elsewhere(curves, remedies)) or [
        "Nothing is wrong: the gradient neither vanishes nor explodes."
    ]


def _against_explosion(remedies: Remedies) -> str:
    if remedies.shortfalls["orthogonal"]:
        return "Clip the gradient"
    return f'Clip the gradient, and try `bt.initialise({remedies.target["orthogonal"]}, "orthogonal")`'


def _against_vanishing(remedies: Remedies, curves: Mapping[str, np.ndarray]) -> str:
    if remedies.in_loop and "carry" in curves and curves["carry"][-1] > -NOTICEABLE:
        return "Its gates would keep it, so look at what the model does to the state between its calls"
    call = f'`bt.initialise({remedies.target["chrono"]}, "chrono", steps={len(curves["state"])})`'
    if remedies.has_no_gates:
        return f"If the oldest inputs matter, try a GRU or an LSTM with {call}"
    if found := remedies.shortfalls["chrono"]:
        return f"Its memory cannot be lengthened by initialising it, as {found.cause}"
    return f"If the oldest inputs matter, try {call}"


def _lost_elsewhere(
    by_layer: Mapping[str, Mapping[str, np.ndarray]], remedies: Mapping[str, Remedies]
) -> Iterator[str]:
    """Every state may hold while the gradient dies between layers, or in a loop of the model's own making."""
    reached = {layer: own for layer, own in by_layer.items() if "loss" in own}
    top = max(own["loss"].max() for own in reached.values())
    for layer in by_layer:
        own = reached.get(layer)
        if own is None or not np.isfinite(own["loss"].max()):
            yield f"No gradient reaches {layer}: the loss does not depend on it."
        elif (share := own["loss"].max() - top) < -LOST or own["loss"].max() < -4 * NOTICEABLE:
            size = (
                f"1e{share:.0f} of that at a later layer" if share < -LOST else f"1e{own['loss'].max():.0f}"
            )
            yield (
                f"The state of {layer} holds its gradient, but what reaches it from the loss is only {size}. "
                "It is lost on the way there, or the loss is that small."
            )
        elif not remedies[layer].has_resets and (lag := lost_beyond(own.get("input", []))) is not None:
            yield (
                f"The state of {layer} holds its gradient, but the oldest inputs get little of it: beyond {lag} "
                "steps it is under 1e-4 of its peak. The state does not keep what they write."
            )
