"""Whole cases or pieces go to training, validation and test. A log with times is cut by time."""

from dataclasses import replace

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings.events import EventsSettings
from backthrough.tasks.events.corpus import Corpus
from backthrough.tasks.shared.arrays import Codes, Floats, Indices
from backthrough.tasks.shared.copies import Stretches, beyond_chance, hashed, numbered, surprise
from backthrough.tasks.shared.division import Cases, divide, for_reading, hold_out
from backthrough.tasks.shared.splits import PARTS, Split, time_cuts
from backthrough.wording import counted

_ROUTINE = 0.1  # A path that this share of a log's cases takes is the way things are done, and no copy.
_LEAST_BEFORE = 1 / 3  # With a smaller share of their steps before the cut, the early cases teach too little.


class DividedCorpus:
    """A corpus is divided. `judged` holds each of `PARTS`, and `final` all the data with no test part."""

    def __init__(self, corpus: Corpus, settings: EventsSettings, notes: list[str]) -> None:
        noun, steps = corpus.noun, "events" if corpus.is_log else "frames"
        if empty := int((corpus.lengths == 0).sum()):
            notes.append(f"Left out {counted(empty, noun)} with no {steps}.")
            corpus = corpus.take(np.flatnonzero(corpus.lengths))
        parts = None if corpus.parts is None else corpus.parts.map(PARTS.index).to_numpy(np.intp)
        if not corpus.size or (parts is not None and parts.min()):
            raise InputError(f"The data has no {steps} to train on.")
        if len(corpus.lengths) < len(PARTS):
            raise InputError(
                f"{counted(len(corpus.lengths), noun)} cannot be split for training, validation and test. Cut a "
                f'long sequence into {noun}s: the earlier under "train", the later under "valid" and "test".'
            )
        self.how = "as the data named them" if parts is not None else f"with whole {noun}s drawn at random"

        times = _clock(corpus, notes)
        cuts = None if times is None or for_reading(settings).group else _cuts(corpus, times, notes)
        if times is not None and cuts is not None:
            # What follows the cut is new, whoever it belongs to.
            parts, corpus = np.searchsorted(cuts, times[corpus.starts], "right"), replace(corpus, others=None)
            self.how = f"in the order in which the {noun}s began, each part ending where the next began"
        strata = np.empty((len(corpus.lengths), 0), bool)
        cases = Cases(noun=noun, strata=strata, content=_content(corpus), columns=corpus.others, parts=parts)
        self.division = division = divide(cases, settings, notes)

        split, final = division.splits[0], division.final
        if times is None:
            self.judged, self.final = ([corpus.take(rows) for rows in each] for each in (split, final))
            return
        last = np.nextafter(times.max(), np.inf)
        if cuts is not None:  # The model that is handed over should train on the latest cases too.
            final = hold_out(cases, division.blocks, np.arange(len(strata)))
        self.judged = _as_of(corpus, split, [last] * 3 if cuts is None else [*cuts, last])
        self.final = _as_of(corpus, final, [last] * 3)
        if going := sum(int(part.is_open.sum()) for part in self.judged if part.is_open is not None):
            notes.append(
                f"{counted(going, 'case was', 'cases were')} still open when {'their' if going > 1 else 'its'} part "
                "ended, so no end was learned or scored there."
            )


def _content(corpus: Corpus) -> Indices:
    """Give copies one number: they have the same steps at the same times, and more of them than chance would."""
    count, marks = len(corpus.lengths), hashed(np.arange(len(corpus.events)) + 0.5).view(np.int64)
    steps = np.asarray(corpus.on.astype(np.int64) @ marks)
    rows = hashed(steps if corpus.times is None else np.column_stack([steps, corpus.times.view(np.int64)]))
    content = numbered(Stretches(rows)(corpus.starts, corpus.lengths))
    telling = np.add.reduceat(surprise(rows), corpus.starts) > beyond_chance(count**2)
    if corpus.is_log:
        telling &= np.bincount(content)[content] < max(_ROUTINE * count, 5)
    return np.where(telling, content, count + np.arange(count))


def _clock(corpus: Corpus, notes: list[str]) -> Floats | None:
    """Give the times, if all the sequences share one clock."""
    if corpus.times is None:
        return None
    if np.unique(corpus.times[corpus.starts], return_counts=True)[1].max() > len(corpus.lengths) / 2:
        notes.append(
            f"Most {corpus.noun}s begin at the same time, so the time cannot order them for the split."
        )
        return None
    return corpus.times


def _cuts(corpus: Corpus, times: Floats, notes: list[str]) -> Floats | None:
    began, noun = times[corpus.starts], corpus.noun
    cuts = time_cuts(began)
    if cuts is None or np.mean(times[began[corpus.owner] < cuts[0]] < cuts[0]) < _LEAST_BEFORE:
        notes.append(f"The {noun}s run side by side, so the time cannot order them for the split.")
        return None
    notes.append(
        f"Held out the last {counted(int((began >= cuts[1]).sum()), noun)} to begin for test, and about as many "
        "before for validation. Training and validation end where the next part begins."
    )
    return cuts


def _as_of(corpus: Corpus, split: Split, ends: list[float]) -> list[Corpus]:
    """Give each part as a log that was exported at its end."""
    parts = [corpus.take(rows).before(end) for rows, end in zip(split, ends, strict=True)]
    if not corpus.is_log:
        return [replace(part, is_open=None) for part in parts]
    return [
        replace(part, is_open=_still_open(part, end, parts[0])) for part, end in zip(parts, ends, strict=True)
    ]


def _still_open(part: Corpus, end: float, train: Corpus) -> Codes:
    """Mark the cases that go on after `end`, and those that more likely do than not.

    Training shows how often each event goes on or is the last, and how long the wait for a next one can be. After a
    silence s the odds of going on are then P(goes on | event) · P(wait > s) to P(last | event).
    """
    assert part.times is not None and part.is_open is not None
    assert train.times is not None and train.is_open is not None
    ended, events = train.is_last & ~train.is_open[train.owner], train.on.indices
    waits = np.sort(np.diff(train.times)[~train.is_last[:-1]])
    # One more case, of the usual kind, stands in where an event is rare.
    ends = (
        pd.Series(ended).groupby(events).agg(["sum", "size"]).reindex(range(len(part.events)), fill_value=0)
    )
    chance = ((ends["sum"] + ended.mean()) / (ends["size"] + 1)).to_numpy()[part.on.indices[part.is_last]]
    longer = 1 - np.searchsorted(waits, end - part.times[part.is_last]) / max(len(waits), 1)
    return np.asarray(part.is_open | ((1 - chance) * longer > chance))
