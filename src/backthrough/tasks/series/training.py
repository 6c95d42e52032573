"""A cell learns from batches of windows, in a comparison and again in a refit."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from backthrough.settings.series import SeriesSettings
from backthrough.tasks.series.examples import Examples
from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.model import Forecaster, inputs_of
from backthrough.tasks.series.panel import Rows
from backthrough.tasks.series.splits import sample
from backthrough.tasks.series.view import View, soften
from backthrough.tasks.series.windows import Windows
from backthrough.training.problem import Problem, device_of
from backthrough.training.truncation import truncated

HUBER_KNEE = 0.3  # The loss is squared up to this share of the naive forecast's mean error.
LOSSES: dict[str, Callable[..., Tensor]] = {
    "mae": functional.l1_loss,
    "mse": functional.mse_loss,
    "huber": partial(functional.smooth_l1_loss, beta=HUBER_KNEE),
}
FEWEST_IN_EPOCH, MOST_IN_EPOCH, MOST_WITH_MANY_LEADS = 2_000, 50_000, 20_000
MANY_LEADS = 12
FEWEST_GROUPS = 16  # The learning rate moves from group to group, so an epoch has at least so many.
FEW_APART = 1_200  # Up to so many windows that share no target, weight decay is at its strongest.
# With precedents, weight decay rises to this, or to this share of a weight an update.
MOST_DECAY, MOST_SHRINKING = 4, 0.02
STRETCHES, DRIFT_VALUES = 8, 2_000_000  # Drift is measured between so many stretches, on so many values.
TRUNCATED_FORECASTS = 64  # Under --truncate, a window is forecast from at most so many of its steps.


def epoch_windows(available: int, leads: int, settings: SeriesSettings) -> int:
    """Pass over small data several times in an epoch, and sample large data afresh.

    Windows with many leads share most of their targets with their neighbours, so fewer of them do.
    """
    most = MOST_WITH_MANY_LEADS if leads >= MANY_LEADS else MOST_IN_EPOCH
    return settings.windows or int(np.clip(available, FEWEST_IN_EPOCH, most))


def batch_size(windows: int, leads: int) -> int:
    """Give small data small batches, so that an epoch still has a few hundred updates."""
    return int(np.clip(2 ** np.floor(np.log2(windows / 200)), 32 if leads >= MANY_LEADS else 16, 128))


def weight_decay(windows: int, layout: WindowLayout, learning_rate: float) -> float:
    """Hold the weights back harder where few windows have targets of their own, or precedents leave little to learn."""
    decay = float(np.clip(FEW_APART * max(layout.leads[-1], 1) / windows, 0.1, 1.0))
    most = min(MOST_DECAY, MOST_SHRINKING / learning_rate)
    return round(max(decay, most * decay**2) if layout.precedents else decay, 1)


def goal(windows: Windows, view: View, origins: Rows) -> tuple[Tensor, Tensor]:
    """Give the wanted corrections (B, L, K) in mean naive errors, and the factor that turns a model's into those.

    Both are 0 where there is no truth.
    """
    usual = np.maximum(windows.preprocessing.scaling.gain.mean(axis=0), 1e-9)
    wanted = torch.from_numpy(windows.corrections(view, origins))
    factor, unknown = view.weight / torch.from_numpy(usual), wanted.isnan()
    return (wanted * factor).masked_fill(unknown, 0).float(), factor.masked_fill(unknown, 0).float()


def training_examples(windows: Windows, origins: Rows) -> Examples:
    return Examples(
        windows.for_training(), origins, lambda view, some: [*inputs_of(view), *goal(windows, view, some)]
    )


class WindowProblem(Problem[SeriesSettings, Forecaster, Rows]):
    windows: Windows
    training: Rows
    examples: Examples  # These are of `training`, and every copy of the problem shares them.

    def batches(self, rng: np.random.Generator) -> Sequence[Rows]:
        """Draw an epoch's windows in groups of a few batches, as viewing has a fixed cost that they can share."""
        count, size = self.settings.windows, self.settings.batch_size
        assert count is not None and size is not None
        passes = [rng.permutation(self.training) for _ in range(math.ceil(count / len(self.training)))]
        group = size * max(min(self.windows.at_once // size, count // size // FEWEST_GROUPS), 1)
        return np.split(np.concatenate(passes)[:count], range(group, count - size // 2, group))

    def updates_an_epoch(self) -> int:
        assert self.settings.windows is not None and self.settings.batch_size is not None
        return self.settings.windows // self.settings.batch_size

    def losses(self, model: Forecaster, batch: Rows) -> Iterator[Tensor]:
        assert self.settings.batch_size is not None
        x, ahead, wanted, factor = (each.to(device_of(model)) for each in self.examples.at(batch))
        # With each window's levels shifted at random, a slow input cannot serve as a date to learn by heart.
        shift = torch.randn(len(batch), 1, len(self.drift)) * (self.settings.jitter * self.drift)
        x[..., : len(self.drift)] += shift.to(x)
        edges = np.linspace(0, len(batch), math.ceil(len(batch) / self.settings.batch_size) + 1).astype(int)
        for part in map(slice, edges[:-1], edges[1:]):
            if self.settings.truncate is None:
                yield self.loss(wanted[part], factor[part], model(x[part], ahead[part]))
            else:
                step, positions = partial(self._chunk, model, batch[part]), torch.arange(x.shape[1])[None]
                yield from truncated(step, x[part], positions, every=self.settings.truncate)

    def loss(self, wanted: Tensor, factor: Tensor, output: Tensor) -> Tensor:
        """Give the mean over the values that have a truth."""
        total = LOSSES[self.settings.loss or "huber"](
            output * factor.to(output), wanted.to(output), reduction="sum"
        )
        return total / max(int(factor.count_nonzero()), 1)

    @cached_property
    def drift(self) -> Tensor:
        """Measure how far each level's mean moves between stretches of the training period.

        A simulation has only the levels to go by, so none of them counts as drifting.
        """
        panel, scaling = self.windows.panel, self.windows.preprocessing.scaling
        if not panel.recipe.history:
            return torch.zeros(len(panel.recipe.read))
        origins = sample(np.unique(self.training), DRIFT_VALUES // panel.values.shape[1])
        series, firsts, counts = np.unique(panel.series_of[origins], return_index=True, return_counts=True)
        stretch = (
            (np.arange(len(origins)) - np.repeat(firsts, counts)) * STRETCHES // np.repeat(counts, counts)
        )
        means = (
            pd.DataFrame(panel.values[origins], copy=False)
            .groupby([panel.series_of[origins], stretch])
            .mean()
        )
        variances = means.groupby(level=0).var(ddof=0) / scaling.spread[self.windows.places[series]] ** 2
        return torch.tensor(np.sqrt(variances.mean().to_numpy()), dtype=torch.float32)

    def _chunk(
        self, model: Forecaster, origins: Rows, state: Any, x: Tensor, positions: Tensor
    ) -> tuple[Tensor, Any]:
        """Give the loss of forecasts from steps of this chunk of the windows, and the new state.

        The state has read only the window so far, but the head gets each step's own whole lookback.
        """
        windows, lookback = self.windows, self.windows.layout.lookback
        chosen = np.arange(x.shape[1])[:: -math.ceil(lookback / TRUNCATED_FORECASTS)][::-1].copy()
        rows = origins[:, None] + 1 - lookback + positions[0].numpy()[chosen]
        usable = self._trainable[rows] & (
            rows >= windows.panel.starts[windows.panel.series_of[origins], None]
        )
        rows = np.where(usable, rows, origins[:, None]).ravel()
        views = ((windows.view(piece), piece) for piece in windows.pieces(rows))
        parts = [(view.ahead().float(), *goal(windows, view, piece)) for view, piece in views]
        ahead, wanted, factor = map(torch.cat, zip(*parts, strict=True))
        output, state = model.steps(x, soften(ahead).to(x), torch.from_numpy(chosen), state)
        counts = torch.from_numpy(usable).view(-1, 1, 1)
        return self.loss(wanted * counts, factor * counts, output), state

    @cached_property
    def _trainable(self) -> np.ndarray:
        return np.bincount(self.training, minlength=len(self.windows.panel)) > 0
