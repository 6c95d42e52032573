"""The report lists what follows the commonest events of a log, and how well a model names each."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from backthrough.figures import Figure, Heatmap
from backthrough.tasks.shared.arrays import Indices

_SHOWN = 12
_REST = "(all the rest)"


def guesses_by_event(happened: Indices, guessed: Indices, names: Sequence[str], model: str) -> list[Figure]:
    """Draw the table of confusions among the commonest test events."""
    counts = np.bincount(happened, minlength=len(names))
    order = np.argsort(
        -(counts + np.bincount(guessed, minlength=len(names)) / (len(guessed) + 1)), kind="stable"
    )
    shown = [code for code in order[:_SHOWN] if counts[code] or code in guessed]
    labels, place = [*(names[code] for code in shown), _REST], np.full(len(names), len(shown))
    place[shown] = np.arange(len(shown))
    pairs = np.zeros((len(labels), len(labels)))
    np.add.at(pairs, (place[happened], place[guessed]), 1)
    rows = [
        (labels[row], labels[column], pairs[row, column] / pairs[row].sum(), int(pairs[row].sum()))
        for row in np.flatnonzero(pairs.sum(1))
        for column in np.flatnonzero(pairs.sum(0) + pairs.sum(1))
    ]
    return [
        Heatmap(
            name="guesses",
            title=f"What {model} named, for each event that came",
            note="A row holds the test steps at which that event came, and its shares sum to 1. A rare event may never "
            "be the likeliest, and still be given its due probability.",
            data=pd.DataFrame(rows, columns=["came", "named", "share", "steps"]),
            x="named",
            y="came",
            value="share",
            x_title="Event named first",
            y_title="Event that came",
            value_title="Share",
            digits=2,
            counts=("steps",),
        )
    ]
