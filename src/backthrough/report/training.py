"""This section shows how training went, and what it cost."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from backthrough.figures import Lines, Section, Table
from backthrough.stats.wording import FITS

_COSTS = {
    "hidden": "Units",
    "weights": "Weights",
    "epochs": "Epochs",
    "seconds": "Seconds",
    "fits": "Fits",
    "diverged": "Diverged",
}


def training_section(
    history: pd.DataFrame,
    loss_name: str,
    models: Mapping[str, Mapping[str, Any]],
    convergence: Sequence[str] = (),
) -> Section:
    if history.empty:
        return Section(title="Training", figures=[_costs(models)])
    stopping = _curves(history, "stopping").assign(part=f"Stopping loss: {loss_name}")
    training = _curves(history, "train").assign(part="Training loss", kept=False)
    curves = Lines(
        name="learning",
        title="Learning curves",
        note="A line is a cell's typical fit, whose best epoch is the median, and a band is the range of all its "
        "fits. The ring marks that best epoch, whose weights were kept.",
        data=pd.concat([stopping, training]),
        x="epoch",
        y="loss",
        by="model",
        low="low",
        high="high",
        ringed="kept",
        panel="part",
        shared_scale=False,
        x_title="Epoch",
    )
    return Section(title="Training", items=convergence, figures=[curves, _costs(models)])


def _curves(history: pd.DataFrame, column: str) -> pd.DataFrame:
    """A mean over the fits would dip wherever one of them stops, at an epoch that was the best of none."""
    keys = ["model", "epoch"]
    band = history.astype({column: float}).groupby(keys)[column].agg(low="min", high="max")
    line = history.loc[history["typical"], [*keys, "kept", column]].rename(columns={column: "loss"})
    return line.join(band, on=keys)


def _costs(models: Mapping[str, Mapping[str, Any]]) -> Table:
    costs = {label: [model.get(key) for model in models.values()] for key, label in _COSTS.items()}
    data = pd.DataFrame(costs, pd.Index(list(models), name="Model"), dtype=float)
    if not data["Diverged"].any():
        del data["Diverged"]
    return Table(
        name=FITS,
        title="Size and cost of a fit",
        note="Units are the size of a cell's memory. Weights do not count embeddings. "
        "Epochs and seconds are means over fits.",
        data=data.dropna(axis=1, how="all").round(1).reset_index(),
    )
