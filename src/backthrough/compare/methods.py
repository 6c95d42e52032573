"""The parts of the methods paragraph that every task has: the training and the tests that were carried out."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from backthrough.compare.advice import settings_of
from backthrough.report.terms import spelled
from backthrough.stats import Verdict
from backthrough.stats.wording import listed
from backthrough.tasks import AnyTask, Fit
from backthrough.wording import counted

# Each option has its phrase, and the value at which it goes unmentioned.
_CHOICES: dict[str, tuple[str, object]] = {
    "learning_rate": ("a peak learning rate of {}", None),
    "weight_decay": ("weight decay of {}", None),
    "batch_size": ("{} cases a batch", None),
    "clip": ("gradients clipped to a norm of {}", 0),
    "dropout": ("dropout of {}", 0),
    "layers": ("{} stacked layers", 1),
    "recurrent_dropout": ("recurrent dropout of {}", 0),
    "init": ("{} initialisation", "default"),
    "truncate": ("backpropagation truncated to {} steps", None),
}


def training_methods(task: AnyTask, fits: Sequence[Fit]) -> str:
    """Describe the cells' training from their fits. A value that differs between fits is given as a range."""
    cells = [fit for fit in fits if fit.kind == "cell"]
    by_name = {fit.name: [each for each in cells if each.name == fit.name] for fit in cells}
    sizes = [
        f"{name} ({_range(fit.hidden for fit in own)} units, {_range(fit.weights for fit in own)} weights)"
        for name, own in by_name.items()
    ]
    used = [settings_of(task, fit) for fit in cells]
    choices = [
        phrase.format(_range(values))
        for name, (phrase, off) in _CHOICES.items()
        if (values := {each.get(name) for each in used} - {None}) - {off}
    ]
    epochs, patience = used[0]["epochs"], used[0]["patience"]
    ending = f"ran for {counted(epochs, 'epoch')}"
    if patience < epochs - 1:
        ending += f", or until {patience} had passed with no gain"
    seeds = "one seed" if task.settings.seeds == 1 else f"{task.settings.seeds} seeds"
    opening = f"cells were {listed(sizes)}. Each" if sizes[1:] else f"cell was {sizes[0]}. It"
    rivals = (
        f" The baselines were {'; '.join(task.rivals[:-1])}; and {task.rivals[-1]}." if task.rivals else ""
    )
    return (
        f"The {opening} was fitted with {seeds}{' on each fold' if task.folds > 1 else ''}"
        f"{', on the same batches,' if sizes[1:] else ','} using {task.optimiser}. Training had {listed(choices)}. "
        f"It {ending}, and the weights with the best validation {task.loss_name} were kept.{_divergence(cells)}"
        f"{rivals}"
    )


def _range(values: Iterable[Any]) -> str:
    least, *others = sorted(set(values))
    if isinstance(least, str):
        return listed([least, *others], "or")
    form = "," if isinstance(least, int) else ".3g" if others else "g"
    return " to ".join(format(value, form) for value in [least, *others[-1:]])


def _divergence(cells: Sequence[Fit]) -> str:
    lost = sum(fit.outcome is None for fit in cells)
    return (
        f" Of the {counted(len(cells), 'fit')}, {lost} diverged and counted against their cells."
        if lost
        else ""
    )


def testing_methods(task: AnyTask, fits: Sequence[Fit], verdict: Verdict) -> str:
    """Describe the choice of the model, and those tests that the run's fits allowed."""
    scored = [fit for fit in fits if fit.outcome]
    seeded = max(Counter((fit.name, fit.fold) for fit in scored).values()) > 1
    over = listed(["seeds"] * seeded + ["folds"] * (task.folds > 1) or [""])
    sentences = [
        f"The model to hand over, {verdict.best}, was chosen by the {spelled(verdict.metric.label)} on "
        f"validation data{', averaged over folds that share their cases' if task.folds > 1 else ' alone'}.",
        *([f"Test scores are means over {over}."] if over else []),
    ]
    if tested := [each for each in verdict.comparisons if each.tested]:
        rivals: dict[str, list[str]] = {}
        for each in tested:
            rivals.setdefault(each.first, []).append(each.second)
        pairs = "; ".join(f"{name} against {listed(others)}" for name, others in rivals.items())
        family = f"{len(tested)} two-sided paired tests at the 5% level, with Holm's correction"
        sentences.append(
            f"We made {family if tested[1:] else 'one two-sided paired test at the 5% level'}: {pairs}."
        )
    if verdict.learned is not None:
        trivial = [name for name in task.trivial if name in verdict.scores]
        bar = f"the better of {listed(trivial)}" if trivial[1:] else trivial[0]
        sentences.append(
            f"To tell whether anything was learned, every other model was tested against {bar} in a separate family."
        )
    if tested or verdict.learned is not None:
        sentences.append(_variance(seeded, task.folds))
    if len(tested) < len(verdict.comparisons):
        untested = [f"{each.first} against {each.second}" for each in verdict.comparisons if not each.tested]
        sentences.append(f"There were too few seeds or test cases to test {listed(untested)}.")
    return " ".join(sentences)


def _variance(seeded: bool, folds: int) -> str:
    opening = "The variance of a difference was the jackknife variance over blocks of test cases"
    if not seeded and folds == 1:
        return f"{opening}, which leaves out the noise of training, and intervals used Student's t."
    return (
        f"{opening} plus the variance over {'seeds' if seeded else 'folds'}, and intervals used Student's t with "
        "Satterthwaite's degrees of freedom."
    )


def software(versions: Mapping[str, str]) -> str:
    return f"The software was Backthrough {versions['backthrough']} with PyTorch {versions['torch']}."
