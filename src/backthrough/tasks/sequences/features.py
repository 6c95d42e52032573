"""The baselines read a fixed number of features of each case: simple summaries, or random convolutions."""

from collections.abc import Callable
from itertools import combinations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad

from backthrough.tasks import Arrays, Shapes
from backthrough.tasks.sequences.steps import CLIP, GRAIN, Steps
from backthrough.tasks.shared.arrays import Floats, Indices, Logits
from backthrough.tasks.shared.batches import by_length

Features = Callable[[Indices], Logits]
"""Such a function gives the features (cases, features) of some cases."""

SEGMENTS = 4
# A step's features hold means over these stretches, of which the last is all its past.
SPANS = 4, 16, 64, 2**40
SPREAD_SPAN = 16

# MiniRocket (Dempster, Schmidt and Webb 2021) has the 84 kernels of nine weights, three of them 2 and the rest −1.
TAPS = 9
KERNELS = np.array(
    [[2 if tap in twos else -1 for tap in range(TAPS)] for twos in combinations(range(TAPS), 3)]
)
DILATIONS, THRESHOLDS = 16, 7  # That makes 9,408 features.
_MOST_CHANNELS, _EXAMPLES, _STEPS_AT_ONCE = 9, 12, 2048


def describer(steps: Steps, each_step: bool, fitted: Arrays) -> Features:
    if each_step:
        running = running_summaries(*map(torch.from_numpy, (steps.values, steps.position)))
        return lambda cases: running(torch.from_numpy(cases)).numpy()
    describe = of_sequences(fitted)

    def features(cases: Indices) -> Logits:
        batches = by_length(steps.lengths[cases], _STEPS_AT_ONCE)
        found = np.concatenate([describe(*steps.padded(cases[batch])) for batch in batches])
        return np.asarray(found[np.argsort(np.concatenate(batches))])

    return features


def of_sequences(fitted: Arrays, longest: int | None = None) -> Callable[[Tensor, Tensor], Tensor]:
    """Give the function from padded sequences (T, B, width) and their lengths to their features."""
    return _rocket(fitted, longest) if "dilations" in fitted else _summaries


def times(x: Tensor, axis: int) -> Tensor:
    """Number the steps of a padded tensor with three axes, from 0. The last axis is left with a size of 1."""
    return torch.ones_like(x[:, :, :1], dtype=torch.int64).cumsum(axis) - 1


def _spread(mean: Tensor, square: Tensor) -> Tensor:
    return (square - mean * mean).clamp_min(0).sqrt()


def _summaries(x: Tensor, lengths: Tensor) -> Tensor:
    """Describe a sequence by each input's mean, spread, extremes and means over its quarters, and by its length."""
    x, time, count = x.double(), times(x, 0), lengths[:, None]
    mean, real = x.sum(0) / count, time < count
    parts = [
        mean,
        _spread(mean, (x * x).sum(0) / count),
        x.where(real, CLIP).amin(0),
        x.where(real, -CLIP).amax(0),
    ]
    for at in range(SEGMENTS):  # Rounding outwards leaves none of them empty.
        first, end = count * at // SEGMENTS, (count * (at + 1) + SEGMENTS - 1) // SEGMENTS
        parts.append(x.where((time >= first) & (time < end), 0).sum(0) / (end - first))
    return torch.cat([*parts, count.double().log()], 1).float()


def running_summaries(values: Tensor, position: Tensor) -> Callable[[Tensor], Tensor]:
    """Describe a step by its inputs, their means over the last steps and recent spread, and by its position."""
    whole = (pad(values, (0, 0, 1, 0)) * GRAIN).long()
    totals, squares = whole.cumsum(0), whole.mul_(whole).cumsum_(0)

    def features(cases: Tensor) -> Tensor:
        end, count = cases + 1, position[cases] + 1

        def mean(sums: Tensor, span: int) -> Tensor:
            steps = count.clamp_max(span)
            return (sums[end] - sums[end - steps]).double() / steps[:, None] / GRAIN

        means = [mean(totals, span) for span in SPANS]
        spread = _spread(mean(totals, SPREAD_SPAN), mean(squares, SPREAD_SPAN) / GRAIN)
        # Trees cannot subtract, so they are given the drift from the mean of all the past.
        parts = [values[cases], *means[:-1], means[1] - means[-1], spread, count[:, None].double().log()]
        return torch.cat(parts, 1).float()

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
            output = _convolved(x.permute(1, 2, 0), _weights_of(channels[at])[chosen], dilation)[0].numpy()
            for kernel, values in zip(chosen, output, strict=True):
                thresholds[at, :, kernel] = np.quantile(values, levels[at, kernel])
    return {"dilations": dilations, "channels": channels, "thresholds": thresholds}


def _weights_of(channels: Floats) -> Tensor:
    """Give the weights (kernels, width, taps), from the channels that each kernel sums."""
    return torch.tensor(channels[:, :, None] * KERNELS[:, None], dtype=torch.float32)


def _rocket(fitted: Arrays, longest: int | None) -> Callable[[Tensor, Tensor], Tensor]:
    """A feature is the share of a sequence's steps at which a kernel's output is above a threshold."""
    weights, thresholds = list(map(_weights_of, fitted["channels"])), torch.tensor(fitted["thresholds"])

    def features(x: Tensor, lengths: Tensor) -> Tensor:
        x, counts = x.transpose(0, 1), []
        padding = torch.where(times(x, 1) < lengths[:, None, None], 0, -torch.inf).transpose(1, 2)
        x = x.transpose(1, 2).contiguous()
        above = torch.empty(len(x), len(KERNELS), x.shape[2])
        for at, dilation in enumerate(fitted["dilations"].tolist()):
            output = _convolved(x, weights[at], dilation, longest).add_(padding)
            counts += [torch.gt(output, each[:, None], out=above).sum(2) for each in thresholds[at]]
        return torch.cat(counts, 1) / lengths[:, None]

    return features


def _convolved(x: Tensor, weights: Tensor, dilation: int, longest: int | None = None) -> Tensor:
    dilation = min(
        dilation, longest or x.shape[2]
    )  # Any wider, and the outer taps would still read only zeros.
    return conv1d(x, weights, padding=TAPS // 2 * dilation, dilation=dilation)
