"""Calendar inputs: where each row lies in the day, the week and the year."""

import numpy as np
from numpy.typing import NDArray

from backthrough.tasks.shared.arrays import Floats

DAY = 86_400
PERIODS = {"time of day": DAY, "day of week": 7 * DAY, "time of year": 31_556_952}
# A period that training did not go round would act as a trend, and leave its range in the test.
FEWEST_TURNS = {"time of day": 3, "day of week": 3, "time of year": 1}


def usable_periods(step_seconds: float, training_seconds: float) -> tuple[str, ...]:
    """The periods that the step resolves and the training data covers."""
    return tuple(
        name
        for name, period in PERIODS.items()
        if 2 * step_seconds <= period <= training_seconds / FEWEST_TURNS[name]
    )


def waves(clock: NDArray[np.int64], periods: tuple[str, ...]) -> Floats:
    """(N, 2·periods): the sines of the phases, then their cosines."""
    lengths = np.array([PERIODS[name] for name in periods], dtype=np.int64)
    phase = clock[:, None] % lengths * (2 * np.pi / lengths)
    return np.concatenate([np.sin(phase), np.cos(phase)], axis=1)
