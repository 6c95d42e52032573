"""Successive halving gives all settings a short training, and the best third of them three times as much.

A short trial runs through the whole learning-rate schedule, only faster, as a trial that was cut off while its
rate was at the peak would be judged by its noise. What goes on depends on whole rounds alone, and so never on
the order in which trials end.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from backthrough.runs.search import TrialRecord
from backthrough.stats import Metric

DEFAULTS = 0  # The defaults have this number, and go through every round.
FACTOR = 3
FINALISTS = 3


class Round(NamedTuple):
    size: int  # At most so many settings take part.
    share: float  # They get this share of a whole training.


def plan_rounds(settings: int) -> list[Round]:
    """Plan up to three rounds. The last trains in full, and a shorter round is added only if it saves work."""
    cuts = 0 if settings <= FINALISTS + 1 else 1 if settings <= FACTOR * FINALISTS else 2
    sizes = [min(settings, max(math.ceil(settings / FACTOR**cut), FINALISTS)) for cut in range(cuts + 1)]
    return [Round(size, 1 / FACTOR ** (cuts - cut)) for cut, size in enumerate(sizes)]


def ranked(records: Iterable[TrialRecord], metric: Metric) -> list[TrialRecord]:
    """Sort the trials of one round, with the best first and those that diverged last."""

    def badness(record: TrialRecord) -> tuple[float, float, int]:
        if record.score is None or record.loss is None:
            return math.inf, math.inf, record.number
        return metric.loss(record.score), record.loss, record.number

    return sorted(records, key=badness)


def entrants(
    rounds: Sequence[Round], index: int, records: Iterable[TrialRecord], metric: Metric
) -> list[int]:
    """Number the settings that take part in a round, given one cell's trials on one fold."""
    if index == 0:
        return list(range(rounds[0].size))
    before = ranked((record for record in records if record.round == index - 1), metric)
    others = [record.number for record in before if record.number != DEFAULTS and record.score is not None]
    return sorted([DEFAULTS, *others[: rounds[index].size - 1]])


def winner(rounds: Sequence[Round], records: Iterable[TrialRecord], metric: Metric) -> TrialRecord:
    return ranked((record for record in records if record.round == len(rounds) - 1), metric)[0]
