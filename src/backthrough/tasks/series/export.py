"""A model becomes one ONNX file, from values in the data's units to forecasts and quantiles in them.

Values go in and out as float64, because a change of 0.01 on a level of a million is lost in float32. A network
is float32, as ONNX Runtime's recurrent operators require.
"""

import numpy as np
import torch
from torch import Tensor

from backthrough.errors import InputError
from backthrough.tasks.series import quantiles
from backthrough.tasks.series.forecasts import Model, window_model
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
    if layout.lookback * (len(recipe.columns) + 4) > MOST_VALUES:
        raise InputError(
            f"A window of {layout.lookback:,} rows by {len(recipe.columns):,} is too large to export."
        )

    def windows(count: int, steps: int) -> tuple[Batch, Batch]:
        """Make random windows of so many steps, and the same cut to the lookback. The last is of a new series."""
        places = np.random.default_rng(count).integers(len(framing.ids), size=count)
        ids = [framing.ids[place] for place in places]
        panel = random_walks(recipe, layout, ids, scaling.centre[places], scaling.step[places], steps)
        if count > 1:
            places[-1] = UNSEEN
        series = torch.from_numpy(places) if len(framing.ids) > 1 else None
        made, origins = Windows(panel, framing), panel.starts + steps - 1
        return made.batch(origins, steps)._replace(series=series), made.batch(origins)._replace(series=series)

    def example(count: int, steps: int) -> Example:
        given, cut = windows(count, steps)
        inputs = {name: value.numpy() for name, value in given._asdict().items() if value is not None}
        spread = View(framing, cut, unseen=True).scale.spread[:, 0].numpy()
        return Example(inputs, [value.numpy() for value in _outputs(framing, model, cut).values()], spread)

    graph = Graph()
    recorder = Recorder(graph)
    batch = _declare(framing, recorder, windows(WINDOWS, layout.lookback)[0])
    with recorder:
        outputs = _outputs(framing, model, batch)
    share = f"end of its {settings.interval:.0%} interval"
    meanings = {
        "forecast": listed(map(quoted, recipe.targets)),
        "low": f"the lower {share}",
        "high": f"the upper {share}",
        "quantiles": f"at {', '.join(f'{level:g}' for level in settings.quantiles)}",
    }
    for name, value in outputs.items():
        graph.output(name, recorder.name(value), ["batch", *value.shape[1:]], meanings[name])
    about = metadata(model.name, recipe, layout, framing.ids, quantiles=settings.quantiles)
    return checked(graph.model(about), layout.lookback, example)


@torch.no_grad()
def _outputs(framing: Framing, model: Model, batch: Batch) -> dict[str, Tensor]:
    view, settings = View(framing, batch, unseen=True), framing.settings
    forecast = window_model(model)(view)
    recent = view.own_rows(torch.from_numpy(model.fitted["width_recent"])[:, None])

    def at(*levels: float) -> Tensor:
        bounds = quantiles.bounds_at(model.fitted, settings, levels)
        return quantiles.quantiles(model.fitted, bounds, forecast, view.scale, recent)

    low, high = (at(end).flatten(2) for end in quantiles.interval_ends(settings))
    outputs = {"forecast": forecast, "low": low, "high": high}
    return outputs | {"quantiles": at(*settings.quantiles)} if settings.quantiles else outputs


def _declare(framing: Framing, recorder: Recorder, example: Batch) -> Batch:
    """Give the graph its inputs. It reads the last `lookback` steps, and repeats the first if they are fewer."""
    g, recipe, lookback = recorder.graph, framing.recipe, framing.layout.lookback
    meaning = f"oldest first: {listed(map(quoted, recipe.read), 30)}"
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
    return example
