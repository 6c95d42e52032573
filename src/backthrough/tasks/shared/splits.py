"""Cases are held out, or dealt into folds that split no group and give every category its share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tables import Table
from backthrough.tasks.shared.arrays import Codes, Indices
from backthrough.tasks.shared.classification import sum_by
from backthrough.wording import counted, listed, quoted

HELD_OUT = 0.15
FEWEST_GROUPS = 4  # Each of two folds then leaves a group for training and one for validation.
PARTS = ("train", "validation", "test")
PART_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "development"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


class Split(NamedTuple):
    train: Indices
    validation: Indices
    test: Indices


@dataclass(frozen=True, kw_only=True)
class Cases:
    """Dividing cases takes no more knowledge of them than this."""

    noun: ClassVar[str] = "case"
    balanced: ClassVar[str] = "the categories"

    categories: list[str]
    codes: Codes
    groups: Indices  # They are numbered from 0. Without `--group`, each case is a group of its own.
    parts: Indices | None  # `--split-column` gives each case's place in `PARTS`.
    columns: dict[str, str]  # The file spells the column in each role, such as "group", in this way.

    @property
    def grouped(self) -> bool:
        return "group" in self.columns

    @property
    def absent(self) -> Codes:
        """Mark the cases that are known to lack each category."""
        return ~self.codes

    @property
    def unit(self) -> str:
        """Name what is dealt into the folds."""
        return "group" if self.grouped else self.noun

    def check_folds(self, count: int) -> None:
        """Refuse a category that cannot be in, and absent from, so many folds."""
        for codes, problem in ((self.codes, "rare"), (self.absent, "common")):
            spread = (sum_by(codes, self.groups) > 0).sum(0)
            if len(short := np.flatnonzero(spread < count)):
                verb = "in" if problem == "rare" else "absent from"
                named = listed(
                    f"{quoted(self.categories[c])} ({verb} {counted(spread[c], self.unit)})" for c in short
                )
                fewer = f", or give --folds {spread.min()}" if spread.min() >= 2 else ""
                raise InputError(
                    f"Too {problem} for {count} folds, each of which needs {self.noun}s with and without a "
                    f"category: {named}. Leave {'it' if len(short) == 1 else 'them'} out with --ignore{fewer}."
                )

    def check_split(self, split: Split, notes: list[str]) -> None:
        """Refuse a given split that cannot teach or judge the categories."""
        noun = self.noun

        def one_sided(rows: Indices) -> str:
            both = self.codes[rows].any(0) & self.absent[rows].any(0)
            return listed(quoted(self.categories[c]) for c in np.flatnonzero(~both))

        if names := one_sided(split.train):
            raise InputError(
                f"Too rare or too common to learn, being in none or all of the training {noun}s: {names}. "
                "Leave that out with --ignore."
            )
        for rows, part in ((split.validation, "validation"), (split.test, "test")):
            if not self.codes[rows].any():
                raise InputError(f"No {part} {noun} has any category. Check that those rows have been coded.")
        if names := one_sided(split.validation):
            notes.append(
                f"In none or all of the validation {noun}s, so that no threshold can be tuned: {names}."
            )
        if names := one_sided(split.test):
            notes.append(f"In none or all of the test {noun}s, so that some scores are undefined: {names}.")


class Division:
    """Cases are divided as `--split-column` says, or else into `folds` folds."""

    def __init__(self, cases: Cases, folds: int, notes: list[str]) -> None:
        self.cases = cases
        self.given = None if cases.parts is None else _given_split(cases, notes)
        if self.given is None:
            _check_folds(cases, folds)
            fold_of = deal(cases.codes, cases.groups, [1 / folds] * folds)
            self.tests = [np.flatnonzero(fold_of == index) for index in range(folds)]
        else:
            self.tests = [self.given.test]

    def split(self, index: int) -> Split:
        """Return a fold's parts. After the folds comes one with no test part, for the final model."""
        test = self.tests[index] if index < len(self.tests) else np.empty(0, np.intp)
        return self.given or hold_out(self.cases, np.setdiff1d(np.arange(len(self.cases.codes)), test), test)

    def __str__(self) -> str:
        cases = self.cases
        if self.given is not None:
            train, validation, test = map(len, self.given)
            return f"Training has {counted(train, cases.noun)}, validation {validation:,} and test {test:,}"
        sizes = sorted({len(test) for test in self.tests})
        span = (f"{sizes[0]:,} to " if len(sizes) > 1 else "") + counted(sizes[-1], cases.noun)
        groups = f" They split none of the {cases.groups.max() + 1:,} groups." if cases.grouped else ""
        return (
            f"The {len(self.tests)} folds hold {span} each, and are balanced over {cases.balanced}.{groups} "
            f"Each time, {HELD_OUT:.0%} of the other folds is held out for validation"
        )


def draw_parts(ranks: Indices, missing: Sequence[str], noun: str, notes: list[str]) -> dict[str, Indices]:
    """Give `HELD_OUT` of the ranks, lowest first, to each `missing` part, and leave the rest to "train".

    Cases of one rank stay together. The ranks must not depend on the seed, so that runs on one file
    share their test cases.
    """
    count = max(1, round(HELD_OUT * (ranks.max() + 1)))
    lots = np.minimum(ranks // count, len(missing))
    notes.append(f"Drew {counted(count, noun)} at random for {', and as many for '.join(missing)}.")
    return {part: np.flatnonzero(lots == lot) for lot, part in enumerate([*missing, "train"])}


def deal(codes: Codes, groups: Indices, shares: Sequence[float]) -> Indices:
    """Give each case a part. Parts get their shares of the cases and of each category, as whole groups allow.

    The groups that are hardest to place go first, each to where it adds least to χ² against those shares.
    The result depends on no seed, so that runs on one file have the same folds.
    """
    names, groups = np.unique(groups, return_inverse=True)
    loads = sum_by(np.column_stack([codes, np.ones(len(codes), bool)]), groups).astype(np.float64)
    relative = loads / loads.sum(0).clip(min=1)
    order = np.random.default_rng(0).permutation(len(names))
    order = order[np.argsort(-relative.max(1)[order], kind="stable")]

    wanted = np.array(shares)
    held, parts = np.zeros((len(wanted), loads.shape[1])), np.empty(len(names), np.intp)
    for left, group in zip(range(len(order), 0, -1), order, strict=True):
        cost = (held + loads[group] / 2) @ relative[group] / wanted
        if left <= len(wanted) and left <= np.count_nonzero(held[:, -1] == 0):
            cost[held[:, -1] > 0] = np.inf  # no part stays empty
        parts[group] = part = cost.argmin()
        held[part] += loads[group]
    return parts[groups]


def hold_out(cases: Cases, rows: Indices, test: Indices) -> Split:
    """Divide `rows` into training and validation."""
    part = deal(cases.codes[rows], cases.groups[rows], [1 - HELD_OUT, HELD_OUT])
    return Split(rows[part == 0], rows[part == 1], test)


def read_split_column(table: Table, column: str, groups: "pd.Series[str] | None") -> Indices:
    """Find each row's place in `PARTS`, and refuse a group that lies in two."""
    names = table.frame[column].str.casefold().map(PART_NAMES)
    if names.isna().any():
        raise InputError(
            f"{table.cell(int(names.isna().argmax()), column)} is not train, validation or test."
        )
    for name in ("train", "test"):
        if not (names == name).any():
            raise InputError(f"No row says {name!r} in column {quoted(column)} (--split-column).")
    if groups is not None and (strays := names != names.groupby(groups).transform("first")).any():
        raise InputError(
            f"--split-column puts the group {table.cell(int(strays.argmax()), str(groups.name))} in two "
            "parts, which would flatter every model. Use --folds, or leave out --group."
        )
    return np.asarray(names.map(PARTS.index), np.intp)


def _check_folds(cases: Cases, count: int) -> None:
    """Refuse data that cannot fill so many folds."""
    unit, groups = cases.unit, int(cases.groups.max()) + 1
    if groups < max(count, FEWEST_GROUPS):
        source = f"Column {quoted(cases.columns['group'])} (--group) has" if cases.grouped else "The data has"
        remedy = (
            f"Give --folds {groups}." if groups >= FEWEST_GROUPS else f"It takes {FEWEST_GROUPS} or more."
        )
        raise InputError(f"{source} only {counted(groups, unit)}, too few for {count} folds. {remedy}")
    cases.check_folds(count)


def _given_split(cases: Cases, notes: list[str]) -> Split:
    """Return the parts that `--split-column` names, with validation drawn from training if it has none."""
    split = Split(*(np.flatnonzero(cases.parts == part) for part in range(len(PARTS))))
    if not len(split.validation):
        if len(np.unique(cases.groups[split.train])) < 2:
            raise InputError("The training part is too small to spare any of it for validation.")
        split = hold_out(cases, split.train, split.test)
        notes.append(
            f"No row is marked for validation, so {HELD_OUT:.0%} of the training part serves as that."
        )
    cases.check_split(split, notes)
    return split
