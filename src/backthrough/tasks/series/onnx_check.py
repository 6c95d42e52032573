"""An ONNX file is handed over only once ONNX Runtime has reproduced PyTorch's forecasts with it."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from backthrough.errors import InputError
from backthrough.tables import Recipe, Series
from backthrough.tasks.series.layout import Layout
from backthrough.tasks.series.panel import Panel
from backthrough.tasks.shared.arrays import Floats
from backthrough.tasks.shared.graph import Model, describe, session_for

TOLERANCE = 1e-4  # This is a share of the target's spread.
WINDOWS = 7


class Example(NamedTuple):
    inputs: Mapping[str, object]  # Those that the graph does not take are left out.
    outputs: Sequence[Floats]  # PyTorch gave these, each (B, L, K, ...).
    spread: Floats  # (B, K)


def checked(
    model: Model, lookback: int, example: Callable[[int, int], Example], longer: int = 0
) -> tuple[bytes, list[str]]:
    """Return the file and lines about it. `example` makes so many windows of so many steps."""
    session, differences, most = session_for(model), [], lookback + longer + 3
    for inputs, outputs, spread in (example(1, lookback), example(WINDOWS, most)):
        results = session.run(None, {value.name: inputs[value.name] for value in model.graph.input})
        for ours, theirs in zip(outputs, results, strict=True):
            shape = *ours.shape[:3], -1
            difference = np.abs(theirs - ours).reshape(shape) / spread[:, None, :, None]
            differences.append(difference[~np.isnan(ours).reshape(shape)])
    worst = float(np.concatenate(differences).max())
    if not worst <= TOLERANCE:
        raise InputError(
            f"Nothing was written: ONNX Runtime's forecasts differ from PyTorch's by {worst:.1e} "
            f"of the target's spread, and the limit is {TOLERANCE:.0e}."
        )
    return model.SerializeToString(), [
        *(f"Input {describe(value)}" for value in model.graph.input),
        *(f"Output {describe(value)}" for value in model.graph.output),
        f"ONNX Runtime agrees with PyTorch to {worst:.0e} of the target's spread, on 1 window of "
        f"{lookback} steps and on {WINDOWS} of {most}.",
    ]


def random_walks(
    recipe: Recipe, layout: Layout, ids: Sequence[str | None], centres: Floats, moves: Floats, steps: int
) -> Panel:
    """Make a series for each of `ids` that holds one window of `steps` rows and its leads."""
    layout.check_room(len(ids), len(recipe.columns))
    rng, grid = np.random.default_rng(len(ids)), recipe.grid
    shape = steps + layout.leads[-1], len(recipe.columns)
    series = []
    for index, (name, centre, move) in enumerate(zip(ids, centres, moves, strict=True)):
        values = centre + move * rng.normal(size=shape).cumsum(axis=0) / np.sqrt(steps)
        series.append(Series(name, values, np.zeros(shape, bool), grid, index * grid.step))
    return Panel(series, recipe)


def metadata(
    name: str, recipe: Recipe, layout: Layout, ids: Sequence[str | None], **more: object
) -> dict[str, str]:
    """Say, as JSON, all that a program needs to feed the file without this package."""
    values = {
        "model": name,
        "columns": recipe.read,
        "targets": recipe.targets,
        "known": recipe.known,
        "series": ids if len(ids) > 1 else [],
        "step": recipe.grid.span(1),
        "lookback": layout.lookback,
        "leads": layout.leads,
    }
    return {key: json.dumps(value) for key, value in (values | more).items()}
