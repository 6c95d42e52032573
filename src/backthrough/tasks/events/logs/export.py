"""A model of a log becomes one ONNX file, from a case's events so far to the probabilities of the next."""

import json
from collections.abc import Sequence

import numpy as np
import torch

from backthrough.errors import InputError
from backthrough.tasks.events.logs.cases import MARKER
from backthrough.tasks.events.logs.models import LogModel, Network
from backthrough.tasks.shared.graph import DOUBLE, FLOAT, INT64, Graph, describe, recurrent, session_for

TOLERANCE = 1e-4
MOST_CODES_IN_A_TABLE = 200  # A baseline is written out for every pair of codes.

_CHECKS = (1, 0), (7, 1), (3, 40)  # Each has so many cases of so many events.


@torch.no_grad()
def export(model: LogModel, name: str, names: Sequence[str]) -> tuple[bytes, list[str]]:
    """Return the file only once ONNX Runtime agrees with PyTorch."""
    g, width = Graph(), len(names)
    meaning = (
        f"oldest first, each as its place in the metadata's list `events`, or {width - 2} if it is not there"
    )
    events = g.input("events", INT64, ["batch", "steps"], meaning)
    column = g.Concat(g.Shape(events, end=1), [1], axis=0)
    codes = g.Concat(g.Expand([width + MARKER], column), events, axis=1)
    if isinstance(model, Network):
        chances = _network(g, model, codes, column)
    else:
        chances = _table(g, model, g.Concat(g.Expand([width + MARKER], column), codes, axis=1), width)
    meaning = "of each entry of `events` being next; the last two are any other event, and the end"
    g.output("probabilities", g.Cast(chances, to=DOUBLE), ["batch", width], meaning)
    file = g.model({"model": json.dumps(name), "events": json.dumps(list(names))})

    session, rng, differences = session_for(file), np.random.default_rng(0), []
    unit = model.gap_scale[0] if isinstance(model, Network) and model.gap_scale else 1.0
    for count, steps in _CHECKS:
        read = rng.integers(width + MARKER, size=(count, steps + 1))
        gaps = np.where(rng.random(read.shape) < 0.2, np.nan, unit * rng.lognormal(3, 3, read.shape))
        read[:, 0], gaps[:, :2] = width + MARKER, np.nan
        given = {"events": read[:, 1:], "gaps": gaps[:, 1:]}
        (theirs,) = session.run(None, {value.name: given[value.name] for value in file.graph.input})
        ours = model(torch.from_numpy(read), torch.from_numpy(gaps).float()).softmax(1).numpy()
        differences.append(np.abs(theirs - ours).max())
    if not (worst := np.max(differences)) <= TOLERANCE:
        raise InputError(
            f"Nothing was written: ONNX Runtime's probabilities differ from PyTorch's by {worst:.1e}, "
            f"and the limit is {TOLERANCE:.0e}."
        )
    return file.SerializeToString(), [
        *(f"Input {describe(value)}" for value in file.graph.input),
        *(f"Output {describe(value)}" for value in file.graph.output),
        f"ONNX Runtime agrees with PyTorch to {worst:.0e}, on random cases of up to {_CHECKS[-1][1]} events.",
    ]


def _network(g: Graph, model: Network, codes: str, column: str) -> str:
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
    x = g.Transpose(x, perm=[1, 0, 2])
    for cell in model.recurrent.cells:
        x = recurrent(g, x, cell)
    outputs = g.linear(g.Gather(x, -1, axis=0), model.head)
    return str(g.Softmax(g.Gemm(outputs, table, model.log_rates, transB=1), axis=1))


def _table(g: Graph, model: LogModel, codes: str, width: int) -> str:
    if width > MOST_CODES_IN_A_TABLE:
        raise InputError(
            f"A baseline can be exported with {MOST_CODES_IN_A_TABLE - 2} events at most, and this one has "
            f"{width - 2:,}. Export a cell, or use `predict`."
        )
    every_pair = torch.cartesian_prod(torch.arange(width), torch.arange(width))
    table = model.logits(every_pair).softmax(1).view(width, width, width)
    return str(g.GatherND(table, g.Slice(codes, [-2], [2**62], [1])))
