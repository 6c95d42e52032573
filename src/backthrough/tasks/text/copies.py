"""A model that has trained on a copy of a test text can look its codes up, so copies are kept together."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import regex
from scipy.cluster.hierarchy import DisjointSet

from backthrough.tasks.shared.arrays import Indices
from backthrough.tasks.shared.splits import Split
from backthrough.tasks.shared.words.splitting import normalise

_SLIGHT = regex.compile(r"[\s\p{P}]+")


def wordings(texts: Sequence[str]) -> Indices:
    """Give texts one number if they differ only in case, spacing or punctuation. An empty one is no copy."""
    plain = (normalise(text).strip() for text in texts)
    keys = [_SLIGHT.sub("", text) or text or row for row, text in enumerate(plain)]
    return np.asarray(pd.factorize(np.array(keys, object))[0], np.intp)


def join_groups(groups: Indices, wording: Indices, most: int) -> Indices:
    """Make blocks of the groups that share a text, as long as a block holds at most `most` texts.

    Without that limit, one common answer such as "no idea" would chain all the persons together.
    """
    sizes, blocks = np.bincount(groups), DisjointSet(range(groups.max() + 1))
    copied = np.bincount(wording)[wording] > 1
    for own in sorted(pd.Series(groups[copied]).groupby(wording[copied]).unique(), key=len):
        first, *rest = roots = {blocks[group] for group in own}
        if (size := sizes[[*roots]].sum()) <= most:
            for other in rest:
                blocks.merge(first, other)
            sizes[blocks[first]] = size
    return np.asarray(pd.factorize(np.array([blocks[group] for group in groups]))[0], np.intp)


def without_copies(split: Split, wording: Indices) -> Split:
    """Take the copies of test texts out of training and validation."""
    train, validation = (rows[~np.isin(wording[rows], wording[split.test])] for rows in split[:2])
    return Split(train, validation, split.test)
