"""Folds that split no group and give every category its share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from backthrough.errors import InputError
from backthrough.tasks.text.corpus import TEST, TRAIN, VALIDATION, Corpus
from backthrough.tasks.text.metrics import Codes, sum_by
from backthrough.tasks.text.tokens import Indices
from backthrough.wording import counted, listed, quoted

HELD_OUT = 0.15  # of the training part, for stopping and thresholds
FEWEST_GROUPS = 4  # two folds, each of which leaves a group for training and one for validation


class Split(NamedTuple):
    train: Indices
    validation: Indices
    test: Indices


def deal(codes: Codes, groups: Indices, shares: Sequence[float]) -> Indices:
    """Each text's part. Parts get their shares of the texts and of each category, as whole groups allow.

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


def hold_out(corpus: Corpus, rows: Indices, test: Indices) -> Split:
    """Divide `rows` into training and validation."""
    part = deal(corpus.codes[rows], corpus.groups[rows], [1 - HELD_OUT, HELD_OUT])
    return Split(rows[part == 0], rows[part == 1], test)


def make_folds(corpus: Corpus, count: int) -> Indices:
    """Each text's fold, or a refusal if the data cannot fill that many."""
    unit, groups = "group" if corpus.grouped else "text", int(corpus.groups.max()) + 1
    if groups < max(count, FEWEST_GROUPS):
        source = (
            f"Column {quoted(corpus.columns['group'])} (--group) has" if corpus.grouped else "The data has"
        )
        remedy = (
            f"Give --folds {groups}." if groups >= FEWEST_GROUPS else f"It takes {FEWEST_GROUPS} or more."
        )
        raise InputError(f"{source} only {counted(groups, unit)}, too few for {count} folds. {remedy}")
    for codes, problem in ((corpus.codes, "rare"), (~corpus.codes, "common")):
        spread = (sum_by(codes, corpus.groups) > 0).sum(0)
        if len(short := np.flatnonzero(spread < count)):
            verb = "in" if problem == "rare" else "absent from"
            named = listed(
                f"{quoted(corpus.categories[c])} ({verb} {counted(spread[c], unit)})" for c in short
            )
            fewer = f", or give --folds {spread.min()}" if spread.min() >= 2 else ""
            raise InputError(
                f"Too {problem} for {count} folds, each of which needs texts with and without a category: "
                f"{named}. Leave {'it' if len(short) == 1 else 'them'} out with --ignore{fewer}."
            )
    return deal(corpus.codes, corpus.groups, [1 / count] * count)


def given_split(corpus: Corpus, notes: list[str]) -> Split:
    """The parts that `--split-column` names, with validation texts drawn from training if it has none."""
    split = Split(*(np.flatnonzero(corpus.parts == part) for part in (TRAIN, VALIDATION, TEST)))
    if not len(split.validation):
        if len(np.unique(corpus.groups[split.train])) < 2:
            raise InputError("The training part is too small to spare any of it for validation.")
        split = hold_out(corpus, split.train, split.test)
        notes.append(
            f"No row is marked for validation, so {HELD_OUT:.0%} of the training part serves as that."
        )

    def one_sided(rows: Indices) -> str:
        codes = corpus.codes[rows]
        return listed(quoted(corpus.categories[c]) for c in np.flatnonzero(codes.all(0) | ~codes.any(0)))

    if names := one_sided(split.train):
        raise InputError(
            f"Too rare or too common to learn, being in none or all of the training texts: {names}. "
            "Leave that out with --ignore."
        )
    for rows, part in ((split.validation, "validation"), (split.test, "test")):
        if not corpus.codes[rows].any():
            raise InputError(f"No {part} text has any category. Check that those rows have been coded.")
    if names := one_sided(split.validation):
        notes.append(f"In none or all of the validation texts, so that no threshold can be tuned: {names}.")
    if names := one_sided(split.test):
        notes.append(f"In none or all of the test texts, so that some scores are undefined: {names}.")
    return split
