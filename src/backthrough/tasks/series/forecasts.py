"""A model of any kind forecasts (B, L, K) values in the data's units."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from torch import Tensor

from backthrough.errors import InputError
from backthrough.tasks import Preparation, SavedModel
from backthrough.tasks.series.baselines import BASELINES, Forecast, FromView
from backthrough.tasks.series.model import Forecaster, inputs_of, whole_layer
from backthrough.tasks.series.naive import Anchor
from backthrough.tasks.series.panel import Rows
from backthrough.tasks.series.preprocessing import Preprocessing
from backthrough.tasks.series.view import View
from backthrough.tasks.series.windows import Windows
from backthrough.tasks.shared.arrays import Floats
from backthrough.training.problem import device_of

Model = SavedModel[Forecaster]


def forecast(model: Model, windows: Windows, origins: Rows) -> Floats:
    """Forecast from each origin."""
    if model.kind == "blend":
        shares = zip(model.fitted["shares"], model.members, strict=True)
        return np.asarray(sum(share * forecast(member, windows, origins) for share, member in shares))
    if model.network is not None:
        return FromView(partial(_from_network, model.network))(windows, origins)
    return _baseline(windows.preprocessing, model)(windows, origins)


def _baseline(preprocessing: Preprocessing, model: Model) -> Forecast:
    assert isinstance(preprocessing, Preparation)
    # Format 1 lists no baselines, and its `seasonal` is today's.
    known = {each.name: each for each in preprocessing.baselines or BASELINES}
    found: Forecast = known[model.name].predictor(preprocessing.job, model.fitted)
    return found


def far_reading(model: Model) -> list[Model]:
    """List the baselines, in a blend or alone, that can look back beyond the window."""
    return [
        m
        for m in (model, *model.members)
        if m.kind == "baseline" and m.name in ("seasonal", "ets", "pretrained")
    ]


def window_model(model: Model, given: Mapping[str, Tensor]) -> Callable[[View], Tensor]:
    """Give a model as a function of its window. The forecasts of its `far_reading` parts are `given`."""
    if model.network is not None:
        return partial(_from_network, model.network)
    if model.kind == "blend":
        shares, members = model.fitted["shares"].tolist(), [window_model(m, given) for m in model.members]
        return lambda view: sum((m(view) * s for s, m in zip(shares, members, strict=True)), view.zero)

    def from_view(view: View) -> Tensor:
        if model.name in given:
            return given[model.name].maximum(view.floor) if model.name == "ets" else given[model.name]
        if model.name == "persistence":
            return view.naive(Anchor.LAST).transpose(1, 2)
        if not isinstance(found := _baseline(view.preprocessing, model), FromView):
            raise InputError(
                f"The baseline {model.name} cannot be exported. Name another model with --model."
            )
        return found.of_view(view)

    return from_view


def _from_network(network: Forecaster, view: View) -> Tensor:
    x, ahead = inputs_of(view, device_of(network))
    return view.forecast(network.read(whole_layer(x, network.layer), ahead).cpu())
