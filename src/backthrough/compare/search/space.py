"""The settings that a search tries are the defaults, and then points of a Sobol sequence."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, get_args

import torch

from backthrough.compare.sizes import blamed_on, hidden_sizes
from backthrough.errors import InputError
from backthrough.nn.inspection import recurrent_layers
from backthrough.runs.search import Values
from backthrough.settings import Settings
from backthrough.settings.options import declarations
from backthrough.tasks import AnyPreparation
from backthrough.training.initialisation import Scheme, shortfall

LABELS = {
    "learning_rate": "learning rate",
    "dropout": "dropout",
    "weight_decay": "weight decay",
    "hidden": "size",
    "init": "initialisation",
}
RATES = 1 / 8, 4  # These multiply the task's default learning rate.
DECAYS = 0.001, 1
DROPOUTS = tuple(step / 20 for step in range(11))
SIZES = 0.5, 1.0, 2.0  # These multiply the usual number of weights.
SCHEMES: tuple[str, ...] = get_args(Scheme)
_DRAWS = 2**12


def searched_settings(settings: Settings, given: Collection[str]) -> tuple[str, ...]:
    """Name the settings that `--tune` may vary, which are those that the user has not `given`."""
    if settings.tune is None:
        return ()
    fixed = {"hidden" if name == "weights" else name for name in given}
    names = tuple(name for name in LABELS if name in declarations(type(settings)) and name not in fixed)
    if not names:
        raise InputError(
            "--tune has nothing to vary, as every setting that it searches was given. "
            "Leave out --tune, or one of those options, such as --learning-rate."
        )
    return names


@dataclass(frozen=True)
class Space:
    names: tuple[str, ...]
    points: list[dict[str, Any]]
    """Every cell is offered these. Here `hidden` is a multiple of the usual number of weights."""
    candidates: dict[str, list[Values]]
    """Each cell takes the points as these values, in its own units and with the schemes that apply to it."""

    @classmethod
    def of(cls, names: tuple[str, ...], preparation: AnyPreparation, cells: Mapping[str, Any]) -> Self:
        settings = preparation.settings
        points = draw_points(names, settings)
        sizes = {point["hidden"] for point in points if "hidden" in names}
        units = {size: hidden_sizes(preparation, cells, settings, scale=size) for size in sizes}
        candidates = {}
        for name, cell in cells.items():
            meanings: dict[str, dict[Any, Any]] = {"hidden": {size: units[size][name] for size in sizes}}
            if "init" in names:
                with blamed_on(name, settings), torch.random.fork_rng(devices=[]):
                    hidden = hidden_sizes(preparation, {name: cell}, settings)[name]
                    meanings["init"] = _schemes_for(preparation.build(cell, hidden))
            candidates[name] = [
                {key: meanings[key][value] if key in meanings else value for key, value in point.items()}
                for point in points
            ]
        return cls(names, points, candidates)

    def largest(self, usual: Mapping[str, int]) -> dict[str, int]:
        """Give the most units that each cell may get."""
        return {
            name: max(int(values.get("hidden", usual[name])) for values in candidates)
            for name, candidates in self.candidates.items()
        }


def draw_points(names: Sequence[str], settings: Settings) -> list[dict[str, Any]]:
    """Draw `settings.tune` different points, or all that there are. A longer list starts with a shorter one."""
    from scipy.stats import qmc  # This import is slow, and only a search needs it.

    defaults = settings.to_dict() | {"hidden": 1.0}
    distinct = {tuple(defaults[name] for name in names): None}
    for rate, dropout, decay, size, scheme in qmc.Sobol(len(LABELS), seed=settings.seed).random(_DRAWS):
        if len(distinct) == settings.tune:
            break
        point = {
            "learning_rate": float(f"{settings.learning_rate * _between(*RATES, rate):.2g}"),
            "dropout": DROPOUTS[int(dropout * len(DROPOUTS))],
            "weight_decay": float(f"{_between(*DECAYS, decay):.1g}"),
            "hidden": SIZES[int(size * len(SIZES))],
            "init": SCHEMES[int(scheme * len(SCHEMES))],
        }
        distinct[tuple(point[name] for name in names)] = None
    return [dict(zip(names, values, strict=True)) for values in distinct]


def _between(low: float, high: float, share: float) -> float:
    return float(low * (high / low) ** share)


def _schemes_for(model: torch.nn.Module) -> dict[str, str]:
    """Replace a scheme that does not apply to a model with orthogonal weights, or else with the default."""
    layers = recurrent_layers(model).values()
    apply = {
        scheme
        for scheme in SCHEMES
        if scheme == "default" or not any(shortfall(layer, scheme) for layer in layers)
    }
    fallback = "orthogonal" if "orthogonal" in apply else "default"
    return {scheme: scheme if scheme in apply else fallback for scheme in SCHEMES}
