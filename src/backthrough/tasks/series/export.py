"""A model becomes one ONNX file, from values in the data's units to forecasts and quantiles in them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backthrough.errors import InputError
from backthrough.tables import Series
from backthrough.tasks.series import baseline_graphs
from backthrough.tasks.series.forecasts import Model, far_reading, forecast
from backthrough.tasks.series.panel import Panel, Rows
from backthrough.tasks.series.precedents import lessons_from
from backthrough.tasks.series.preprocessing import UNSEEN, Preprocessing
from backthrough.tasks.series.view import Batch
from backthrough.tasks.series.windows import Windows
from backthrough.tasks.shared.graph import DOUBLE, INT64, Example, Graph
from backthrough.tasks.shared.recorder import Recorder
from backthrough.wording import listed, quoted

Outputs = Callable[[Model, Batch, Mapping[str, Tensor]], dict[str, Tensor]]
"""This gives a file's outputs by name, from windows and the forecasts of the model's `far_reading` parts."""

WINDOWS = 7
MOST_VALUES = 2_000_000  # A window to export holds at most so many.


@torch.no_grad()
def export(
    preprocessing: Preprocessing, model: Model, outputs_of: Outputs, *, new_series: bool = True
) -> tuple[bytes, list[str]]:
    """Record `outputs_of` as a graph. With `new_series` it takes series that training never saw."""
    recipe, layout, scaling, settings = (
        preprocessing.recipe,
        preprocessing.layout,
        preprocessing.scaling,
        preprocessing.settings,
    )
    far = far_reading(model)
    whole_series = any(member.name == "ets" or not layout.season_in_sight for member in far)
    longer = 2 * (layout.season or 1) if whole_series else 0
    if (rows := layout.lookback + longer) * (len(recipe.columns) + 4) > MOST_VALUES:
        raise InputError(f"A window of {rows:,} rows by {len(recipe.columns):,} is too large to export.")

    rows = max(rows, min(layout.reach, MOST_VALUES // (len(recipe.columns) + 4)))

    def windows(count: int, steps: int) -> tuple[Example, Batch, dict[str, Tensor]]:
        """Make random windows of so many steps, the same cut to the lookback, and what `far` makes of them."""
        places = np.random.default_rng(count).integers(len(preprocessing.ids), size=count)
        panel, spread = (
            _random_walks(preprocessing, places, steps),
            scaling.spread[places, None, : len(recipe.targets)],
        )
        if count > 1 and new_series:
            places[-1] = UNSEEN
        series = torch.from_numpy(places) if len(preprocessing.ids) > 1 else None
        made, origins = Windows(panel, preprocessing), panel.starts + steps - 1
        whole, cut = (made.batch(origins, n)._replace(series=series) for n in (steps, layout.lookback))
        given = {member.name: torch.from_numpy(forecast(member, made, origins)) for member in far}
        inputs = {name: value.numpy() for name, value in whole._asdict().items() if value is not None}
        return (
            Example(inputs, [x.numpy() for x in outputs_of(model, cut, given).values()], spread),
            cut,
            given,
        )

    graph = Graph()
    recorder, (example, batch, given) = Recorder(graph), windows(WINDOWS, rows + 3)
    if layout.fewest is not None:
        batch = batch._replace(missing=torch.zeros(batch.history.shape[:2], dtype=torch.bool))
    history = _declare(preprocessing, recorder, batch, whole_series=whole_series, new_series=new_series)
    for member in far:
        y = graph.Slice(history, [0], [len(recipe.targets)], [2])
        if member.name == "ets":
            recorder.adopt(given["ets"], baseline_graphs.smoothing(graph, y, layout, member.fitted))
        else:
            recorder.adopt(given["seasonal"], baseline_graphs.seasonal(graph, y, layout))
    far_past = (
        _far_past(recorder, history, example.inputs["history"], layout.reach) if layout.precedents else None
    )
    with recorder:
        if far_past is not None:
            batch = batch._replace(lessons=lessons_from(layout, far_past, batch.known, len(recipe.targets)))
        outputs = outputs_of(model, batch, given)
    share = f"end of its {100 * settings.interval:g}% interval"
    meanings = {
        "forecast": listed(map(quoted, recipe.targets)),
        "low": f"the lower {share}",
        "high": f"the upper {share}",
        "quantiles": f"at {', '.join(f'{level:g}' for level in settings.quantiles)}",
    }
    for name, value in outputs.items():
        graph.output(name, recorder.name(value), ["batch", *value.shape[1:]], meanings[name])
    about = {
        "model": model.name,
        "columns": recipe.read,
        "targets": recipe.targets,
        "known": recipe.known,
        "series": preprocessing.ids if len(preprocessing.ids) > 1 else [],
        "step": recipe.grid.span(1),
        "lookback": layout.lookback,
        "reach": layout.reach,
        "leads": layout.leads,
        "quantiles": settings.quantiles,
        "whole_series": whole_series,
    }
    return graph.checked(about, [windows(1, layout.lookback)[0], example], "of the target's spread")


def _far_past(recorder: Recorder, history: str, example: Any, reach: int) -> Tensor:
    """Give the last `reach` steps of the history, with NaN before its first."""
    g, (count, _, columns) = recorder.graph, example.shape
    padded = g.Pad(history, np.array([0, reach, 0, 0, 0, 0], np.int64), np.nan)
    return recorder.adopt(
        torch.zeros(count, reach, columns).double(), g.Slice(padded, [-reach], [2**62], [1])
    )


def _random_walks(preprocessing: Preprocessing, places: Rows, steps: int) -> Panel:
    """Make a series like each of those at `places`, which holds one window of `steps` rows and its leads."""
    recipe, scaling, rng = preprocessing.recipe, preprocessing.scaling, np.random.default_rng(len(places))
    preprocessing.layout.check_room(len(places), len(recipe.columns))
    shape, grid, series = (steps + preprocessing.layout.leads[-1], len(recipe.columns)), recipe.grid, []
    for index, place in enumerate(places):
        values = scaling.centre[place] + scaling.step[place] * rng.normal(size=shape).cumsum(0) / np.sqrt(
            steps
        )
        series.append(
            Series(preprocessing.ids[place], values, np.zeros(shape, bool), grid, index * grid.step)
        )
    return Panel(series, recipe)


def _declare(
    preprocessing: Preprocessing, recorder: Recorder, example: Batch, *, whole_series: bool, new_series: bool
) -> str:
    """Give the graph its inputs, and name the history. A window is its last steps, padded as by `padded_rows`."""
    g, recipe = recorder.graph, preprocessing.recipe
    lookback, reach = preprocessing.layout.lookback, preprocessing.layout.reach
    extent = f"the last {reach:,} rows, or at least {lookback:,}, " if reach > lookback else ""
    extent = "the whole series, as this model reads beyond the lookback, " if whole_series else extent
    meaning = f"{extent}oldest first: {listed(map(quoted, recipe.read), 30)}"
    history = g.input("history", DOUBLE, ["batch", "steps", len(recipe.read)], meaning)
    steps = g.Gather(g.Shape(history), 1)
    wanted = g.Add(steps, np.arange(-lookback, 0, dtype=np.int64))
    rows = padded = g.Max(wanted, 0)
    if example.missing is not None:
        early, season = g.Less(wanted, 0), preprocessing.layout.season_in_sight or 1
        padded = g.Where(early, g.Min(g.Mod(wanted, season), g.Sub(steps, 1)), wanted)
        recorder.adopt(example.missing, g.Expand(early, g.Concat(g.Shape(history, end=1), [1], axis=0)))
    recorder.adopt(example.history, g.Gather(history, padded, axis=1))
    if example.series is not None:
        meaning = (
            "each window's place in the metadata's list `series`"
            + ", or -1 for a series that is not there" * new_series
        )
        recorder.adopt(example.series, g.input("series", INT64, ["batch"], meaning))
    if example.clock is not None:
        clock = g.input("clock", INT64, ["batch", "steps"], "each row's local time, in seconds since 1970")
        clock = g.Gather(clock, rows, axis=1)
        if example.missing is not None:
            clock = g.Add(clock, g.Mul(g.Min(wanted, 0), round(recipe.grid.seconds or 0)))
        recorder.adopt(example.clock, clock)
    if example.known is not None:
        meaning = f"at each lead's time: {listed(map(quoted, recipe.known), 30)}"
        recorder.adopt(example.known, g.input("known", DOUBLE, ["batch", *example.known.shape[1:]], meaning))
    return history
