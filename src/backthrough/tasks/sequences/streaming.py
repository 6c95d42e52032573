"""A cell becomes a stream, from values in the data's units, or samples of sound, to its answer so far."""

import math
from collections.abc import Callable
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from backthrough.errors import InputError
from backthrough.nn.scanning import scan
from backthrough.settings.sequences import SequencesSettings
from backthrough.streaming import Stream, stream_within
from backthrough.tables.codes import split_missing
from backthrough.tasks import SavedModel
from backthrough.tasks.sequences import sound
from backthrough.tasks.sequences.network import SequenceNetwork
from backthrough.tasks.sequences.steps import CLIP, GRAIN, ColumnLayout, Scaling, Steps
from backthrough.tasks.shared.arrays import Floats
from backthrough.wording import counted, quoted

# In float32 an input may round to the next grain, where `predict` rounds it in float64.
TOLERANCE = 1 / GRAIN
_STEPS = 40


def stream(
    settings: SequencesSettings,
    layout: ColumnLayout,
    scaling: Scaling,
    model: SavedModel[SequenceNetwork],
    answers: Callable[[SavedModel[SequenceNetwork], Steps], Floats],
) -> Stream:
    """Return the stream only once it has reproduced `predict`."""
    network = model.network
    assert network is not None
    if network.recurrent.bidirectional:
        raise InputError(
            f"{model.name} reads each sequence both ways, so it needs the end first. Compare with --no-bidirectional."
        )
    mel = sound.LogMel(settings.rate, settings.bands) if settings.rate else None
    mel = mel if mel and layout.inputs == mel.names else None
    # So many frames of sound come before the first window is full.
    early = -(-mel.width // mel.hop) - 1 if mel else 0
    ends = [] if layout.classes else model.fitted["interval"].tolist()
    stated = split_missing(settings.missing)[0]
    codes = [[*stated, *layout.codes.get(name, ())] for name in layout.inputs]

    def whole(x: Tensor) -> Tensor:
        starts = _starting(x, early + 1)
        values = _log_mel(mel, x, early) if mel else _without_codes(x[:, : len(codes)], codes)
        scaled = _scaled(scaling, values, starts, x[:, -1:])
        output, _ = network.recurrent(scaled, resets=starts[:, 0] if early else None)
        outputs: Tensor = network.head(_pooled(output, starts, network.pooling))
        if layout.classes:
            return outputs.softmax(-1)
        return layout.centre + layout.spread * outputs + torch.tensor([0, *ends])

    frames, raw = _example(scaling, mel, early)
    live = stream_within(TOLERANCE, whole, frames, 0)
    expected = answers(model, scaling(raw))[-1]
    off = np.abs(live(frames)[-1, : len(expected)] - expected).max()
    if not off <= TOLERANCE * layout.spread + 1e-6 * abs(layout.centre):
        raise InputError(
            f"The stream differs from `predict` by {off:.2g}. It computes in float32, which is too coarse for an "
            "input that is far larger than its changes."
        )
    live.reset()
    taken = [*map(quoted, layout.inputs), *["the time since the step before"] * scaling.timed]
    given = f"the probabilities of {', '.join(map(quoted, layout.classes))}"
    if not layout.classes:
        given = f"{quoted(layout.target)}, and the low and high ends of its {settings.interval:.0%} interval"
    live.notes = [
        f"A frame is {mel.hop} samples of one channel at {mel.rate:,} Hz, from -1 to 1. The output of the first "
        f"{counted(early, 'frame')} means nothing."
        if mel
        else f"A frame is {', '.join(taken)}, in the data's units and with NaN where missing.",
        f"The output is {given}, for {'this step' if settings.each_step else 'the sequence so far'}.",
    ]
    return live


def _example(scaling: Scaling, mel: sound.LogMel | None, early: int) -> tuple[Floats, Steps]:
    """Make a random sequence, both as the stream takes it and as `predict` does."""
    rng, lengths = np.random.default_rng(0), np.array([_STEPS])
    if mel:
        frames = rng.normal(0, 0.03, (_STEPS + early, mel.hop))
        return frames, Steps(mel(frames.ravel()), lengths)
    spread = 1 / np.where(scaling.factor > 0, scaling.factor, 1)
    values = scaling.centre + spread * rng.normal(size=(_STEPS, len(spread)))
    values[rng.random(values.shape) < 0.1] = np.nan
    if not scaling.timed:
        return values, Steps(values, lengths)
    gaps = scaling.usual_gap * rng.exponential(size=_STEPS)
    return np.column_stack([values, gaps]), Steps(values, lengths, np.r_[np.nan, gaps[1:]])


def _starting(x: Tensor, steps: int) -> Tensor:
    """Flag the first steps, as (T, 1)."""
    flags: Tensor = scan(lambda n, _: ((n + 1).clamp(max=steps), n < steps), torch.zeros(1), len(x))[1]
    return flags


def _log_mel(mel: sound.LogMel, x: Tensor, early: int) -> Tensor:
    """The Fourier transform takes the two stages of Cooley and Tukey, as one table for it would be most of the file.

    With the sample n = columns · a + b and the frequency k = rows · d + c, the sum over a comes first.
    """
    hops = [functional.pad(x, (0, 0, lag, -lag)) for lag in range(early, -1, -1)]
    windowed = torch.cat(hops, 1)[:, : mel.width] * _floats(mel.window)
    columns = min(16, 1 << (mel.size.bit_length() - 1) // 2)
    rows, used = mel.size // columns, -(-mel.width // columns)
    samples = functional.pad(windowed, (0, used * columns - mel.width)).unflatten(1, (used, columns))
    a, b, c, d = (np.arange(n)[:, None] for n in (used, columns, rows, columns // 2 + 1))

    def turned(fractions: Floats) -> tuple[Tensor, Tensor]:
        return _floats(np.cos(2 * math.pi * fractions)), _floats(-np.sin(2 * math.pi * fractions))

    re, im = (samples.transpose(1, 2) @ torch.cat(turned(a * c.T / rows), 1)).chunk(2, -1)
    cos, sin = turned(b * c.T / mel.size)
    twiddled = torch.cat([re * cos - im * sin, re * sin + im * cos], 1)
    cos, sin = turned(d * b.T / columns)
    re, im = (torch.cat([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)]) @ twiddled).chunk(2, 1)
    power = (re * re + im * im).flatten(1)[:, : len(mel.filters)]
    return (power @ _floats(mel.filters) + sound.FLOOR).log()


def _without_codes(values: Tensor, codes: list[list[float]]) -> Tensor:
    """Blank infinities, and the numbers that the run takes as missing in each column."""
    missing = values.abs() == math.inf
    for row in zip_longest(*codes, fillvalue=math.nan):
        missing = missing | (values == torch.tensor(row, dtype=torch.float32))
    return values.masked_fill(missing, math.nan)


def _scaled(scaling: Scaling, values: Tensor, starts: Tensor, gaps: Tensor) -> Tensor:
    """This is `Scaling` itself, a step at a time."""

    def rounded(x: Tensor) -> Tensor:
        return (x.clamp(-CLIP, CLIP) * GRAIN).round() / GRAIN

    def carry(last: Tensor, now: Tensor) -> tuple[Tensor, Tensor]:
        now = torch.where(now.isnan(), last, now)
        return now, now

    standard = rounded((values - _floats(scaling.centre)) * _floats(scaling.factor))
    parts = [scan(carry, torch.zeros(values.shape[1]), standard)[1]]
    if scaling.masked.any():
        parts.append(values.isnan().float() @ torch.eye(len(scaling.masked))[:, scaling.masked.tolist()])
    if scaling.timed:
        ratio = torch.where(starts | gaps.isnan(), 1, gaps / scaling.usual_gap)
        parts.append(rounded(((1 + ratio) / 2).log()))
    return torch.cat(parts, 1)


def _pooled(output: Tensor, starts: Tensor, how: str | None) -> Tensor:
    """Pool the outputs up to each step."""

    def largest(peak: Tensor, x: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        peak = peak.masked_fill(x[1], 0).maximum(x[0])
        return peak, peak

    def mean(state: tuple[Tensor, Tensor], x: tuple[Tensor, Tensor]) -> tuple[tuple[Tensor, Tensor], Tensor]:
        average, count = (each.masked_fill(x[1], 0) for each in state)
        average = average + (x[0] - average) / (count + 1)
        return (average, count + 1), average

    zeros = torch.zeros(output.shape[1])
    if how == "max":
        output = scan(largest, zeros, (output, starts))[1]
    elif how == "mean":
        output = scan(mean, (zeros, torch.zeros(1)), (output, starts))[1]
    return output


def _floats(values: Floats) -> Tensor:
    return torch.from_numpy(values.astype(np.float32))
