"""An input that gives the answer away, such as the label under another name, is found here for every task."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from backthrough.tasks.shared.arrays import Floats, Indices
from backthrough.wording import counted, listed, quoted

_FEWEST, _MOST = 20, 20_000  # cases to judge by
_CORRELATION = 0.9999
_MISSED = 0.01  # A code for the class makes at most this share of the commonest class's mistakes.
_ASTRAY = (
    0.1  # A number in other units moves without the number, or against it, at under this share of steps.
)


def tells_number(values: Floats, truth: Floats) -> bool:
    """Say whether an input is the number in other units, or on another scale that keeps its order."""
    pair = _sample(values, truth)
    if len(pair) < _FEWEST or (pair.nunique() < 3).any():
        return False
    return any(abs(each.corr().to_numpy()[0, 1]) > _CORRELATION for each in (pair, pair.rank()))


def moves_with(values: Floats, truth: Floats, owners: Indices) -> bool:
    """Say whether an input follows the number within the sequences.

    Where their levels differ widely, those alone make today's price agree with tomorrow's.
    """
    rows = np.flatnonzero(np.isfinite(values) & np.isfinite(truth))
    own, wanted = (np.sign(np.diff(each[rows]))[np.diff(owners[rows]) == 0] for each in (values, truth))
    astray = min(np.count_nonzero((own != 0) & (own != way * wanted)) for way in (1, -1))
    return bool(astray <= _ASTRAY * len(own))


def tells_class(values: Floats, truth: Floats, owners: Indices) -> bool:
    """Say whether an input is a code for the class: each of its values means one class, in several sequences."""
    pair = _sample(values, truth)
    if len(pair) < _FEWEST or pair.groupby("value").ngroups > 3 * pair["truth"].nunique():
        return False
    if pd.Series(owners[pair.index], pair.index).groupby(pair["value"]).nunique().median() < 2:
        return False
    missed = len(pair) - pair.value_counts().groupby("value").max().sum()
    return bool(missed < _MISSED * (len(pair) - pair["truth"].value_counts().max()))


def _sample(values: Floats, truth: Floats) -> pd.DataFrame:
    rows = np.flatnonzero(np.isfinite(values) & np.isfinite(truth))
    rows = rows[:: -(-len(rows) // _MOST) or 1]
    return pd.DataFrame({"value": values[rows], "truth": truth[rows]}, rows)


def set_aside(inputs: Sequence[str], found: Sequence[str], notes: list[str]) -> list[str]:
    """Leave out the inputs that were `found`, and say how to keep them."""
    if found:
        notes.append(
            f"Set aside {counted(len(found), 'column')} as giving the answer away: {listed(map(quoted, found))}. "
            "To keep a column that will be known when the model predicts, name it with the others in --inputs."
        )
    return [name for name in inputs if name not in found]
