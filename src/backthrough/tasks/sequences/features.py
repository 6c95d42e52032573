"""The baselines read a fixed number of features of each case: simple summaries, or random convolutions."""

from collections.abc import Callable
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from backthrough.tasks import Arrays, Shapes
from backthrough.tasks.sequences.steps import GRAIN, Steps
from backthrough.tasks.shared.arrays import Floats, Indices, Logits
from backthrough.tasks.shared.batches import by_length

Features = Callable[[Indices], Logits]
"""Such a function gives the features (cases, features) of some cases."""

SEGMENTS = 4
SPANS = (
    4,
    16,
    64,
    2**40,
)  # A step's features hold means over these stretches, of which the last is all its past.
SPREAD_SPAN = 16

# MiniRocket (Dempster, Schmidt and Webb 2021) has the 84 kernels of nine weights, three of them 2 and the rest −1.
TAPS = 9
KERNELS = np.array(
    [[2 if tap in twos else -1 for tap in range(TAPS)] for twos in combinations(range(TAPS), 3)]
)
DILATIONS, THRESHOLDS = 16, 7  # That makes 9,408 features.
_MOST_CHANNELS, _EXAMPLES, _STEPS_AT_ONCE = 9, 12, 2048


class _Sums:
    """Running sums give the mean and the spread of any stretch of rows."""

    def __init__(self, steps: Steps) -> None:
        values = np.pad(steps.values, ((1, 0), (0, 0)))
        whole = (values * GRAIN).astype(np.int64)
        self.totals, self.squares = whole.cumsum(0), np.square(whole, out=whole).cumsum(0)

    def mean(self, first: Indices, end: Indices) -> Floats:
        return np.asarray((self.totals[end] - self.totals[first]) / (end - first)[:, None] / GRAIN)

    def spread(self, first: Indices, end: Indices) -> Floats:
        square = (self.squares[end] - self.squares[first]) / (end - first)[:, None] / GRAIN**2
        return np.asarray(np.sqrt(np.maximum(square - self.mean(first, end) ** 2, 0)))


def summaries(steps: Steps) -> Features:
    """Describe a sequence by each input's mean, spread, extremes and means over its quarters, and by its length."""
    sums = _Sums(steps)
    extremes = [each.reduceat(steps.values, steps.starts) for each in (np.minimum, np.maximum)]

    def features(cases: Indices) -> Logits:
        first, length = steps.starts[cases], steps.lengths[cases]
        parts = [
            sums.mean(first, first + length),
            sums.spread(first, first + length),
            *(e[cases] for e in extremes),
        ]
        for at in range(SEGMENTS):  # Rounding outwards leaves none of them empty.
            parts.append(sums.mean(first + at * length // SEGMENTS, first - (-(at + 1) * length // SEGMENTS)))
        return np.hstack([*parts, np.log(length)[:, None]], dtype=np.float32)

    return features


def running_summaries(steps: Steps) -> Features:
    """Describe a step by its inputs, their means over the last steps and recent spread, and by its position."""
    sums = _Sums(steps)

    def features(cases: Indices) -> Logits:
        end, count = cases + 1, steps.position[cases] + 1
        means = [sums.mean(end - np.minimum(count, span), end) for span in SPANS]
        spread = sums.spread(end - np.minimum(count, SPREAD_SPAN), end)
        # Trees cannot subtract, so they are given the drift from the mean of all the past.
        parts = [steps.values[cases], *means[:-1], means[1] - means[-1], spread, np.log(count)[:, None]]
        return np.hstack(parts, dtype=np.float32)

    return features


def rocket_shapes(width: int) -> Shapes:
    kernels = len(KERNELS)
    return {
        "dilations": (DILATIONS,),
        "channels": (DILATIONS, kernels, width),
        "thresholds": (DILATIONS, None, kernels),
    }


def draw_rocket(train: Steps, most_features: int) -> Arrays:
    """Draw each kernel's channels, and take its thresholds from the quantiles of its output on a training sequence."""
    rng, width, kernels = np.random.default_rng(0), train.values.shape[1], len(KERNELS)
    widest = max((np.quantile(train.lengths, 0.95) - 1) / (TAPS - 1), 1)
    dilations = np.geomspace(1, widest, DILATIONS).astype(np.int64)
    counts = 2 ** rng.uniform(0, np.log2(min(width, _MOST_CHANNELS) + 1), (DILATIONS, kernels, 1))
    channels = rng.random((DILATIONS, kernels, width)).argsort(2) < counts.astype(int)
    each = int(np.clip(most_features // (DILATIONS * kernels), 1, THRESHOLDS))
    # Multiples of the golden ratio cover the levels evenly, whatever their number.
    levels = (np.arange(1, DILATIONS * kernels * each + 1) * (1 + 5**0.5) / 2 % 1).reshape(
        DILATIONS, kernels, each
    )
    thresholds = np.empty((DILATIONS, each, kernels), np.float32)
    for at, dilation in enumerate(dilations.tolist()):
        for chosen in np.array_split(rng.permutation(kernels), _EXAMPLES):
            x, _ = train.padded(rng.integers(len(train.lengths), size=1))
            output = _convolved(x.permute(1, 2, 0), weights_of(channels[at])[chosen], dilation)[0].numpy()
            for kernel, values in zip(chosen, output, strict=True):
                thresholds[at, :, kernel] = np.quantile(values, levels[at, kernel])
    return {"dilations": dilations, "channels": channels, "thresholds": thresholds}


def weights_of(channels: Floats) -> Tensor:
    """Give the weights (kernels, width, taps), from the channels that each kernel sums."""
    return torch.tensor(channels[:, :, None] * KERNELS[:, None], dtype=torch.float32)


def rocket(fitted: Arrays, steps: Steps) -> Features:
    """A feature is the share of a sequence's steps at which a kernel's output is above a threshold."""
    weights, thresholds = list(map(weights_of, fitted["channels"])), torch.tensor(fitted["thresholds"])

    def features(cases: Indices) -> Logits:
        found = torch.empty(len(cases), *thresholds.shape)
        for batch in by_length(steps.lengths[cases], _STEPS_AT_ONCE):
            x, lengths = steps.padded(cases[batch])
            padding = torch.where(torch.arange(len(x)) < lengths[:, None], 0, -torch.inf)[:, None]
            x, counts = x.permute(1, 2, 0).contiguous(), []
            above = torch.empty(len(batch), len(KERNELS), x.shape[2])
            for at, dilation in enumerate(fitted["dilations"].tolist()):
                output = _convolved(x, weights[at], dilation).add_(padding)
                counts += [torch.gt(output, each[:, None], out=above).sum(2) for each in thresholds[at]]
            found[batch] = (torch.stack(counts, 1) / lengths[:, None, None]).view(
                len(batch), *thresholds.shape
            )
        return found.flatten(1).numpy()

    return features


def _convolved(x: Tensor, weights: Tensor, dilation: int) -> Tensor:
    dilation = min(dilation, x.shape[2])  # Any wider, and the outer taps would still read only zeros.
    return torch.nn.functional.conv1d(x, weights, padding=TAPS // 2 * dilation, dilation=dilation)
