"""A model continues a sequence by reading back what it draws."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from backthrough.errors import InputError
from backthrough.settings.events import SampleOptions
from backthrough.tasks.events.corpus import END, Corpus, Metre
from backthrough.tasks.events.midi import midi_bytes, pitches_of
from backthrough.tasks.events.predictor import Predictor
from backthrough.tasks.events.steps import Steps
from backthrough.tasks.shared.arrays import Indices

MOST_DRAWN = 10_000_000  # This counts the steps of all samples, with their beginnings.

_SAMPLES_AT_ONCE = 256
_VALUES_AT_ONCE = 2**20


class Continuation(NamedTuple):
    beginning: int
    number: int
    length: int
    steps: Indices  # Each event that was drawn has its step, from 0,
    codes: Indices  # and its code.


def continuations(model: Predictor, beginnings: Steps, options: SampleOptions) -> Iterator[Continuation]:
    """Draw `options.count` samples from each beginning, which ends in a row for the step to come."""
    total = options.count * (beginnings.size + len(beginnings.lengths) * (options.steps - 1))
    if total > MOST_DRAWN:
        raise InputError(
            f"The samples could have {total:,} steps in all, and the limit is {MOST_DRAWN:,}. "
            "Give fewer --steps, a smaller --count or fewer beginnings."
        )
    rng = np.random.default_rng(options.seed)
    at_once = int(np.clip(_VALUES_AT_ONCE // beginnings.width, 1, _SAMPLES_AT_ONCE))
    for beginning in range(len(beginnings.lengths)):
        for first in range(0, options.count, at_once):
            copies = np.full(min(at_once, options.count - first), beginning)
            lengths, (sample, step, code) = _draw(model, beginnings, copies, options, rng)
            order = np.argsort(sample, kind="stable")
            groups = np.split(order, np.searchsorted(sample[order], np.arange(1, len(copies))))
            for number, (length, own) in enumerate(zip(lengths, groups, strict=True), first + 1):
                yield Continuation(beginning, number, int(length), step[own], code[own])


def _draw(
    model: Predictor, beginnings: Steps, copies: Indices, options: SampleOptions, rng: np.random.Generator
) -> tuple[Indices, Indices]:
    """Give each copy's length, and the copy, step and code of every event that was drawn."""
    span = max(1, _VALUES_AT_ONCE // (len(copies) * beginnings.input_width))
    length, state = int(beginnings.lengths[copies[0]]), None
    for start in range(0, length, span):
        read, _ = beginnings.stretch(copies, np.arange(start, min(start + span, length)))
        outputs, state = model.steps(beginnings.inputs(read), state)
    lengths, going, events = np.zeros(len(copies), np.intp), torch.ones(len(copies), dtype=torch.bool), []
    for step in range(options.steps):
        drawn = model.draw(outputs[:, -1], options.temperature, rng)
        copy, code = _mentions(drawn)
        events.append(torch.stack([copy, torch.full_like(copy, step), code])[:, going[copy]])
        lengths += going.numpy()
        going &= ~model.ends(drawn)
        if not going.any():
            break
        outputs, state = model.steps(model.reading_back(drawn[:, None]), state)
    return lengths, torch.cat(events, 1).numpy()


def _mentions(drawn: Tensor) -> tuple[Tensor, ...]:
    """List the copy and the code of each event, from one code a copy or from one frame."""
    return (torch.arange(len(drawn)), drawn) if drawn.dim() == 1 else drawn.nonzero(as_tuple=True)


def sample_table(corpus: Corpus, samples: Sequence[Continuation], known: Sequence[str]) -> pd.DataFrame:
    """Give a row for each event of each sample and of its beginning, and one with no event for a silent frame."""
    # The code after the known events' is for any other, which is never drawn.
    names = np.array([*corpus.events, *known, None, END, None], object)
    bounds, columns = corpus.on.indptr, []
    for place, (beginning, _, length, steps, codes) in enumerate(samples):
        start, given = corpus.starts[beginning], corpus.lengths[beginning]
        own = bounds[start : start + given + 1]
        step = np.concatenate([np.arange(given).repeat(np.diff(own)), given + steps])
        code = np.concatenate([corpus.on.indices[own[0] : own[-1]], len(corpus.events) + codes])
        silent = np.flatnonzero(np.bincount(step, minlength=given + length) == 0)
        step, code = np.append(step, silent), np.append(code, np.full(len(silent), -1))
        order = np.argsort(step, kind="stable")
        columns.append(np.stack([np.full(len(step), place), step[order], code[order], step[order] >= given]))
    places, step, code, is_drawn = np.concatenate(columns, 1)
    beginnings, numbers = np.array([(each.beginning, each.number) for each in samples]).T[:, places]
    rest = {"sample": numbers, corpus.step_noun: step + 1, "event": names[code], "drawn": is_drawn > 0}
    return corpus.labels(beginnings).join(pd.DataFrame(rest))


def midi_files_of(table: pd.DataFrame, metre: Metre) -> list[bytes]:
    """Write each sample of `sample_table` as MIDI."""
    codes, events = pd.factorize(table["event"])
    pitches, frames = pitches_of(list(events), "MIDI"), table["frame"].to_numpy() - 1
    labels = table.drop(columns=["frame", "event", "drawn"])
    opens = (labels != labels.shift()).any(axis=1).to_numpy() | (np.diff(frames, prepend=0) < 0)
    files = []
    for rows in np.split(np.arange(len(table)), np.flatnonzero(opens)[1:]):
        roll = np.zeros((frames[rows[-1]] + 1, len(pitches) + 1), bool)  # Silence has the code -1.
        roll[frames[rows], codes[rows]] = True
        files.append(midi_bytes(roll[:, :-1], pitches, metre))
    return files
