"""Hidden sizes that give the cells equal numbers of weights."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from backthrough.errors import InputError
from backthrough.memory import memory_limit, refusing_exhaustion
from backthrough.settings import Settings
from backthrough.settings.common import MOST_UNITS
from backthrough.tasks import AnyPreparation
from backthrough.training.outline import outline, stored_numbers

SMALLER = "Try a smaller --batch-size or model, or fewer --jobs."
BYTES_A_WEIGHT = 20  # It has a value, a gradient, Adam's two moments and the best epoch's copy.


def hidden_sizes(
    preparation: AnyPreparation, cells: Mapping[str, Any], settings: Settings, scale: float = 1
) -> dict[str, int]:
    """Give each cell `--hidden` units, or else those nearest to `scale` times the common weight count."""
    gru: Any = preparation.load_cell("gru")

    @cache
    def count(cell: Any, hidden: int) -> int:
        build = partial(preparation.build, cell, hidden)
        with torch.random.fork_rng(devices=[]):
            return preparation.count_weights(outline(build) or build())

    def size(name: str, cell: Any) -> int:
        if settings.hidden is not None:
            count(cell, settings.hidden)  # a cell that cannot be built fails now, before any training
            return settings.hidden
        wanted = round(scale * (settings.weights or count(gru, settings.gru_units)))
        units = nearest(lambda hidden: count(cell, hidden), wanted)
        if units is None:
            raise InputError(f"{name} has under {wanted:,} weights at {MOST_UNITS:,} units. Give --hidden.")
        return units

    sizes = {}
    for name, cell in cells.items():
        with blamed_on(name, settings):
            sizes[name] = size(name, cell)
    return sizes


def check_memory(preparation: AnyPreparation, cells: Mapping[str, Any], hidden: Mapping[str, int]) -> None:
    """Refuse a model that cannot be trained here, before the system kills the process for trying."""
    for name, cell in cells.items():
        model = outline(partial(preparation.build, cell, hidden[name]))
        weights = stored_numbers(model) if model else 0
        if (needed := BYTES_A_WEIGHT * weights) > (limit := memory_limit()):
            raise InputError(
                f"{name} would have {weights:,} weights, and training them takes {needed / 1e9:,.1f} GB of "
                f"memory, where there is {limit / 1e9:,.1f} GB. Give a smaller --hidden, --weights or --layers."
            )


@contextmanager
def blamed_on(name: str, settings: Settings) -> Iterator[None]:
    """Turn a fault in a user's cell into a refusal that names it."""
    try:
        with refusing_exhaustion(f"Fitting {name}", SMALLER):
            yield
    except Exception as error:
        if isinstance(error, InputError) or name not in settings.own_cells:
            raise
        raise InputError(f"The cell {name} failed with {type(error).__name__}: {error}") from error


def nearest(count: Callable[[int], int], wanted: int) -> int | None:
    """The size, up to `MOST_UNITS`, at which a count that grows with it is nearest to `wanted`."""
    low, high = 1, 2
    while count(high) < wanted:
        if high >= MOST_UNITS:
            return None
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if count(middle) < wanted else (low, middle)
    return min(low, high, key=lambda size: abs(count(size) - wanted))
