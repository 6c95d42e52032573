"""A cell becomes a C function, from one window in the data's units to its forecasts and quantiles."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backthrough.streaming import WindowModel
from backthrough.tasks.series.forecasts import Model
from backthrough.tasks.series.model import whole_layer
from backthrough.tasks.series.precedents import lessons_from
from backthrough.tasks.series.predict import window_outputs
from backthrough.tasks.series.preprocessing import Preprocessing
from backthrough.tasks.series.view import Batch, View
from backthrough.wording import quoted

TOLERANCE = 1e-4  # of the target's spread
MOST_COMPARED = 10_000  # An index is compared with every place, so a large one becomes slices.
_SOME_TIME = 1_700_000_000


class _InDoubles(TorchFunctionMode):
    """Under this mode nothing is rounded to float32, and the layer's last output is the one given."""

    def __init__(self, output: Tensor | None = None) -> None:
        self.output = output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is whole_layer:
            return self.output
        if func is Tensor.remainder:  # It is taken only of whole numbers, for which this is exact.
            whole, divisor = args[0].double(), torch.as_tensor(args[1]).double()
            return (whole - (whole / divisor).floor() * divisor).to(args[0].dtype)
        if (
            func is Tensor.index_select and args[1] == 0
        ):  # A product with a table's infinite bounds would be NaN.
            chosen = torch.arange(len(args[0])) == args[2]
            return args[0].where(chosen.view(-1, *[1] * (args[0].dim() - 1)), 0).sum(0, keepdim=True)
        if func is Tensor.index_select and args[0].shape[args[1]] * len(args[2]) > MOST_COMPARED:
            x, axis, index = args[0], args[1], args[2].numpy()
            runs = np.split(index, np.flatnonzero(np.diff(index) != 1) + 1)
            return torch.cat([x.narrow(axis, int(run[0]), len(run)) for run in runs], axis)
        return (Tensor.double if func is Tensor.float else func)(*args, **kwargs or {})


@torch.no_grad()
def window_model_of(preprocessing: Preprocessing, model: Model) -> WindowModel:
    assert model.network is not None
    wide, example = replace(model, network=copy.deepcopy(model.network).double()), _example(preprocessing)

    def outputs(model: Model, named: Mapping[str, Tensor], batch: Batch) -> dict[str, Tensor]:
        if preprocessing.layout.precedents:
            rows = torch.cat([named[name] for name in ("earlier", "history") if name in named])[None]
            targets = len(preprocessing.recipe.targets)
            batch = batch._replace(lessons=lessons_from(preprocessing.layout, rows, batch.known, targets))
        return {name: each[0] for name, each in window_outputs(preprocessing, model, batch, {}).items()}

    def before(named: Mapping[str, Tensor]) -> Tensor:
        with _InDoubles():
            return View(preprocessing, _batch(named, lambda clock: clock), unseen=True).steps()[0]

    def after(named: Mapping[str, Tensor], output: Tensor) -> dict[str, Tensor]:
        with _InDoubles(output[None]):
            return outputs(wide, named, _batch(named, lambda clock: clock))

    expected, recipe = outputs(model, example, _batch(example, Tensor.long)), preprocessing.recipe
    spread = torch.from_numpy(preprocessing.scaling.spread[len(preprocessing.ids) - 1, : len(recipe.targets)])
    allowed = {
        name: (TOLERANCE * spread).view(-1, *[1] * (each.dim() - 2)).expand_as(each)
        for name, each in expected.items()
    }
    settings, ids = (
        preprocessing.settings,
        ", ".join(f"{k} {quoted(name)}" for k, name in enumerate(preprocessing.ids)),
    )
    leads = ", ".join(map(str, preprocessing.layout.leads))
    meanings = {
        "history": f"has a row every {recipe.grid.span(1)}, oldest first, of {_names(recipe.read)}",
        "earlier": "has the rows before those, with NAN for any that you lack",
        "clock": "has each row's local time, in seconds since 1970",
        "known": f"has, at each lead's time, {_names(recipe.known)}",
        "series": f"is -1 for a series that training never saw, or else {ids}",
        "forecast": f"has {_names(recipe.targets)} at the leads {leads}",
        "low": f"and `high` are the ends of its {100 * settings.interval:g}% interval",
        "quantiles": f"are at {', '.join(f'{level:g}' for level in settings.quantiles)}",
    }
    notes = [f"`{name}` {meaning}." for name, meaning in meanings.items() if name in {*example, *expected}]
    return WindowModel(before, model.network.layer, after, example, expected, allowed, notes)


def _batch(named: Mapping[str, Tensor], as_clock: Callable[[Tensor], Tensor]) -> Batch:
    history = named["history"][None]
    clock, known, series = (
        named[name][None] if name in named else None for name in ("clock", "known", "series")
    )
    return Batch(
        history,
        clock if clock is None else as_clock(clock),
        known,
        series if series is None else series.long(),
    )


def _example(preprocessing: Preprocessing) -> dict[str, Tensor]:
    """Make a random walk like the last of the training series."""
    recipe, scaling, steps, leads = (
        preprocessing.recipe,
        preprocessing.scaling,
        preprocessing.layout.lookback,
        len(preprocessing.layout.leads),
    )
    last, reach = len(preprocessing.ids) - 1, preprocessing.layout.reach
    noise = np.random.default_rng(0).normal(size=(reach + leads, len(recipe.columns)))
    values = scaling.centre[last] + scaling.step[last] * noise.cumsum(0) / np.sqrt(reach)
    read = torch.from_numpy(values[:, len(recipe.columns) - len(recipe.read) :])
    example = {"history": read[reach - steps : reach]}
    if reach > steps:
        example["earlier"] = read[: reach - steps]
    if preprocessing.periods:
        example["clock"] = _SOME_TIME + torch.arange(steps).double() * round(recipe.grid.seconds or 0)
    if recipe.known:
        example["known"] = read[reach:, -len(recipe.known) :]
    if len(preprocessing.ids) > 1:
        example["series"] = torch.tensor(len(preprocessing.ids) - 1.0).double()
    return example


def _names(names: Iterable[str]) -> str:
    return ", ".join(map(quoted, names))
