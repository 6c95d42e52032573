"""Whole cases or pieces go to training, validation and test."""

import numpy as np

from backthrough.errors import InputError
from backthrough.tasks.events.corpus import Corpus
from backthrough.tasks.shared.arrays import Indices
from backthrough.tasks.shared.splits import HELD_OUT, PARTS, draw_parts
from backthrough.wording import counted


def split(corpus: Corpus, notes: list[str]) -> tuple[list[Corpus], str]:
    """Give each of `PARTS`, filling in those that the data does not name, and a phrase on how."""
    noun, steps = corpus.noun, "events" if corpus.is_log else "frames"
    filled = corpus.lengths > 0
    if empty := int((~filled).sum()):
        notes.append(f"Left out {counted(empty, noun)} with no {steps}.")
    named = np.full(len(filled), "train") if corpus.parts is None else corpus.parts.to_numpy()
    parts = {part: np.flatnonzero(filled & (named == part)) for part in PARTS}
    pool, missing = parts["train"], [part for part in PARTS[1:] if not len(parts[part])]
    if not len(pool):
        raise InputError(f"The data has no {steps} to train on.")
    if len(pool) <= len(missing):
        raise InputError(
            f"{counted(len(pool), noun)} cannot be split for training, validation and test. Cut a "
            f'long sequence into {noun}s: the earlier under "train", the later under "valid" and "test".'
        )
    how = "as the data named them"
    if missing and (drawn := _by_time(corpus, notes)):
        parts, how = drawn, f"in the order in which the {noun}s began"
    elif missing:
        ranks = np.argsort(np.random.default_rng(0).permutation(len(pool))[::-1])
        parts |= {part: pool[chosen] for part, chosen in draw_parts(ranks, missing, noun, notes).items()}
        how = f"with whole {noun}s drawn at random for {' and '.join(missing)}"
    return [corpus.take(parts[part]) for part in PARTS], how


def _by_time(corpus: Corpus, notes: list[str]) -> dict[str, Indices] | None:
    """Hold out the sequences that begin last. Only a table has times, and it names no parts."""
    if corpus.times is None:
        return None
    began, count = corpus.times[corpus.starts], max(1, round(HELD_OUT * len(corpus.lengths)))
    if np.unique(began, return_counts=True)[1].max() > len(began) / 2:
        notes.append(
            f"Most {corpus.noun}s begin at the same time, so the time cannot order them for the split."
        )
        return None
    notes.append(
        f"Held out the last {counted(count, corpus.noun)} to begin for test, and as many before for validation."
    )
    order = np.argsort(began, kind="stable")
    return dict(zip(PARTS, np.split(order, [-2 * count, -count]), strict=True))
