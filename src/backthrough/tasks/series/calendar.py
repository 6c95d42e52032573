"""Calendar inputs: where each row lies in the day, the week and the year."""

import numpy as np
from numpy.typing import NDArray

from backthrough.tasks.series.panel import Panel, Rows
from backthrough.tasks.shared.arrays import Floats

DAY = 86_400
PERIODS = {"time of day": DAY, "day of week": 7 * DAY, "time of year": 31_556_952}
# A period that training did not go round would act as a trend, and leave its range in the test.
FEWEST_TURNS = {"time of day": 3, "day of week": 3, "time of year": 1}
# A long weekend counts as time that training went through, and a longer gap does not.
LONGEST_PAUSE = 4 * DAY


def usable_periods(panel: Panel, training: Rows) -> tuple[str, ...]:
    """Name the periods that the step resolves, and that the training windows of one series go round."""
    step = panel.recipe.grid.seconds
    if step is None or panel.clock is None:
        return ()
    series = panel.series_of[training]
    passed = np.minimum(np.diff(panel.clock[training]), max(1.1 * step, LONGEST_PAUSE))
    covered = np.bincount(series[1:], passed * (np.diff(series) == 0)).max(initial=0)
    return tuple(
        name for name, length in PERIODS.items() if 2 * step <= length <= covered / FEWEST_TURNS[name]
    )


def waves(clock: NDArray[np.int64], periods: tuple[str, ...]) -> Floats:
    """(N, 2·periods): the sines of the phases, then their cosines."""
    lengths = np.array([PERIODS[name] for name in periods], dtype=np.int64)
    phase = clock[:, None] % lengths * (2 * np.pi / lengths)
    return np.concatenate([np.sin(phase), np.cos(phase)], axis=1)
