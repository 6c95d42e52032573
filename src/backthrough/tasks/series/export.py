"""A model becomes one ONNX file, from values in the data's units to forecasts and quantiles in them.

Values go in and out as float64, because a change of 0.01 on a level of a million is lost in float32. A network
is float32, as ONNX Runtime's recurrent operators require.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from backthrough.errors import InputError
from backthrough.tasks.series import baseline_graphs, quantiles
from backthrough.tasks.series.forecasts import Model, far_reading, forecast, window_model
from backthrough.tasks.series.framing import UNSEEN, Framing
from backthrough.tasks.series.onnx_check import WINDOWS, Example, checked, metadata, random_walks
from backthrough.tasks.series.recorder import Recorder
from backthrough.tasks.series.view import Batch, View
from backthrough.tasks.series.windows import Windows
from backthrough.tasks.shared.graph import DOUBLE, INT64, Graph
from backthrough.wording import listed, quoted

MOST_VALUES = 2_000_000  # A window to export holds at most so many.


def export(framing: Framing, model: Model) -> tuple[bytes, list[str]]:
    """Return the file only once ONNX Runtime agrees with PyTorch."""
    recipe, layout, scaling, settings = framing.recipe, framing.layout, framing.scaling, framing.settings
    far = far_reading(model)
    whole_series = any(member.name == "ets" or not layout.season_in_sight for member in far)
    longer = 2 * (layout.season or 1) if whole_series else 0
    if (rows := layout.lookback + longer) * (len(recipe.columns) + 4) > MOST_VALUES:
        raise InputError(f"A window of {rows:,} rows by {len(recipe.columns):,} is too large to export.")

    def windows(count: int, steps: int) -> tuple[Batch, Batch, dict[str, Tensor]]:
        """Make random windows of so many steps, the same cut to the lookback, and what `far` makes of them.

        The last is of a new series.
        """
        places = np.random.default_rng(count).integers(len(framing.ids), size=count)
        ids = [framing.ids[place] for place in places]
        panel = random_walks(recipe, layout, ids, scaling.centre[places], scaling.step[places], steps)
        if count > 1:
            places[-1] = UNSEEN
        series = torch.from_numpy(places) if len(framing.ids) > 1 else None
        made, origins = Windows(panel, framing), panel.starts + steps - 1
        whole, cut = (made.batch(origins, n)._replace(series=series) for n in (steps, layout.lookback))
        return whole, cut, {m.name: torch.from_numpy(forecast(m, made, origins)) for m in far}

    def example(count: int, steps: int) -> Example:
        whole, cut, given = windows(count, steps)
        inputs = {name: value.numpy() for name, value in whole._asdict().items() if value is not None}
        spread = View(framing, cut, unseen=True).scale.spread[:, 0].numpy()
        return Example(inputs, [x.numpy() for x in _outputs(framing, model, cut, given).values()], spread)

    graph = Graph()
    recorder, (_, batch, given) = Recorder(graph), windows(WINDOWS, layout.lookback)
    history = _declare(framing, recorder, batch, whole_series=whole_series)
    for member in far:
        y = graph.Slice(history, [0], [len(recipe.targets)], [2])
        if member.name == "ets":
            recorder.adopt(given["ets"], baseline_graphs.smoothing(graph, y, layout, member.fitted))
        else:
            recorder.adopt(given["seasonal"], baseline_graphs.seasonal(graph, y, layout))
    with recorder:
        outputs = _outputs(framing, model, batch, given)
    share = f"end of its {100 * settings.interval:g}% interval"
    meanings = {
        "forecast": listed(map(quoted, recipe.targets)),
        "low": f"the lower {share}",
        "high": f"the upper {share}",
        "quantiles": f"at {', '.join(f'{level:g}' for level in settings.quantiles)}",
    }
    for name, value in outputs.items():
        graph.output(name, recorder.name(value), ["batch", *value.shape[1:]], meanings[name])
    about = metadata(
        model.name, recipe, layout, framing.ids, quantiles=settings.quantiles, whole_series=whole_series
    )
    return checked(graph.model(about), layout.lookback, example, longer)


@torch.no_grad()
def _outputs(framing: Framing, model: Model, batch: Batch, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    view, settings = View(framing, batch, unseen=True), framing.settings
    values = window_model(model, given)(view)
    recent = view.own_rows(torch.from_numpy(model.fitted["width_recent"])[:, None])

    def at(*levels: float) -> Tensor:
        bounds = quantiles.bounds_at(model.fitted, settings, levels)
        return quantiles.quantiles(model.fitted, bounds, values, view.scale, recent)

    low, high = (at(end).flatten(2) for end in quantiles.interval_ends(settings))
    outputs = {"forecast": values, "low": low, "high": high}
    return outputs | {"quantiles": at(*settings.quantiles)} if settings.quantiles else outputs


def _declare(framing: Framing, recorder: Recorder, example: Batch, *, whole_series: bool) -> str:
    """Give the graph its inputs, and name the history. A window is its last steps, or repeats its first."""
    g, recipe, lookback = recorder.graph, framing.recipe, framing.layout.lookback
    extent = "the whole series, as this model reads beyond the lookback, " if whole_series else ""
    meaning = f"{extent}oldest first: {listed(map(quoted, recipe.read), 30)}"
    history = g.input("history", DOUBLE, ["batch", "steps", len(recipe.read)], meaning)
    rows = g.Max(g.Add(g.Gather(g.Shape(history), 1), np.arange(-lookback, 0, dtype=np.int64)), 0)
    recorder.adopt(example.history, g.Gather(history, rows, axis=1))
    if example.series is not None:
        meaning = "each window's place in the metadata's list `series`, or -1 for a series that is not there"
        recorder.adopt(example.series, g.input("series", INT64, ["batch"], meaning))
    if example.clock is not None:
        clock = g.input("clock", INT64, ["batch", "steps"], "each row's local time, in seconds since 1970")
        recorder.adopt(example.clock, g.Gather(clock, rows, axis=1))
    if example.known is not None:
        meaning = f"at each lead's time: {listed(map(quoted, recipe.known), 30)}"
        recorder.adopt(example.known, g.input("known", DOUBLE, ["batch", *example.known.shape[1:]], meaning))
    return history
