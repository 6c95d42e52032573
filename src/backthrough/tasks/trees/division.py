"""Structures are divided into one split or into folds. Copies of a structure stay together."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tasks.shared.splits import Cases, Division, draw_parts
from backthrough.tasks.trees.pool import Pool
from backthrough.wording import counted

Parts = dict[str, Pool]

_STRATA = 4


@dataclass(frozen=True, kw_only=True)
class _Structures(Cases):
    noun: ClassVar[str] = "structure"
    balanced: ClassVar[str] = "the targets"

    @property
    def unit(self) -> str:
        return "distinct structure"

    def check_folds(self, count: int) -> None:
        """A class may be rare, as some tags always are. Where training lacks one, it counts as missed."""


def one_split(parts: Parts, notes: list[str]) -> Parts:
    """Draw the parts that were not given from the training part."""
    missing = [part for part in ("validation", "test") if part not in parts]
    if not missing:
        return parts
    pool = parts["train"]
    distinct, copy_of = np.unique(pool.forest.dag.roots, return_inverse=True)
    if len(distinct) <= len(missing):
        raise InputError(
            f"{counted(len(distinct), 'distinct structure')} cannot be split for training, validation and test."
        )
    ranks = np.random.default_rng(0).permutation(len(distinct))[copy_of]
    drawn = draw_parts(ranks, missing, "distinct structure", notes)
    return parts | {part: pool[chosen] for part, chosen in drawn.items()}


def folds_of(pool: Pool, count: int, notes: list[str]) -> Division:
    """Deal the structures by their last target, which is the root's if that has one."""
    forest, last = pool.forest, pool.forest.marks.starts[1:] - 1
    if pool.numbers is None:
        strata = forest.marks.codes[last]
    else:
        strata = np.ceil(pd.Series(pool.values[last]).rank(pct=True).to_numpy() * _STRATA)
    codes = strata[:, None] == np.unique(strata)
    groups = np.unique(forest.dag.roots, return_inverse=True)[1]
    return Division(
        _Structures(categories=[], codes=codes, groups=groups, parts=None, columns={}), count, notes
    )
