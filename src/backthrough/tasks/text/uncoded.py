"""Where a blank means no, rows that nobody has coded show only by how many come together."""

import numpy as np

from backthrough.errors import InputError
from backthrough.tables import Table
from backthrough.tasks.shared.arrays import Codes
from backthrough.wording import counted

_SHORTEST = 5
# Neighbouring texts are often alike, so a run inside the sheet needs far more evidence than one at its end.
_CHANCE_AT_THE_END, _CHANCE_INSIDE = 1e-3, 1e-9


def uncoded_rows(table: Table, blank: Codes, codes: Codes, meaning: str | None) -> Codes:
    """Mark the runs of `blank` rows that are too long to be chance. `meaning` is --blank-runs."""
    uncoded = np.zeros(len(blank), bool)
    if meaning == "no" or not codes.any():
        return uncoded
    starts, ends = np.flatnonzero(np.diff(blank, prepend=False, append=False)).reshape(-1, 2).T
    for at in np.argsort(starts - ends, kind="stable"):
        start, end = int(starts[at]), int(ends[at])
        if (length := end - start) < _SHORTEST:
            break
        elsewhere = int(blank.sum() - uncoded.sum()) - length
        share = (elsewhere + 1) / (len(blank) - uncoded.sum() - length + 2)
        last = end == len(blank)
        if share**length >= (_CHANCE_AT_THE_END if last else _CHANCE_INSIDE / len(blank)):
            continue
        rows = f"{counted(length, 'row')} from {table.where(start)} to {table.where(end - 1)}"
        # Sorting by the codes also brings the texts that have none together.
        in_order = not elsewhere and np.diff(codes[~blank][:, codes.any(0)], axis=0).sum(0).min() <= 1
        if meaning is None and (in_order or not last):
            raise InputError(
                f"The {rows} have no code, unlike the rest. If nobody has coded them yet, add "
                "--blank-runs uncoded. If they have none of the categories, add --blank-runs no."
            )
        table.notes.append(
            f"Took the {rows}, which are all blank, as not yet coded; --blank-runs no keeps them as having no code."
        )
        uncoded[start:end] = True
    return uncoded
