"""A model of a log becomes one ONNX file, from a case's events so far to the probabilities of the next."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from backthrough.tasks import SavedModel
from backthrough.tasks.events.logs.models import LogModel, LogNetwork, LogTable
from backthrough.tasks.events.logs.traces import MARKER
from backthrough.tasks.shared.graph import DOUBLE, FLOAT, INT64, Example, Graph, no_graph
from backthrough.tasks.shared.operators import last_output

_CHECKS = (1, 0), (7, 1), (3, 40)  # Each has so many cases of so many events.


@torch.no_grad()
def export(
    model: SavedModel[Any], predictor: Callable[[SavedModel[Any]], LogModel], names: Sequence[str]
) -> tuple[bytes, list[str]]:
    g, width = Graph(), len(names)
    meaning = (
        f"oldest first, each as its place in the metadata's list `events`, or {width - 2} if it is not there"
    )
    events = g.input("events", INT64, ["batch", "steps"], meaning)
    column = g.Concat(g.Shape(events, end=1), [1], axis=0)
    marker = g.Expand([width + MARKER], column)
    codes, parts = g.Concat(marker, events, axis=1), []

    def single(one: SavedModel[Any]) -> Any:
        parts.append(part := predictor(one))
        if isinstance(part, LogTable):
            return _table(g, part, g.Concat(marker, codes, axis=1), column)
        if not isinstance(part, LogNetwork):
            raise no_graph(one.name)
        return g.Cast(_network(g, part, codes, column), to=DOUBLE)

    meaning = "of each entry of `events` being next; the last two are any other event, and the end"
    g.output("probabilities", g.blended(model, single), ["batch", width], meaning)

    whole, rng, examples = predictor(model), np.random.default_rng(0), []
    unit = next((part.gap_scale[0] for part in parts if isinstance(part, LogNetwork) and part.gap_scale), 1.0)
    rates = (
        parts[0].log_rates[:MARKER].double().softmax(0).numpy()
    )  # Common events reach the table's longer contexts.
    for count, steps in _CHECKS:
        read = rng.choice(len(rates), (count, steps + 1), p=0.8 * rates + 0.2 / len(rates))
        gaps = np.where(rng.random(read.shape) < 0.2, np.nan, unit * rng.lognormal(3, 3, read.shape))
        read[:, 0], gaps[:, :2] = width + MARKER, np.nan
        ours = whole(torch.from_numpy(read), torch.from_numpy(gaps).float()).softmax(1).numpy()
        examples.append(Example({"events": read[:, 1:], "gaps": gaps[:, 1:]}, [ours]))
    return g.checked({"model": model.name, "events": list(names)}, examples, "in probability")


def _network(g: Graph, model: LogNetwork, codes: str, column: str) -> str:
    table = g.Identity(model.embedding.weight)  # It is stored once, for the input and the output.
    x = g.Gather(table, codes)
    if model.gap_scale is not None:
        meaning = "the time since the event before, in seconds or in the log's own numbers; NaN if unknown"
        gaps = g.input("gaps", DOUBLE, ["batch", "steps"], meaning)
        # The marker has no gap, and nor has the first event, whatever is given for it.
        gaps = g.Concat(g.Expand([np.nan], g.Mul(column, [1, 2])), g.Slice(gaps, [1], [2**62], [1]), axis=1)
        gaps = g.Unsqueeze(g.Slice(gaps, [0], g.Shape(codes, start=1), [1]), [2])
        unit, spread = model.gap_scale
        size, known = g.Div(g.Log(g.Add(g.Div(gaps, unit), 1.0)), spread), g.Less(gaps, np.inf)
        time = g.Concat(g.Where(known, size, 0.0), g.Cast(known, to=DOUBLE), axis=2)
        x = g.Concat(x, g.Cast(time, to=FLOAT), axis=2)
    outputs = g.linear(last_output(g, x, model.recurrent), model.head)
    return str(g.Softmax(g.Gemm(outputs, table, model.log_rates, transB=1), axis=1))


def _table(g: Graph, model: LogTable, codes: str, column: str) -> Any:
    """Do what `Transitions.spread` does, with a list of the table's entries, so that the file stays sparse."""
    chances = g.Expand(model.log_rates.double().exp(), column)
    for level in model.table.levels:
        powers = model.table.symbols ** np.arange(level.length, dtype=np.int64)
        key = g.ReduceSum(g.Mul(g.Slice(codes, [-level.length], [2**62], [1]), powers), [1])
        found, entries = g.Cast(g.Equal(key, level.keys.astype(np.int64)), to=DOUBLE), level.shares.tocoo()
        chances = g.Mul(chances, g.Add(g.MatMul(found, level.leftover[:-1, None] - 1), 1.0))
        shares = g.Mul(g.Gather(found, entries.row, axis=1), entries.data)
        chances = g.ScatterElements(chances, g.Expand(entries.col, column), shares, axis=1, reduction="add")
    return g.Div(chances, g.ReduceSum(chances, [1]))
