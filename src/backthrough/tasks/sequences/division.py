"""Sequences are divided whole, with each class, or each quarter of the numbers, spread over the parts."""

import numpy as np

from backthrough.errors import InputError
from backthrough.tasks.sequences.dataset import Dataset
from backthrough.tasks.shared.arrays import Codes
from backthrough.tasks.shared.copies import copies_among, overlapping
from backthrough.tasks.shared.division import Cases, Division, Need, divide
from backthrough.tasks.shared.splits import PARTS, Split, quarters
from backthrough.wording import listed, quoted

DEFAULT_FOLDS = 5
_REMEDY = (
    "Each fold needs every class, so correct such labels, merge them into another class or make them blank"
)


def divide_sequences(dataset: Dataset, notes: list[str]) -> Division:
    count, known, parts = len(dataset.names), np.isfinite(dataset.truth), dataset.parts
    for part in ("train", "test") if parts is not None else ():
        if not np.any(parts == PARTS.index(part)):
            raise InputError(f"No {'training' if part == 'train' else part} sequence has a target.")
    owners, truth = dataset.owners(np.arange(count))[known], dataset.truth[known]
    if dataset.classes:
        strata = np.zeros((count, len(dataset.classes)), bool)
        strata[owners, truth.astype(np.intp)] = True
    else:
        strata = quarters(np.bincount(owners, truth) / np.bincount(owners), parts)
    names = [
        f"{quoted(name)} at {place}" for name, place in zip(dataset.classes, dataset.places, strict=True)
    ]
    copies = copies_among(dataset.steps.values, dataset.steps)
    cases = Cases(
        noun="sequence",
        strata=strata,
        content=copies.content,
        overlaps=copies.overlaps if dataset.spans is None else overlapping(dataset.spans),
        columns=dataset.others,
        parts=parts,
        needs=[Need(names, strata, "rare", "in", _REMEDY)] if names else [],
    )
    division = divide(cases, dataset.settings, notes, folds=dataset.settings.folds, usual=DEFAULT_FOLDS)
    if names and parts is not None:
        _check_classes(strata, names, division.splits[0], notes)
    return division


def _check_classes(strata: Codes, names: list[str], split: Split, notes: list[str]) -> None:
    taught = strata[split.train].any(0)
    if taught.sum() < 2:
        raise InputError("Every training target is of one class, so there is nothing to learn.")
    for rows, part in ((split.validation, "validation"), (split.test, "test")):
        if not strata[rows][:, taught].any():
            raise InputError(f"No {part} target is a class that training has.")
    if not taught.all():
        lacking = listed(names[at] for at in np.flatnonzero(~taught))
        notes.append(f"Training lacks these classes, so their cases count as missed: {lacking}.")
