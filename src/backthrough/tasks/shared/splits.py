"""A split has three parts, and cases are dealt into them so that each gets its share of every stratum."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tables import Table
from backthrough.tasks.shared.arrays import Codes, Floats, Indices
from backthrough.tasks.shared.classification import sum_by
from backthrough.wording import quoted

HELD_OUT = 0.15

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


def deal(strata: Codes, blocks: Indices, shares: Sequence[float]) -> Indices:
    """Give each case a part. Parts get their shares of the cases and of each stratum, as whole blocks allow.

    The blocks that are hardest to place go first, each to where it adds least to χ² against those shares.
    The result depends on no seed, so that runs on one file have the same folds.
    """
    names, blocks = np.unique(blocks, return_inverse=True)
    loads = sum_by(np.column_stack([strata, np.ones(len(strata), bool)]), blocks).astype(np.float64)
    relative = loads / loads.sum(0).clip(min=1)
    order = np.random.default_rng(0).permutation(len(names))
    order = order[np.argsort(-relative.max(1)[order], kind="stable")]

    wanted = np.array(shares)
    held, parts = np.zeros((len(wanted), loads.shape[1])), np.empty(len(names), np.intp)
    for left, block in zip(range(len(order), 0, -1), order, strict=True):
        cost = (held + loads[block] / 2) @ relative[block] / wanted
        if left <= len(wanted) and left <= np.count_nonzero(held[:, -1] == 0):
            cost[held[:, -1] > 0] = np.inf  # no part stays empty
        parts[block] = part = cost.argmin()
        held[part] += loads[block]
    return parts[blocks]


def quarters(values: Floats, parts: Indices | None) -> Codes:
    """Make strata of numbers. Each given part is ranked by itself, so that test targets move no other case."""
    ranks = (
        pd.Series(values).groupby(np.zeros(len(values)) if parts is None else parts).rank("first", pct=True)
    )
    return np.asarray(np.ceil(ranks.to_numpy() * 4)[:, None] == np.arange(1, 5))


def time_cuts(began: Floats) -> Floats | None:
    """Find the times at which validation and test begin, unless ties would leave a part empty."""
    ordered, count = np.sort(began), max(1, round(HELD_OUT * len(began)))
    if len(began) <= 2 * count:
        return None
    cuts = ordered[[-2 * count, -count]]
    return cuts if ordered[0] < cuts[0] < cuts[1] else None


def read_split_column(table: Table, column: str) -> Indices:
    """Find each row's place in `PARTS`."""
    names = table.frame[column].str.casefold().map(PART_NAMES)
    if names.isna().any():
        raise InputError(
            f"{table.cell(int(names.isna().argmax()), column)} is not train, validation or test."
        )
    for name in ("train", "test"):
        if not (names == name).any():
            raise InputError(f"No row says {name!r} in column {quoted(column)} (--split-column).")
    return np.asarray(names.map(PARTS.index), np.intp)
