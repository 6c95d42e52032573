"""This section shows how training went, and what it cost."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from backthrough.figures import Lines, Section, Table

_COSTS = {"hidden": "Units", "weights": "Weights", "epochs": "Epochs", "seconds": "Seconds"}


def training_section(
    history: pd.DataFrame,
    loss_name: str,
    models: Mapping[str, Mapping[str, Any]],
    convergence: Sequence[str] = (),
) -> Section:
    if history.empty:
        return Section(title="Training")
    validation = _curves(history, "validation").assign(part=f"Validation {loss_name}")
    training = _curves(history, "train").assign(part="Training loss", kept=False)
    curves = Lines(
        name="learning",
        title="Learning curves",
        note="Lines are means over the fits that were still running, and bands their range. A ring marks an "
        f"epoch whose weights a fit kept, as its validation {loss_name} was lowest there.",
        data=pd.concat([validation, training]),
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
    epochs = history.astype({column: float}).groupby(["model", "epoch"], sort=False, as_index=False)
    return epochs.agg(loss=(column, "mean"), low=(column, "min"), high=(column, "max"), kept=("kept", "any"))


def _costs(models: Mapping[str, Mapping[str, Any]]) -> Table:
    costs = {label: [model.get(key) for model in models.values()] for key, label in _COSTS.items()}
    data = pd.DataFrame(costs, pd.Index(list(models), name="Model"), dtype=float)
    return Table(
        name="costs",
        title="Size and cost of a fit",
        note="Weights do not count embeddings. Epochs and seconds are means over fits.",
        data=data.dropna(axis=1, how="all").round(1).reset_index(),
    )
