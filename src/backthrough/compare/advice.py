"""What to change, from the learning curves and from the gradient's flow."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from backthrough import flow
from backthrough.tasks import AnyTask, Fit
from backthrough.training.history import History

NOTABLE = 0.03  # a share of the validation loss


def advise(
    task: AnyTask, fits: Sequence[Fit], models: Mapping[str, Mapping[str, Any]], best: str, cell: str | None
) -> list[str]:
    """`best` is the model, and `cell` the cell, that did best on validation data."""
    # A remedy that the task has no option for keeps its default.
    remedies = {k: v for k, v in task.settings.to_dict().items() if k in ("clip", "init", "truncate")}
    from_flow = flow.advise(
        {fit.name: fit.flow for fit in fits if fit.flow},
        best=cell,
        beaten_by=best if models[best]["kind"] == "baseline" else None,
        diverged=[name for name, model in models.items() if model["kind"] == "cell" and model["diverged"]],
        **remedies,
    )
    histories = [fit.history for fit in fits if fit.name == cell and fit.outcome]
    from_curves = training_advice(task, cell, histories) if cell else None
    return [*from_flow, from_curves] if from_curves else from_flow


def training_advice(task: AnyTask, cell: str, histories: Sequence[History]) -> str | None:
    """Whether the median fit of a cell overfits, or was stopped while it was still learning."""
    settings, loss = task.settings, f"validation {task.loss_name}"
    curves = [[epoch.validation_loss for epoch in history.epochs] for history in histories]
    curves = [curve for curve in curves if min(curve) > 0]
    if not curves:
        return None
    rise = statistics.median(curve[-1] / min(curve) - 1 for curve in curves)
    best_epoch = statistics.median_low(curve.index(min(curve)) + 1 for curve in curves)
    if rise > NOTABLE and best_epoch <= settings.epochs / 2:
        dropout = min(settings.dropout + 0.2, (1 + settings.dropout) / 2)
        return (
            f"{cell} overfits: its {loss} was lowest at epoch {best_epoch}, and then rose by {rise:.0%}. "
            f"Try `--dropout {dropout:.2g}`, a smaller model, or more data."
        )
    # Every fit gains a little as the learning rate dies away, so only a large gain counts.
    gain = statistics.median(1 - min(curve) / min(curve[: (len(curve) + 1) // 2]) for curve in curves)
    if gain > 3 * NOTABLE and best_epoch > 0.8 * settings.epochs:
        return (
            f"{cell} was still learning: its {loss} fell by {gain:.0%} in the second half of training. "
            f"Try `--epochs {2 * settings.epochs}`."
        )
    return None
