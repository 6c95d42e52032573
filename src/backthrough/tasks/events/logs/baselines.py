"""The baselines for a log count what happened in the training part."""

import numpy as np

from backthrough.tasks import Arrays, Baseline
from backthrough.tasks.events import transitions
from backthrough.tasks.events.logs.models import LogModel, LogTable
from backthrough.tasks.events.logs.traces import Traces
from backthrough.tasks.events.transitions import Transitions, contexts_of


def _fit_transitions(width: int, train: Traces, validation: Traces) -> Arrays:
    contexts, held = contexts_of(validation, validation.codes), validation.codes[:-1]
    base = train.log_rates[held].astype(np.float64)

    def loss(table: Transitions) -> float:
        return -float(table.log_chance(contexts, held, base).mean())

    counts = transitions.fit(contexts_of(train, train.codes), train.codes[:-1], width, loss)
    return counts | {"log_rates": train.log_rates}


# The job is the number of codes.
BASELINES: list[Baseline[int, Traces, LogModel]] = [
    Baseline(
        name="frequency",
        phrase="each event's frequency",
        fit=lambda width, train, held: {"log_rates": train.log_rates},
        predictor=lambda width, fitted: LogTable(fitted),
        shapes=lambda width: {"log_rates": (width,)},
        trivial=True,
    ),
    Baseline(
        name="transitions",
        phrase="a table of what followed the last one or two events, smoothed on validation data",
        fit=_fit_transitions,
        predictor=lambda width, fitted: LogTable(fitted),
        shapes=lambda width: {"log_rates": (width,), **transitions.SHAPES},
    ),
]
