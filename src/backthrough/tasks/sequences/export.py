"""A model becomes one ONNX file, from values in the data's units, or samples of sound, to its answers.

Each function here spells in ONNX what its namesake does in NumPy or PyTorch, on padded arrays (B, T, ...).
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from backthrough.settings.sequences import SequencesSettings
from backthrough.tasks import Arrays, SavedModel
from backthrough.tasks.sequences import baselines, features, sound
from backthrough.tasks.sequences.dataset import MOST_WHOLE_STEPS
from backthrough.tasks.sequences.network import SequenceNetwork
from backthrough.tasks.sequences.steps import CLIP, GRAIN, ColumnLayout, Scaling, Steps, stretches
from backthrough.tasks.shared.arrays import Floats
from backthrough.tasks.shared.boosted_trees import BoostedTrees
from backthrough.tasks.shared.graph import DOUBLE, FLOAT, INT64, Example, Graph, no_graph
from backthrough.tasks.shared.operators import recurrent, tree_ensemble
from backthrough.wording import listed, quoted

_TRIALS = [12], [40, 1, 7, 23]  # The file is checked on batches of these lengths.


def export(
    settings: SequencesSettings,
    layout: ColumnLayout,
    scaling: Scaling,
    model: SavedModel[SequenceNetwork],
    answers: Callable[[SavedModel[SequenceNetwork], Steps], Floats],
) -> tuple[bytes, list[str]]:
    log_mel = sound.LogMel(settings.rate, settings.bands) if settings.rate else None
    if log_mel is not None and layout.inputs != log_mel.names:
        log_mel = None  # The file then takes frames, like any other values.
    writer = _Writer(layout, scaling, log_mel)
    g, shape = writer.g, ["batch", "steps"] if settings.each_step else ["batch"]

    def single(one: SavedModel[SequenceNetwork]) -> Any:
        outputs = writer.network(one.network) if one.network else writer.baseline(one, settings.each_step)
        return (
            g.Softmax(outputs, axis=-1)
            if layout.classes
            else g.Add(g.Mul(outputs, layout.spread), layout.centre)
        )

    answer, shifts = g.blended(model, single), [0.0]
    if layout.classes:
        meaning = f"of {listed(map(quoted, layout.classes), 30)}"
        g.output("probabilities", answer, [*shape, len(layout.classes)], meaning)
    else:
        shifts += model.fitted["interval"].tolist()
        ends = {end: f"the {end} end of its {settings.interval:.0%} interval" for end in ("low", "high")}
        for (name, meaning), shift in zip(
            ({"prediction": quoted(layout.target)} | ends).items(), shifts, strict=True
        ):
            g.output(name, g.Add(g.Squeeze(answer, [-1]), shift), [*shape], meaning)

    def example(lengths: list[int]) -> Example:
        inputs, raw = _random_inputs(np.array(lengths), scaling, log_mel)
        ours, cases = answers(model, scaling(raw)), (raw.owner, raw.position) if settings.each_step else ...
        return Example(inputs, [ours + shift for shift in shifts], layout.spread, cases)

    about = {"model": model.name, "columns": layout.inputs, "classes": layout.classes, "rate": settings.rate}
    return g.checked(
        about, map(example, _TRIALS), "in probability" if layout.classes else "of the target's spread"
    )


def _random_inputs(
    lengths: Any, scaling: Scaling, log_mel: sound.LogMel | None
) -> tuple[dict[str, Any], Steps]:
    """Make random sequences of these lengths, both as the file takes them and as `predict` does."""
    rng, gaps = np.random.default_rng(0), None
    if log_mel is None:
        spread = 1 / np.where(scaling.factor > 0, scaling.factor, 1)
        values = given = scaling.centre + spread * rng.normal(size=(lengths.sum(), len(spread)))
        values[rng.random(values.shape) < 0.1] = np.nan
        counts = lengths
    else:
        counts = log_mel.width + (lengths - 1) * log_mel.hop + rng.integers(log_mel.hop, size=len(lengths))
        given = rng.normal(0, 0.03, counts.sum())
        values = np.concatenate([log_mel(each) for each in np.split(given, counts.cumsum()[:-1])])

    def padded(rows: Floats) -> Any:
        return (
            stretches(rows, counts.cumsum() - counts, counts, fill=3.0).transpose(0, 1).contiguous().numpy()
        )

    inputs = {"values" if log_mel is None else "sound": padded(given), "lengths": counts.astype(np.int64)}
    if scaling.timed:
        gaps = scaling.usual_gap * rng.exponential(size=lengths.sum())
        inputs["gaps"], gaps[lengths.cumsum() - lengths] = padded(gaps), np.nan
    return inputs, Steps(values, lengths, gaps)


class _Writer:
    """Once made, it has the graph's inputs, and `x` (B, T, width) is what `Scaling` makes of them."""

    def __init__(self, layout: ColumnLayout, scaling: Scaling, log_mel: sound.LogMel | None) -> None:
        self.g = g = Graph()
        if log_mel is None:
            meaning = f"oldest first, with NaN where missing: {listed(map(quoted, layout.inputs), 30)}"
            values = g.input("values", DOUBLE, ["batch", "steps", len(layout.inputs)], meaning)
            self.lengths = g.input(
                "lengths", INT64, ["batch"], "each sequence's steps, after which all is padding"
            )
        else:
            values, self.lengths = self._log_mel(log_mel)
        self.time = self._count_along(values)
        self.real = g.Unsqueeze(g.Less(self.time, g.Unsqueeze(self.lengths, [1])), [2])
        self.x = g.Where(self.real, self._scaled(values, scaling), 0.0)

    def _count_along(self, value: str) -> Any:
        return self.g.Range(0, self.g.Gather(self.g.Shape(value), 1), 1)

    def _double(self, value: str) -> Any:
        return self.g.Cast(value, to=DOUBLE)

    def _log_mel(self, mel: sound.LogMel) -> tuple[Any, Any]:
        g = self.g
        samples = g.input(
            "sound", DOUBLE, ["batch", "samples"], f"one channel at {mel.rate:,} Hz, from -1 to 1"
        )
        counts = g.input("lengths", INT64, ["batch"], "each sound's samples, after which all is padding")
        samples = g.Where(g.Less(self._count_along(samples), g.Unsqueeze(counts, [1])), samples, 0.0)

        def count(samples: str) -> Any:
            return g.Add(g.Div(g.Max(g.Sub(samples, mel.width), 0), mel.hop), 1)

        starts = g.Mul(g.Range(0, count(g.Gather(g.Shape(samples), 1)), 1), mel.hop)
        places = g.Add(g.Unsqueeze(starts, [1]), np.arange(mel.width, dtype=np.int64))
        frames = g.Gather(g.Pad(samples, [0, 0, 0, mel.width]), places, axis=1)
        # The angles are made in the graph, as a table of them at a high rate would be most of the file.
        angles = g.Mul(
            np.arange(mel.width)[:, None] * 2 * np.pi / mel.size, np.arange(len(mel.filters), dtype=float)
        )
        waves = [
            g.MatMul(g.Mul(frames, mel.window), g.Sin(g.Add(angles, phase))) for phase in (0.0, np.pi / 2)
        ]
        power = g.MatMul(g.Add(*(g.Mul(wave, wave) for wave in waves)), mel.filters)
        return g.Log(g.Add(power, sound.FLOOR)), count(counts)

    def _scaled(self, values: str, scaling: Scaling) -> Any:
        g = self.g

        def rounded(value: str) -> Any:
            return g.Div(g.Round(g.Mul(g.Min(g.Max(value, -CLIP), CLIP), float(GRAIN))), float(GRAIN))

        seen = g.Equal(values, values)
        scaled = g.Where(seen, rounded(g.Mul(g.Sub(values, scaling.centre), scaling.factor)), 0.0)
        # The nth value that is seen goes to slot n, from which every step up to the next one reads it.
        ones = g.Cast(seen, to=INT64)
        slot, empty = g.CumSum(ones, 1), g.Pad(g.Mul(scaled, 0.0), [0, 1, 0, 0, 0, 0])
        parts = [g.GatherElements(g.ScatterElements(empty, g.Mul(slot, ones), scaled, axis=1), slot, axis=1)]
        if scaling.masked.any():
            parts.append(g.Gather(self._double(g.Not(seen)), np.flatnonzero(scaling.masked), axis=2))
        if scaling.timed:
            meaning = (
                "the time since the step before, in seconds or the time's own unit; the first is not read"
            )
            gaps = g.input("gaps", DOUBLE, ["batch", "steps"], meaning)
            ratio = g.Where(g.Greater(self.time, 0), g.Div(gaps, scaling.usual_gap), 1.0)
            parts.append(g.Unsqueeze(rounded(g.Log(g.Div(g.Add(ratio, 1.0), 2.0))), [2]))
        return g.Concat(*parts, axis=2)

    def network(self, network: SequenceNetwork) -> Any:
        g, layer = self.g, network.recurrent
        value, cells = g.Transpose(g.Cast(self.x, to=FLOAT), perm=[1, 0, 2]), iter(layer.cells)
        for cell in cells:
            ways = [recurrent(g, value, cell)]
            if layer.bidirectional:
                backwards = recurrent(g, g.ReverseSequence(value, self.lengths), next(cells))
                ways.append(g.ReverseSequence(backwards, self.lengths))
            value = g.Concat(*ways, axis=2)
        ways = [g.Where(self.real, g.Transpose(way, perm=[1, 0, 2]), np.float32(0)) for way in ways]
        value = g.Concat(*ways, axis=2)
        if network.pooling == "mean":
            value = g.Div(
                g.ReduceSum(value, [1], keepdims=0), g.Cast(g.Unsqueeze(self.lengths, [1]), to=FLOAT)
            )
        elif network.pooling == "max":
            value = g.Relu(g.ReduceMax(value, [1], keepdims=0))
        elif network.pooling == "last":
            last = g.GatherND(ways[0], g.Unsqueeze(g.Sub(self.lengths, 1), [1]), batch_dims=1)
            value = g.Concat(last, *(g.Gather(way, 0, axis=1) for way in ways[1:]), axis=1)
        return self._double(g.linear(value, network.head))

    def baseline(self, model: SavedModel[SequenceNetwork], each_step: bool) -> Any:
        if model.name not in (*baselines.CONSTANTS, "summary", "rocket", "boosted"):
            raise no_graph(model.name)
        g, fitted, bias = self.g, model.fitted, model.fitted["bias"].astype(np.float64)
        cases = g.Shape(self.x, end=1 + each_step)
        if model.name in baselines.CONSTANTS:
            return g.Expand(bias, g.Concat(cases, [1], axis=0))
        x = self._rocket(fitted) if model.name == "rocket" else g.Cast(self._summaries(each_step), to=FLOAT)
        if model.name != "boosted":
            return g.Add(g.MatMul(self._double(x), fitted["weights"]), bias)
        trees = BoostedTrees.restore(fitted)
        outputs = g.Pad(tree_ensemble(g, g.Flatten(x, axis=2), trees), [0, len(bias) - len(trees.base), 0, 0])
        return g.Reshape(self._double(outputs), g.Concat(cases, [len(bias)], axis=0))

    def _summaries(self, each_step: bool) -> Any:
        g, x = self.g, self.x
        totals, squares = (g.CumSum(g.Pad(each, [0, 1, 0, 0, 0, 0]), 1) for each in (x, g.Mul(x, x)))
        # `end` is (B, 1) for sequences and (B, T, 1) for steps, and so is every `first`.
        end = g.Unsqueeze(self.lengths, [1])
        if each_step:
            end = g.Expand(g.Unsqueeze(g.Add(self.time, 1), [1]), g.Shape(self.real))

        def mean(first: str, end: str, sums: str = totals) -> Any:
            total = g.Sub(g.GatherND(sums, end, batch_dims=1), g.GatherND(sums, first, batch_dims=1))
            return g.Div(total, self._double(g.Sub(end, first)))

        def spread(first: str) -> Any:
            return g.Sqrt(
                g.Max(g.Sub(mean(first, end, squares), g.Mul(mean(first, end), mean(first, end))), 0.0)
            )

        def back(span: int) -> Any:
            return g.Max(g.Sub(end, span), 0)

        if each_step:
            means = [mean(back(span), end) for span in features.SPANS]
            parts = [x, *means[:-1], g.Sub(means[1], means[-1]), spread(back(features.SPREAD_SPAN))]
        else:
            start, count = g.Mul(end, 0), features.SEGMENTS
            parts = [mean(start, end), spread(start)]
            parts += [g.ReduceMin(g.Where(self.real, x, CLIP), [1], keepdims=0)]
            parts += [g.ReduceMax(g.Where(self.real, x, -CLIP), [1], keepdims=0)]
            for at in range(count):
                parts.append(
                    mean(g.Div(g.Mul(end, at), count), g.Div(g.Add(g.Mul(end, at + 1), count - 1), count))
                )
        return g.Concat(*parts, g.Log(self._double(end)), axis=-1)

    def _rocket(self, fitted: Arrays) -> Any:
        g, shares = self.g, []
        x, real = (
            g.Transpose(g.Cast(self.x, to=FLOAT), perm=[0, 2, 1]),
            g.Unsqueeze(g.Squeeze(self.real, [2]), [1, 2]),
        )
        lengths = g.Cast(g.Unsqueeze(self.lengths, [1]), to=FLOAT)
        for at, dilation in enumerate(np.minimum(fitted["dilations"], MOST_WHOLE_STEPS).tolist()):
            weights, pads = features.weights_of(fitted["channels"][at]), [features.TAPS // 2 * dilation] * 2
            output = g.Unsqueeze(g.Conv(x, weights, dilations=[dilation], pads=pads), [1])
            above = g.Cast(g.And(g.Greater(output, fitted["thresholds"][at][..., None]), real), to=FLOAT)
            shares.append(g.Div(g.Flatten(g.ReduceSum(above, [3], keepdims=0)), lengths))
        return g.Concat(*shares, axis=1)
