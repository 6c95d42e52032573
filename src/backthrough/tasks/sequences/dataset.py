"""The recordings' columns get their roles: inputs, a target, groups and parts."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings.sequences import Arrays, SequencesSettings
from backthrough.tables import follow_choices
from backthrough.tables.series.rows import natural
from backthrough.tasks.sequences import columns
from backthrough.tasks.sequences.reading import read
from backthrough.tasks.sequences.recordings import Joined, Recordings
from backthrough.tasks.sequences.steps import Steps
from backthrough.tasks.sequences.tabular import LAYOUT, Known
from backthrough.tasks.shared.arrays import Codes, Floats, Indices
from backthrough.tasks.shared.division import for_reading
from backthrough.tasks.shared.giveaways import moves_with, set_aside, tells_class, tells_number
from backthrough.tasks.shared.splits import PARTS, read_split_column
from backthrough.tasks.shared.targets import MOST_CLASSES
from backthrough.wording import counted, listed, quoted

MOST_WHOLE_STEPS = 100_000  # A target of the whole sequence needs the gradient through all its steps at once.


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """A case is a sequence or, if `settings.each_step`, a step. Every sequence has a case with a target."""

    settings: SequencesSettings
    steps: Steps
    inputs: list[str]
    channels: int  # This is `Recordings.channels`.
    codes: dict[str, tuple[float, ...]]  # These numbers mean missing, by column.
    real: dict[str, tuple[float, ...]]  # This is `Recordings.real`.
    target: str
    truth: Floats  # Each case has its number or the place of its class, or else NaN.
    classes: list[str]  # There are none if the target is a number.
    places: list[str]  # Each class is first written here.
    names: list[str]  # of the sequences
    others: pd.DataFrame  # Each sequence has its group, or else its value of each unused column.
    spans: Indices | None  # These are `Recordings.spans`.
    parts: Indices | None  # Each sequence has its place in `PARTS`.
    notes: list[str]

    def cases(self, sequences: Indices) -> Indices:
        return self.steps.rows_of(sequences) if self.settings.each_step else sequences

    def owners(self, sequences: Indices) -> Indices:
        """Give the sequence of each of `cases`."""
        return np.repeat(sequences, self.steps.lengths[sequences]) if self.settings.each_step else sequences


def read_dataset(data: Any, settings: SequencesSettings) -> Dataset:
    group, settings = settings.group, for_reading(settings)
    recordings = first = read(data, settings, Known())
    given, settings, notes = settings, first.settings, list(first.about.notes)
    if settings.label is None and settings.target is None:
        raise InputError("Name the column of classes with --label, or of numbers with --target.")
    if settings.rate and not first.channels:
        raise InputError(f"--rate is for sound, and {first.about.name} has none.")
    target = _target(first)
    each_step = settings.each_step or _changes_by_step(first, target)
    parts = _named_parts(first)
    inputs, unused = columns.choose_inputs(first, _untested(parts, len(first.lengths)), notes)
    if (test := _test_data(data, str(target.name)) or settings.test) is not None:
        alike = replace(settings, **{name: getattr(given, name) for name in (*LAYOUT, "dates")})
        second = follow_choices(
            alike, settings, lambda each: read(test, each, Known(first.codes, settings.dates, first.real))
        )
        notes += [note for note in second.about.notes if note not in notes]
        roles = [str(first.column(name).name) for name in (target.name, settings.group) if name]  # type: ignore[arg-type]
        recordings = Joined(first, second, [*inputs, *roles])
        target = _target(recordings)
        parts = np.repeat(
            [PARTS.index("train"), PARTS.index("test")], [len(first.lengths), len(second.lengths)]
        )

    kept = _with_targets(recordings, target, each_step, notes)
    steps = Steps(recordings.values(inputs), recordings.lengths, recordings.gaps)
    whole = None if each_step else columns.one_each(recordings, target, "the target")
    truth = target.iloc[steps.rows_of(kept)] if whole is None else whole.iloc[kept]
    if truth.nunique() < 2:
        raise InputError(f"The target {quoted(target.name)} never changes, so there is nothing to learn.")
    classes = _classes(target, notes) if settings.label else {}
    others = _others(recordings, [name for name in unused if [name] != recordings.ids])
    for name in unused if parts is None else ():
        if columns.names_parts(recordings.column(name)):
            notes.append(f"Column {quoted(name)} names parts. To use them, give it as --split-column.")
    values = np.asarray(truth.map({name: at for at, name in enumerate(classes)}) if classes else truth, float)
    steps = steps.take(kept)
    if settings.inputs is None:
        taught = _untested(parts, len(recordings.lengths))[kept]
        known = np.where(taught[steps.owner], values if each_step else values[steps.owner], np.nan)
        steps, inputs = _without_giveaways(steps, inputs, first.channels, known, bool(classes), notes)
    return Dataset(
        settings=replace(settings, each_step=each_step, group=group),
        steps=steps,
        inputs=inputs,
        channels=first.channels,
        codes={name: first.codes[name] for name in inputs if name in first.codes},
        real={name: first.real[name] for name in inputs if first.real.get(name)},
        target=str(target.name),
        truth=values,
        classes=list(classes),
        places=[recordings.where(row, str(target.name)) for row in classes.values()],
        names=[recordings.names[at] for at in kept],
        others=others.iloc[kept],
        spans=None if recordings.spans is None else recordings.spans[kept],
        parts=None if parts is None else parts[kept],
        notes=list(map(str, notes)),
    )


def _test_data(data: Any, target: str) -> Arrays | None:
    if not (isinstance(data, Arrays) and "test" in data.given):
        return None
    if (
        not isinstance(pair := data.given["test"], tuple | list)
        or len(pair) != 2
        or data.given.keys() - {"test", target}
    ):
        raise InputError(
            "With arrays, `test` is a pair of sequences and targets. For groups, use `split_column`."
        )
    return Arrays(pair[0], {target: pair[1]})


def _target(recordings: Recordings) -> pd.Series:
    """Give the target at every step."""
    label, number = recordings.settings.label, str(recordings.settings.target)
    if label is not None:
        target = columns.as_words(recordings, label, "--label")
    else:
        target = pd.Series(recordings.numbers(number, "--target"), name=recordings.column(number).name)
    if not target.notna().any():
        raise InputError(f"The target {quoted(target.name)} has no values in {recordings.about.name}.")
    return target


def _changes_by_step(recordings: Recordings, target: pd.Series) -> bool:
    """Tell whether the target belongs to each step. A change in only a few sequences may be a slip, so ask."""
    changed = columns.changes(target, recordings.owner)
    changing = len(np.unique(recordings.owner[changed]))
    able = int((np.bincount(recordings.owner, target.notna()) > 1).sum())
    if 0 < changing < min(able / 2, max(3, able / 5)):
        raise InputError(
            f"The target {quoted(target.name)} changes within only {changing:,} of {counted(able, 'sequence')}: "
            f"{columns.first_change(recordings, target, changed)}. If it belongs to the whole sequence, correct "
            "that. If it belongs to each step, give --each-step."
        )
    return changing > 0


def _with_targets(recordings: Recordings, target: pd.Series, each_step: bool, notes: list[str]) -> Indices:
    """List the sequences that have a target."""
    has = np.bincount(recordings.owner, target.notna()) > 0
    if not has.all():
        example = recordings.name_of(int(has.argmin()))
        notes.append(
            f"Left out {counted(int((~has).sum()), 'sequence')} with no target, the first being {example}."
        )
    longest = int((recordings.lengths * has).argmax())
    if not each_step and recordings.lengths[longest] > MOST_WHOLE_STEPS:
        raise InputError(
            f"The sequence {recordings.name_of(longest)} has {recordings.lengths[longest]:,} steps, and with one "
            f"target for all of it the limit is {MOST_WHOLE_STEPS:,}. Cut it into pieces, and keep those together "
            "with --group."
        )
    return np.flatnonzero(has)


def _classes(target: pd.Series, notes: list[str]) -> dict[str, int]:
    """Give each class the row in which it first comes."""
    firsts = target.dropna().drop_duplicates()
    if len(firsts) > MOST_CLASSES:
        raise InputError(
            f"Column {quoted(target.name)} (--label) has {len(firsts):,} classes, and the limit is {MOST_CLASSES}. "
            "For a number, give --target."
        )
    classes = dict(sorted(zip(firsts, firsts.index, strict=True), key=lambda pair: natural(pair[0])))
    folded = [name.casefold() for name in classes]
    if twins := [name for name in classes if folded.count(name.casefold()) > 1]:
        notes.append(f"These classes differ only in case, and were kept apart: {listed(map(quoted, twins))}.")
    return classes


def _without_giveaways(
    steps: Steps, inputs: list[str], channels: int, truth: Floats, classes: bool, notes: list[str]
) -> tuple[Steps, list[str]]:
    """Set aside the columns that tell the `truth` of the training steps. Channels are no columns."""

    def tells(values: Floats) -> bool:
        if classes:
            return tells_class(values, truth, steps.owner)
        return tells_number(values, truth) and moves_with(values, truth, steps.owner)

    found = [inputs[at] for at in range(channels, len(inputs)) if tells(steps.values[:, at])]
    if not (kept := set_aside(inputs, found, notes)):
        raise InputError(f"No input is left. {notes[-1]}")
    return replace(steps, values=steps.values[:, np.isin(inputs, kept)]) if found else steps, kept


def _others(recordings: Recordings, unused: list[str]) -> pd.DataFrame:
    if (name := recordings.settings.group) is None:
        shared = [name for name in unused if name in recordings.columns]
        return pd.DataFrame(
            {
                name: columns.as_words(recordings, name, "").groupby(recordings.owner).first()
                for name in shared
            },
            range(len(recordings.lengths)),
        )
    groups = columns.one_each(recordings, columns.as_words(recordings, name, "--group"), "--group")
    if groups.isna().any():
        sequence = recordings.name_of(int(groups.isna().argmax()))
        raise InputError(f"The sequence {sequence} has no value in column {quoted(groups.name)} (--group).")
    return groups.to_frame()


def _untested(parts: Indices | None, count: int) -> Codes:
    return np.ones(count, bool) if parts is None else np.asarray(parts != PARTS.index("test"))


def _named_parts(recordings: Recordings) -> Indices | None:
    if (name := recordings.settings.split_column) is None:
        return None
    parts = columns.one_each(
        recordings, columns.as_words(recordings, name, "--split-column"), "--split-column"
    )
    frame = parts.astype(object).fillna("").to_frame()
    return read_split_column(replace(recordings.about, frame=frame, strays={}), str(parts.name))
