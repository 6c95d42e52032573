"""Which naive forecast a cell corrects, for each lead and target."""

import numpy as np

from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.naive import Anchor, Naive
from backthrough.tasks.series.panel import Flags, Panel, Rows, mean_of_present
from backthrough.tasks.shared.arrays import Floats

MARGIN = 1.1  # a cell does this much better than the straight line that stands in for it


def choose_anchors(
    panel: Panel,
    layout: WindowLayout,
    origins: Rows,
    truth: Floats,
    scale: Floats,
    present: Floats,
    early: Flags,
    power: int,
) -> Rows:
    """(L, K): the naive forecast with the least error to this `power`, in units of `scale`, on these training windows.

    To correct the seasonal value a cell must recall its noise, which is hard. So the last value is
    kept wherever a straight line in what the last row tells (`present`) makes up the difference.
    The line is fitted on the `early` windows and judged on the rest, as a daily profile may change.
    """
    naive = Naive(panel, layout)
    errors = [(naive.forecast(each, origins, layout.lookback) - truth) / scale[:, None] for each in Anchor]
    scores = np.nan_to_num([mean_of_present(np.abs(error) ** power) for error in errors], nan=np.inf)
    if layout.season is None or layout.season > layout.lookback:
        scores[Anchor.SEASONAL] = np.inf
    anchors: Rows = scores.argmin(axis=0)

    def left_over(error: Floats) -> Floats:
        flat = error.reshape(len(error), -1)
        line = np.linalg.lstsq(present[early], np.nan_to_num(flat[early]))[0]
        return mean_of_present(np.abs(flat[~early] - present[~early] @ line)).reshape(anchors.shape)

    if (seasonal := anchors == Anchor.SEASONAL).any() and early.any():
        last_will_do = left_over(errors[Anchor.LAST]) < MARGIN * left_over(errors[Anchor.SEASONAL])
        anchors[seasonal & last_will_do & (scores[Anchor.SEASONAL] > 0)] = Anchor.LAST
    return anchors
