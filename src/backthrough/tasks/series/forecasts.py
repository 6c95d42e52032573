"""A model of any kind forecasts (B, L, K) values in the data's units."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from backthrough.errors import InputError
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
        from_view = window_model(model)
        return torch.cat([from_view(windows.view(piece, steps)) for piece in windows.pieces(origins)]).numpy()


def window_model(model: Model) -> Callable[[View], Tensor]:
    """Give a model as a function of its window alone, which is what can be exported."""
    if model.network is not None:
        return partial(_from_network, model.network)
    if model.kind == "blend":
        members = list(zip(model.fitted["shares"].tolist(), map(window_model, model.members), strict=True))
        return lambda view: sum((member(view) * share for share, member in members), view.zero)
    match model.name:
        case "boosted":
            trees = BoostedTrees.restore(model.fitted)
            return lambda view: forecast_boosted(trees, view)
        case "ridge":
            return lambda view: forecast_ridge(model.fitted, view)
        case "persistence":
            return lambda view: view.naive(Anchor.LAST).transpose(1, 2)
        case "seasonal":
            return _seasonal
    raise _beyond_the_window(model.name)


def _from_network(network: Forecaster, view: View) -> Tensor:
    x, ahead = inputs_of(view, device_of(network))
    return view.forecast(network.read(whole_layer(x, network.layer), ahead).cpu())


def _seasonal(view: View) -> Tensor:
    if not view.layout.season_in_sight:
        raise _beyond_the_window("seasonal")
    return view.naive(Anchor.SEASONAL).transpose(1, 2)


def _beyond_the_window(name: str) -> InputError:
    return InputError(
        f"{name} reads more of a series than the lookback, so neither it nor a blend with it can be exported. "
        "Use `predict`, or name another model with --model."
    )
