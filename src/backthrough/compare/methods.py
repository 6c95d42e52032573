"""The training part of the report's methods paragraph."""

from collections.abc import Mapping
from typing import Any

from backthrough.stats.wording import listed
from backthrough.tasks import AnyTask

# Each option has its phrase, and the value at which it goes unmentioned.
_CHOICES: dict[str, tuple[str, object]] = {
    "learning_rate": ("a peak learning rate of {:g}", None),
    "weight_decay": ("weight decay of {:g}", None),
    "batch_size": ("{} cases a batch", None),
    "clip": ("gradients clipped to a norm of {:g}", 0),
    "dropout": ("dropout of {:g}", 0),
    "layers": ("{} stacked layers", 1),
    "recurrent_dropout": ("recurrent dropout of {:g}", 0),
    "init": ("{} initialisation", "default"),
    "truncate": ("backpropagation truncated to {} steps", None),
}


def training_methods(
    task: AnyTask, models: Mapping[str, Mapping[str, Any]], versions: Mapping[str, str]
) -> str:
    settings = task.settings
    sizes = [
        f"{name} ({model['hidden']} units, {model['weights']:,} weights)"
        for name, model in models.items()
        if model["kind"] == "cell"
    ]
    seeds = "one seed" if settings.seeds == 1 else f"{settings.seeds} seeds"
    values = settings.to_dict()
    choices = [
        phrase.format(values[name])
        for name, (phrase, off) in _CHOICES.items()
        if values.get(name) not in (None, off)
    ]
    ending = f"ran for {settings.epochs} epoch{'s' * (settings.epochs > 1)}"
    if settings.patience < settings.epochs - 1:
        ending += f", or until {settings.patience} had passed with no gain"
    return (
        f"The {'cells were' if len(sizes) > 1 else 'cell was'} {listed(sizes)}. Each was fitted with {seeds}"
        f"{' on each fold' if task.folds > 1 else ''}, on the same batches, using {task.optimiser}. "
        f"Training had {listed(choices)}. It {ending}, and the weights with the best validation "
        f"{task.loss_name} were kept. The software was Backthrough {versions['backthrough']} with PyTorch "
        f"{versions['torch']}."
    )
