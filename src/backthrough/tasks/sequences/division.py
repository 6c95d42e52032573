"""Sequences are divided whole, with each class, or each quarter of the numbers, spread over the parts."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tasks.sequences.dataset import Dataset
from backthrough.tasks.shared.classification import sum_by
from backthrough.tasks.shared.splits import FEWEST_GROUPS, Cases, Division, Split
from backthrough.wording import counted, listed, quoted

DEFAULT_FOLDS = 5
_STRATA = 4


@dataclass(frozen=True, kw_only=True)
class _Sequences(Cases):
    """The categories are the classes. With numbers there are none, and `codes` only balance the parts."""

    noun: ClassVar[str] = "sequence"
    balanced: ClassVar[str] = "the target"

    places: list[str]

    def check_folds(self, count: int) -> None:
        spread = (sum_by(self.codes, self.groups) > 0).sum(0)
        if short := [at for at in range(len(self.categories)) if spread[at] < count]:
            named = listed(
                f"{quoted(self.categories[at])} (in {counted(spread[at], self.unit)}, first at {self.places[at]})"
                for at in short
            )
            fewer = f", or give --folds {spread.min()}" if spread.min() >= 2 else ""
            raise InputError(
                f"Too rare for {count} folds, each of which needs every class: {named}. Correct such labels, merge "
                f"them into another class or make them blank{fewer}."
            )

    def check_split(self, split: Split, notes: list[str]) -> None:
        if not (len(split.train) and len(split.test)):
            raise InputError(f"No {'test' if len(split.train) else 'training'} sequence has a target.")
        if not self.categories:
            return
        taught = self.codes[split.train].any(0)
        if taught.sum() < 2:
            raise InputError("Every training target is of one class, so there is nothing to learn.")
        for rows, part in ((split.validation, "validation"), (split.test, "test")):
            if not self.codes[rows][:, taught].any():
                raise InputError(f"No {part} target is a class that training has.")
        if not taught.all():
            named = listed(
                f"{quoted(self.categories[at])} (first at {self.places[at]})"
                for at in np.flatnonzero(~taught)
            )
            notes.append(f"Training lacks these classes, so their cases count as missed: {named}.")


def divide(dataset: Dataset, notes: list[str]) -> Division:
    count = len(dataset.names)
    known = np.isfinite(dataset.truth)
    owners, truth = dataset.owners(np.arange(count))[known], dataset.truth[known]
    codes = np.zeros((count, len(dataset.classes) or _STRATA), bool)
    if dataset.classes:
        codes[owners, truth.astype(np.intp)] = True
    else:
        means = pd.Series(np.bincount(owners, truth) / np.bincount(owners))
        # Each given part is ranked by itself, so that test targets have no say in the validation part.
        ranks = means.groupby(np.zeros(count) if dataset.parts is None else dataset.parts).rank(
            "first", pct=True
        )
        codes[np.arange(count), np.ceil(ranks * _STRATA).astype(int) - 1] = True
    groups = np.arange(count) if dataset.groups is None else pd.factorize(dataset.groups)[0]
    cases = _Sequences(
        categories=dataset.classes,
        places=dataset.places,
        codes=codes,
        groups=groups,
        parts=dataset.parts,
        columns={} if dataset.groups is None else {"group": str(dataset.groups.name)},
    )
    return Division(
        cases, dataset.settings.folds or int(np.clip(groups.max() + 1, FEWEST_GROUPS, DEFAULT_FOLDS)), notes
    )


def leaks(dataset: Dataset, division: Division) -> list[str]:
    """Warn of what lies on both sides of a test: a likely group, or a copy of a sequence."""
    splits, warnings = [division.split(index) for index in range(len(division.tests))], []

    def on_both_sides(values: pd.Series) -> int:
        """Count the test sequences whose value training has too."""
        return sum(
            int(values.iloc[each.test].dropna().isin(values.iloc[each.train]).sum()) for each in splits
        )

    if (likely := dataset.likely_groups) is not None and on_both_sides(likely):
        instead = " and no fixed test part" * (division.given is not None)
        warnings.append(
            f"Column {quoted(likely.name)} looks like a group: it has {likely.nunique():,} values, and training and "
            f"test share some. The scores may be too good for a new one. To find out, run with "
            f"`--group {likely.name}`{instead}."
        )
    parts = np.split(dataset.steps.values, dataset.steps.starts[1:])
    if copies := on_both_sides(pd.Series([hash(part.tobytes()) for part in parts])):
        warnings.append(
            f"Training has an exact copy of {counted(copies, 'test sequence')}, which flatters every model."
        )
    return warnings
