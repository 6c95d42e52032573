"""What to change, from the tests, the learning curves and the gradient's flow."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from backthrough import flow, uses
from backthrough.compare.usage import Usage
from backthrough.stats import Verdict
from backthrough.tasks import AnyTask, Fit
from backthrough.tasks.records import typical
from backthrough.wording import Sentence

NOTABLE = 0.09  # The stopping loss moves by a smaller share than this from one epoch to the next by chance.
CURVES = "learning"
FEWEST_EPOCHS = 3  # A shorter curve shows no trend.

_NO_GAIN = (
    "As no model was shown to beat the strongest trivial baseline, this run gives no ground to choose a cell, a "
    "window or a size. More data could reveal a small gain, and other inputs may give a larger one."
)


class Ending(NamedTuple):
    """An ending says how a cell's training went, and what to try if that was not well."""

    finding: str
    remedy: str = ""


def advise(
    task: AnyTask,
    fits: Sequence[Fit],
    models: Mapping[str, Mapping[str, Any]],
    verdict: Verdict,
    cell: str | None,
    usage: Usage | None = None,
) -> list[str]:
    """Advise on `cell`, which did best among the cells on validation data."""
    own = [fit for fit in fits if fit.name == cell and fit.outcome]
    # Flow is measured on a cell's first fit. A remedy that the task has no option for keeps its default.
    used = settings_of(task, own[0]) if own else task.settings.to_dict()
    advice = [_NO_GAIN] if verdict.learned is False else []
    if own and (ending := ending_of(task, typical(own), verdict)).remedy:
        why = f" It might then overtake {verdict.best}." * (models[verdict.best]["kind"] == "baseline")
        advice.append(Sentence(f"{ending.finding} {ending.remedy}{why}", CURVES))
    memory: dict[str, Any] = {}
    change, window = uses.window_advice(usage.use) if usage else (0, "")
    if usage:
        history = usage.history_of(cell)
        use = usage.use
        further = (use.model, use.history.needed) if use.history.outreaches(history) else None
        memory = {"needed": history.needed, "further": further, "enough": change < 0}
    advice += flow.advise(
        {fit.name: fit.flow for fit in fits if fit.flow},
        best=cell,
        **memory,
        diverged=[name for name, model in models.items() if model["kind"] == "cell" and model["diverged"]],
        **{name: used[name] for name in ("clip", "init", "truncate") if name in used},
    )
    return [*advice, window] if change else advice


def settings_of(task: AnyTask, fit: Fit) -> dict[str, Any]:
    """Give the values that a cell was trained with."""
    return {**task.settings.to_dict(), **fit.settings}


def convergence(task: AnyTask, fits: Sequence[Fit], verdict: Verdict) -> list[str]:
    """Say of each of these fits whether its training converged."""
    return [Sentence(ending_of(task, fit, verdict).finding, CURVES) for fit in fits]


def ending_of(task: AnyTask, fit: Fit, verdict: Verdict) -> Ending:
    """Judge by a fit's curve whether its cell converged, overfits, or may gain from more epochs."""
    cell, used = fit.name, settings_of(task, fit)
    curve = [epoch.validation_loss for epoch in fit.history.epochs]
    best, epochs = curve.index(min(curve)) + 1, used["epochs"]
    lowest = f"its stopping loss was lowest at epoch {best}"
    if min(curve) <= 0:
        return Ending(f"{cell} converged: its stopping loss reached 0.")
    # Every fit gains a little as the learning rate dies away, so only a large gain counts.
    gain = 1 - min(curve) / min(curve[: (len(curve) + 1) // 2])
    late, fell = best > 0.8 * epochs, f"{lowest}, having fallen by {gain:.1%} in the second half of training"
    if late and gain > NOTABLE:
        return Ending(f"{cell} may gain from longer training: {fell}.", f"Try `--epochs {2 * epochs}`.")
    if epochs < FEWEST_EPOCHS:
        return Ending(f"{cell} had too few epochs to tell whether it converged.")
    if any(each.first == cell and each.tested for each in verdict.gains) and not verdict.beats_nothing(cell):
        return Ending(f"{cell} was not shown to beat the trivial baseline, {verdict.bar}; {lowest}.")
    if (rise := curve[-1] / min(curve) - 1) > NOTABLE and best <= epochs / 2:
        dropout = min(used["dropout"] + 0.2, (1 + used["dropout"]) / 2)
        return Ending(
            f"{cell} overfits: {lowest}, and then rose by {rise:.0%}.",
            f"Try `--dropout {dropout:.2g}`, a smaller model, or more data.",
        )
    if late:
        return Ending(f"{cell} had nearly converged: {fell}.")
    return Ending(f"{cell} converged: {lowest}, and later epochs did not improve on that.")
