"""A column that names persons, or whatever else makes cases alike, is found by its name or by what it does."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import special

from backthrough.tables.lookup import fold
from backthrough.tasks.shared.arrays import Codes, Indices
from backthrough.tasks.shared.classification import sum_by
from backthrough.tasks.shared.copies import numbered
from backthrough.tasks.shared.splits import PART_NAMES

# A person comes before what a person may have several of.
_NAMES = (
    *("speaker", "author", "subject", "subj", "participant", "patient", "person", "respondent", "writer"),
    *("user", "username", "student", "child", "customer", "client", "interviewee", "volunteer", "actor"),
    *("animal", "household", "session", "recording", "interview", "conversation", "thread", "document"),
)
_ENDINGS = re.compile(r" ?(id|ids|no|nr|num|number|name|code|key|uuid)$|^id ")
_FEWEST_SUSPECTS, _FEWEST_TELLING = 5, 8


def numbers_of(column: pd.Series) -> Indices:
    """Number a column's groups. Ann and ANN are one, and each blank is a group of its own."""
    places, values = pd.factorize(column.astype(object).map(str, na_action="ignore"))
    names = np.array([*map(fold, values), ""], object)[places]
    blank = np.isin(names, ["", "nan", "n/a", "null"])
    names[blank] = np.flatnonzero(blank)
    return numbered(names)


def named_group(columns: pd.DataFrame) -> str | None:
    """Find a column whose name says that it is a group, such as `speaker` or `AuthorID`, and whose values recur."""
    words = {name: _ENDINGS.sub("", re.sub(r"\W+", " ", fold(name)).strip()) for name in columns.columns}
    named = sorted((_NAMES.index(word), name) for name, word in words.items() if word in _NAMES)
    return next((name for _, name in named if 0 < numbers_of(columns[name]).max() < len(columns) - 1), None)


def suspects(columns: pd.DataFrame, strata: Codes) -> Iterator[tuple[str, Indices]]:
    """Yield the columns whose values recur and are neither parts nor the target, the most like a name first."""
    patterns, found = np.unique(strata, axis=0, return_inverse=True)[1].ravel(), []
    for name in columns.columns:
        groups, values = numbers_of(columns[name]), columns[name].dropna().astype(str)
        count = int(groups.max()) + 1
        if not _FEWEST_SUSPECTS <= count <= len(groups) / 2 or values.str.casefold().isin(PART_NAMES).all():
            continue
        if not count == patterns.max() + 1 == len(np.unique(patterns * count + groups)):
            # A measurement, such as a weight, may tell the subjects apart as well as their names do.
            found.append((values.str.fullmatch(r"-?\d+\.\d+").any(), -count, name, groups))
    for *_, name, groups in sorted(found, key=lambda each: each[:2]):
        yield name, groups


def tells_the_target(groups: Indices, strata: Codes) -> bool:
    """Say whether many groups explain over half of the target's variance (ω²), which no chance would do."""
    count, cases = int(groups.max()) + 1, len(groups)
    total = strata.var(0).sum() * cases
    if count < max(_FEWEST_TELLING, 2 * strata.shape[1]) or not total:
        return False
    sums = sum_by(strata, groups)
    within = max(float((sums - sums**2 / np.bincount(groups)[:, None]).sum()), 1e-9)
    noise, between = within / (cases - count), total - within
    chance = special.fdtrc(count - 1, cases - count, between / (count - 1) / noise)
    return bool((between - (count - 1) * noise) / (total + noise) > 0.5 and chance < 1e-4)
