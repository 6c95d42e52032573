"""A cell becomes a stream, from values in the data's units, or samples of sound, to its answer so far."""

import math
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from backthrough.errors import InputError
from backthrough.nn.scanning import scan
from backthrough.streaming import Stream, stream_within
from backthrough.tables.codes import split_missing
from backthrough.tasks import SavedModel
from backthrough.tasks.sequences import sound
from backthrough.tasks.sequences.models import SequenceModels
from backthrough.tasks.sequences.network import SequenceNetwork
from backthrough.tasks.sequences.steps import GRAIN, Scaling, Steps
from backthrough.tasks.shared.arrays import Floats
from backthrough.wording import counted, quoted

# In float32 an input may round to the next grain, where `predict` rounds it in float64.
TOLERANCE = 1 / GRAIN
_STEPS = 40


def stream(run: SequenceModels, model: SavedModel[SequenceNetwork]) -> Stream:
    """Return the stream only once it has reproduced `predict`."""
    settings = run.settings
    layout = run.layout
    scaling = run.scaling
    mel = run.log_mel
    network = model.network
    assert network is not None
    if network.recurrent.bidirectional:
        raise InputError(
            f"{model.name} reads each sequence both ways, so it needs the end first. Compare with --no-bidirectional."
        )
    # So many frames of sound come before the first window is full.
    early = -(-mel.width // mel.hop) - 1 if mel else 0
    ends = [] if layout.classes else model.fitted["interval"].tolist()
    stated = split_missing(settings.missing)[0]
    codes = [[*stated, *layout.codes.get(name, ())] for name in layout.inputs]

    def whole(x: Tensor) -> Tensor:
        starts = _starting(x, early + 1)
        values = _log_mel(mel, x, early) if mel else _without_codes(x[:, : len(codes)], codes)
        scaled = scaling.scaled(values, starts, x[:, -1:], _carried)
        output, _ = network.recurrent(scaled, resets=starts[:, 0] if early else None)
        outputs: Tensor = network.head(_pooled(output, starts, network.pooling))
        if layout.classes:
            return outputs.softmax(-1)
        return layout.centre + layout.spread * outputs + torch.tensor([0, *ends])

    frames, raw = _example(scaling, mel, early)
    live = stream_within(TOLERANCE, whole, frames, 0)
    expected = run.answers(model, scaling(raw))[-1]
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
    if mel:
        frames = np.random.default_rng(0).normal(0, 0.03, (_STEPS + early, mel.hop))
        return frames, Steps(mel(frames.ravel()), np.array([_STEPS]))
    raw = scaling.made_up(np.array([_STEPS]))
    return np.c_[raw.values, raw.gaps] if scaling.timed else raw.values, raw


def _starting(x: Tensor, steps: int) -> Tensor:
    """Flag the first steps, as (T, 1)."""
    flags: Tensor = scan(lambda n, _: ((n + 1).clamp(max=steps), n < steps), torch.zeros(1), len(x))[1]
    return flags


def _log_mel(mel: sound.LogMel, x: Tensor, early: int) -> Tensor:
    hops = [functional.pad(x, (0, 0, lag, -lag)) for lag in range(early, -1, -1)]
    return mel.of_windows(torch.cat(hops, 1)[:, : mel.width])


def _without_codes(values: Tensor, codes: list[list[float]]) -> Tensor:
    """Blank infinities, and the numbers that the run takes as missing in each column."""
    missing = values.abs() == math.inf
    for row in zip_longest(*codes, fillvalue=math.nan):
        missing = missing | (values == torch.tensor(row, dtype=torch.float32))
    return values.masked_fill(missing, math.nan)


def _carried(x: Tensor, held: Tensor) -> Tensor:
    def step(last: Tensor, given: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        now = torch.where(given[1], last, given[0])
        return now, now

    filled: Tensor = scan(step, torch.zeros(x.shape[1]), (x, held))[1]
    return filled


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
