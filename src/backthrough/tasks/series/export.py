"""A trained model as one ONNX file, from values in the data's units to forecasts in them.

Values go in and out as float64, because a change of 0.01 on a level of a million is lost in
float32. The network between is float32, as ONNX Runtime's recurrent operators require.
"""

import json
from typing import Any

import numpy as np

from backthrough.errors import InputError
from backthrough.extras import how_to_install
from backthrough.tables import Series
from backthrough.tasks import SavedModel
from backthrough.tasks.series.calendar import PERIODS
from backthrough.tasks.series.features import KNEE
from backthrough.tasks.series.framing import Framing
from backthrough.tasks.series.intervals import NARROWEST, interval
from backthrough.tasks.series.model import Forecaster
from backthrough.tasks.series.naive import Anchor, seasonal_lags
from backthrough.tasks.series.panel import Panel, Rows
from backthrough.wording import listed, quoted

try:
    import onnx
    import onnxruntime

    from backthrough.tasks.series.graph import Graph, recurrent
except ImportError as error:
    raise InputError(f"Exporting needs ONNX. Run: {how_to_install('export')}") from error

FLOAT, DOUBLE, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.INT64
TOLERANCE = 1e-4  # of the target's spread
CHECKED_WINDOWS = 7
CHECKED_VALUES = 50_000  # in a window. The graph takes any length, so a longer lookback is cut.
OUTPUTS = ("forecast", "low", "high")


def export(framing: Framing, model: SavedModel[Forecaster]) -> tuple[bytes, list[str]]:
    """Return the file only once ONNX Runtime agrees with PyTorch."""
    if model.network is None:
        raise InputError(f"{model.name} is a baseline, and only cells are exported. Name one with --model.")
    built = _Builder(framing).build(model)
    onnx.checker.check_model(built, full_check=True)
    content, columns = built.SerializeToString(), len(framing.recipe.columns)
    lookback = min(framing.layout.lookback, max(CHECKED_VALUES // columns, 1))
    framing.layout.check_room(CHECKED_WINDOWS, columns)
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    shapes = [(1, lookback), (CHECKED_WINDOWS, lookback + 3)]
    worst = float(np.max([_disagreement(framing, model, session, *shape) for shape in shapes]))
    if not worst <= TOLERANCE:
        raise InputError(
            f"Nothing was written: ONNX Runtime's forecasts differ from PyTorch's by {worst:.1e} "
            f"of the target's spread, and the limit is {TOLERANCE:.0e}."
        )
    return content, [
        *(f"Input {_describe(value)}" for value in built.graph.input),
        *(f"Output {_describe(value)}" for value in built.graph.output),
        f"ONNX Runtime agrees with PyTorch to {worst:.0e} of the target's spread, on 1 window of "
        f"{lookback} steps and on {CHECKED_WINDOWS} of {lookback + 3}.",
    ]


def feed(framing: Framing, panel: Panel, origins: Rows, steps: int) -> dict[str, Any]:
    """The exported model's inputs for these windows."""
    rows = origins[:, None] + np.arange(1 - steps, 1)
    inputs: dict[str, Any] = {"history": panel.values[rows]}
    if framing.periods and panel.clock is not None:
        inputs["clock"] = panel.clock[rows]
    if framing.recipe.known:
        inputs["known"] = panel.known[origins[:, None] + framing.layout.leads]
    if len(framing.ids) > 1:
        names = [panel.ids[series] for series in panel.series_of[origins]]
        inputs["series"] = np.array([framing.ids.index(name) for name in names], dtype=np.int64)
    return inputs


class _Builder:
    """Mirrors `features`, `naive`, `model` and `intervals`, operator by operator."""

    def __init__(self, framing: Framing) -> None:
        self.framing, self.scaling, recipe = framing, framing.scaling, framing.recipe
        self.graph = g = Graph()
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

    def build(self, model: SavedModel[Forecaster]) -> onnx.ModelProto:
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
        metadata = {
            "model": model.name,
            "columns": recipe.columns,
            "targets": recipe.targets,
            "known": recipe.known,
            "series": framing.ids if self.series else [],
            "step": recipe.grid.span(1),
            "lookback": layout.lookback,
            "leads": layout.leads,
        }
        return g.model({key: json.dumps(value) for key, value in metadata.items()})

    def _features(self) -> Any:
        g, features = self.graph, self.framing.features
        parts = [self._level(self.history, slice(None)), self._change(self.history, 1, self.scaling.step)]
        if features.season:
            parts.append(self._change(self.past, features.season, self.scaling.seasonal))
        x = self._soften(g.Concat(*parts, axis=2))
        if not features.periods:
            return x
        clock = g.input("clock", INT64, ["batch", "steps"], "each row's local time, in seconds since 1970")
        lengths = np.array([PERIODS[name] for name in features.periods], dtype=np.int64)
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
            value = g.Where(anchors == Anchor.MEAN, g.ReduceMean(self.past, [1]), value)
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


def _disagreement(
    framing: Framing, model: SavedModel[Forecaster], session: Any, batch: int, steps: int
) -> float:
    """The largest difference, in spreads, on random walks with the training data's scales."""
    rng, scaling, recipe = np.random.default_rng(batch), framing.scaling, framing.recipe
    places = rng.integers(len(framing.ids), size=batch)
    shape = steps + framing.layout.leads[-1], len(recipe.columns)
    series = []
    for start, s in enumerate(places):
        values = scaling.centre[s] + scaling.step[s] * rng.normal(size=shape).cumsum(axis=0) / np.sqrt(steps)
        series.append(
            Series(framing.ids[s], values, np.zeros(shape, bool), recipe.grid, start * recipe.grid.step)
        )
    panel = Panel(series, recipe)
    windows, origins = framing.windows(panel), panel.starts + steps - 1
    assert model.network is not None
    forecast = windows.forecast(model.network, origins, steps)
    ours = np.stack([forecast, *interval(windows, origins, forecast, model.fitted)])
    theirs = np.stack(session.run(OUTPUTS, feed(framing, panel, origins, steps)))
    difference = np.abs(theirs - ours) / scaling.spread[places, None, : len(recipe.targets)]
    return float(difference[~np.isnan(ours)].max())


def _describe(value: onnx.ValueInfoProto) -> str:
    tensor = value.type.tensor_type
    shape = ", ".join(dim.dim_param or str(dim.dim_value) for dim in tensor.shape.dim)
    return f"{value.name}: {onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)} ({shape}), {value.doc_string}."
