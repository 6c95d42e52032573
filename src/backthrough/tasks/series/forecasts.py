"""A model of any kind forecasts (B, L, K) values in the data's units."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from backthrough.tasks import SavedModel
from backthrough.tasks.series.boosted import forecast_boosted
from backthrough.tasks.series.model import Forecaster, inputs_of, whole_layer
from backthrough.tasks.series.naive import Anchor
from backthrough.tasks.series.panel import Rows
from backthrough.tasks.series.ridge import forecast_ridge
from backthrough.tasks.series.smoothing import forecast_smoothing
from backthrough.tasks.series.view import View
from backthrough.tasks.series.windows import Windows
from backthrough.tasks.shared.arrays import Floats
from backthrough.tasks.shared.boosted_trees import BoostedTrees
from backthrough.training.problem import device_of

Model = SavedModel[Forecaster]


def forecast(model: Model, windows: Windows, origins: Rows, steps: int | None = None) -> Floats:
    """Forecast from each origin. A cell can be given fewer `steps` than the lookback."""
    if model.kind == "blend":
        shares = zip(model.fitted["shares"], model.members, strict=True)
        return np.asarray(sum(share * forecast(member, windows, origins) for share, member in shares))
    if model.kind == "baseline" and model.name in ("persistence", "seasonal"):
        return windows.naive.baseline(model.name, origins)
    if model.kind == "baseline" and model.name == "ets":
        naive = windows.naive.baseline("seasonal", origins)
        values = forecast_smoothing(model.fitted, windows.panel, windows.layout, origins, naive)
        return np.asarray(np.maximum(values, windows.scale(origins).floor.numpy()))
    with torch.no_grad():
        from_view = window_model(model, {})
        return torch.cat([from_view(windows.view(piece, steps)) for piece in windows.pieces(origins)]).numpy()


def far_reading(model: Model) -> list[Model]:
    """List the baselines, in a blend or alone, that can look back beyond the window."""
    return [m for m in (model, *model.members) if m.kind == "baseline" and m.name in ("seasonal", "ets")]


def window_model(model: Model, given: Mapping[str, Tensor]) -> Callable[[View], Tensor]:
    """Give a model as a function of its window. The forecasts of its `far_reading` parts are `given`."""
    if model.network is not None:
        return partial(_from_network, model.network)
    if model.kind == "blend":
        shares, members = model.fitted["shares"].tolist(), [window_model(m, given) for m in model.members]
        return lambda view: sum((m(view) * s for s, m in zip(shares, members, strict=True)), view.zero)
    match model.name:
        case "boosted":
            trees = BoostedTrees.restore(model.fitted)
            return lambda view: forecast_boosted(trees, view)
        case "ridge":
            return lambda view: forecast_ridge(model.fitted, view)
        case "persistence":
            return lambda view: view.naive(Anchor.LAST).transpose(1, 2)
        case "ets":
            return lambda view: given["ets"].maximum(view.scale.floor)
    return lambda view: given[model.name]


def _from_network(network: Forecaster, view: View) -> Tensor:
    x, ahead = inputs_of(view, device_of(network))
    return view.forecast(network.read(whole_layer(x, network.layer), ahead).cpu())
