"""A cell of format 1 becomes the ONNX file that version 0.1 wrote."""

from typing import Any

import numpy as np

from backthrough.errors import InputError
from backthrough.runs.legacy.forecasts import KNEE, NARROWEST, Forecasts, Framing
from backthrough.runs.legacy.network import Forecaster
from backthrough.tasks import SavedModel
from backthrough.tasks.series.calendar import PERIODS
from backthrough.tasks.series.naive import Anchor, seasonal_lags
from backthrough.tasks.series.onnx_check import Example, checked, metadata, random_walks
from backthrough.tasks.shared.graph import DOUBLE, FLOAT, INT64, Graph, Model, recurrent
from backthrough.wording import listed, quoted

CHECKED_VALUES = 50_000  # The graph takes any length, so a window of more values than this is cut.
OUTPUTS = ("forecast", "low", "high")


def export(framing: Framing, model: SavedModel[Forecaster]) -> tuple[bytes, list[str]]:
    """Return the file only once ONNX Runtime agrees with PyTorch."""
    if model.network is None:
        raise InputError(f"{model.name} is a baseline, and only cells are exported. Name one with --model.")
    recipe, layout, scaling = framing.recipe, framing.layout, framing.scaling

    def example(batch: int, steps: int) -> Example:
        places = np.random.default_rng(batch).integers(len(framing.ids), size=batch)
        ids = [framing.ids[place] for place in places]
        panel = random_walks(recipe, layout, ids, scaling.centre[places], scaling.step[places], steps)
        origins = panel.starts + steps - 1
        rows = origins[:, None] + np.arange(1 - steps, 1)
        inputs = {"history": panel.values[rows], "known": panel.known[origins[:, None] + layout.leads]}
        others = {"series": places, "clock": None if panel.clock is None else panel.clock[rows]}
        outputs = Forecasts(panel, framing).of(model, origins, steps)
        return Example(inputs | others, outputs, scaling.spread[places, : len(recipe.targets)])

    lookback = min(layout.lookback, max(CHECKED_VALUES // len(recipe.columns), 1))
    return checked(_Builder(framing).build(model), lookback, example)


class _Builder:
    """This mirrors `forecasts` and `network`, operator by operator."""

    def __init__(self, framing: Framing) -> None:
        self.framing, self.scaling, recipe = framing, framing.scaling, framing.recipe
        self.graph = g = Graph(opset=17)
        self.targets = slice(len(recipe.targets))
        columns = listed(map(quoted, recipe.columns), 30)
        self.history = g.input(
            "history", DOUBLE, ["batch", "steps", len(recipe.columns)], f"oldest first: {columns}"
        )
        self.series = None
        if len(framing.ids) > 1:
            self.series = g.input(
                "series", INT64, ["batch"], "each window's place in the metadata's list `series`"
            )
        self.past = g.Gather(self.history, np.arange(len(recipe.targets)), axis=2)
        self.length = g.Gather(g.Shape(self.history), 1)

    def build(self, model: SavedModel[Forecaster]) -> Model:
        g, scaling, framing = self.graph, self.scaling, self.framing
        recipe, layout = framing.recipe, framing.layout
        assert model.network is not None
        x = g.Transpose(self._features(), perm=[1, 0, 2])
        for cell in model.network.layer.cells:
            x = recurrent(g, x, cell)
        correction = g.Cast(self._head(g.Gather(x, -1, axis=0), model.network), to=DOUBLE)
        unit = self._own(scaling.unit)
        forecast = g.Max(g.Add(self._anchor(), g.Mul(correction, unit)), scaling.floor)

        intercept, slope = model.fitted["interval_width"]
        level = self._level(forecast, self.targets)
        width = g.Mul(g.Max(g.Add(g.Mul(level, slope), intercept), NARROWEST), unit)
        ends = [
            g.Max(g.Add(forecast, g.Mul(width, end)), scaling.floor)
            for end in model.fitted["interval_bounds"]
        ]
        share = f"end of its {framing.settings.interval:.0%} interval"
        meanings = listed(map(quoted, recipe.targets)), f"the lower {share}", f"the upper {share}"
        for name, value, meaning in zip(OUTPUTS, (forecast, *ends), meanings, strict=True):
            g.output(name, value, ["batch", *scaling.anchors.shape], meaning)
        return g.model(metadata(model.name, recipe, layout, framing.ids))

    def _features(self) -> Any:
        g, framing = self.graph, self.framing
        parts = [self._level(self.history, slice(None)), self._change(self.history, 1, self.scaling.step)]
        if framing.season:
            parts.append(self._change(self.past, framing.season, self.scaling.seasonal))
        x = self._soften(g.Concat(*parts, axis=2))
        if not framing.periods:
            return x
        clock = g.input("clock", INT64, ["batch", "steps"], "each row's local time, in seconds since 1970")
        lengths = np.array([PERIODS[name] for name in framing.periods], dtype=np.int64)
        phase = g.Cast(
            g.Mul(g.Cast(g.Mod(g.Unsqueeze(clock, [2]), lengths), to=DOUBLE), 2 * np.pi / lengths), to=FLOAT
        )
        return g.Concat(x, g.Sin(phase), g.Cos(phase), axis=2)

    def _head(self, h: str, network: Any) -> Any:
        g, scaling, names = self.graph, self.scaling, self.framing.recipe.known
        correction = g.Reshape(g.linear(h, network.head), [-1, *scaling.gain.shape])
        if names:
            head, columns = network.known_head, slice(-len(names), None)
            meaning = f"at each lead's time: {listed(map(quoted, names), 30)}"
            known = g.input("known", DOUBLE, ["batch", len(scaling.gain), len(names)], meaning)
            known = g.Div(
                g.Sub(known, self._own(scaling.centre[:, columns])), self._own(scaling.spread[:, columns])
            )
            mixed = g.Add(g.Unsqueeze(g.linear(h, head.from_h), [1]), head.lead_bias)
            mixed = g.Add(mixed, g.linear(self._soften(known), head.from_known))
            correction = g.Add(correction, g.linear(g.Relu(mixed), head.out))
        return g.Mul(correction, network.gain)

    def _anchor(self) -> Any:
        g, anchors = self.graph, self.scaling.anchors
        value = g.Gather(self.past, [-1], axis=1)
        if (anchors == Anchor.SEASONAL).any():
            lags = seasonal_lags(self.framing.layout).astype(np.int64)
            rows = g.Where(g.Less(lags, self.length), -1 - lags, -1)
            value = g.Where(anchors == Anchor.SEASONAL, g.Gather(self.past, rows, axis=1), value)
        if (anchors == Anchor.MEAN).any():
            value = g.Where(anchors == Anchor.MEAN, g.ReduceMean(self.past, axes=[1]), value)
        return value

    def _own(self, table: Any) -> Any:
        """Each window's row of a table by series, shaped to broadcast over steps or leads."""
        return table[0] if self.series is None else self.graph.Gather(table[:, None], self.series, axis=0)

    def _level(self, values: str, columns: slice) -> Any:
        g, s = self.graph, self.scaling
        low, high, centre, spread = (
            self._own(table[:, columns]) for table in (s.low, s.high, s.centre, s.spread)
        )
        return g.Div(g.Sub(g.Min(g.Max(values, low), high), centre), spread)

    def _change(self, values: str, lag: int, scale: Any) -> Any:
        g = self.graph
        steps = g.Range(0, self.length, 1)
        earlier = g.Where(
            g.Less(steps, lag), steps, g.Sub(steps, lag)
        )  # the first rows less themselves are 0
        return g.Div(g.Sub(values, g.Gather(values, earlier, axis=1)), self._own(scale))

    def _soften(self, z: str) -> Any:
        g = self.graph
        return g.Mul(g.Asinh(g.Cast(g.Div(z, KNEE), to=FLOAT)), np.float32(KNEE))
