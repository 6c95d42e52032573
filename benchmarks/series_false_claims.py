"""Count how often the verdict finds a difference between two equally good forecasters, and a real one.

    python benchmarks/series_false_claims.py [--trials 2000]

The series are random walks. One forecaster expects them to rise, and the other to fall as fast. To measure the
power, a forecaster that knows half of the variance to come is set against the last value. The periods, the blocks
and the test are those of a comparison with the defaults.
"""

import argparse
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import signal

from backthrough.settings.series import SeriesSettings
from backthrough.stats import Blocks, difference, mean_score, score_losses, time_blocks
from backthrough.stats.paired import ALPHA
from backthrough.tasks.series import SeriesTask
from backthrough.tasks.series.evidence import blocks_of
from backthrough.tasks.shared.arrays import Floats

JOBS = {60: (1, 6, 12), 144: (1, 12, 28), 365: (7, 28), 730: (28, 90), 2000: (12, 90), 10_000: (1, 90)}
# A panel has so many series, whose steps have this correlation.
PANELS = (1, 0.0), (10, 0.0), (10, 0.5), (100, 0.0), (100, 0.05), (100, 0.9)
DRIFT = 0.1


class Simulation:
    """The periods are cut once, on a first draw. Only the last lead is scored, as its errors overlap the most."""

    def __init__(self, steps: int, horizon: int, series: int, correlation: float, **options: object) -> None:
        self.rng, self.series, self.correlation = np.random.default_rng(0), series, correlation
        ids = np.repeat(np.arange(series), steps)
        frame = pd.DataFrame({"id": ids, "y": self.walks(steps).ravel()})
        settings = {"target": "y", "id": "id", "lookback": 4, "horizon": horizon} | options
        self.task = SeriesTask(frame, SeriesSettings.from_dict(settings))
        self.steps, self.horizon = steps, horizon
        self.origins = self.task.splits[0].parts.test.reshape(series, -1)[0]
        self.first = self.blocks()
        # Only a short test of many series looks at the earlier rows. Otherwise they need not be drawn.
        self.looks_back = series > 1 and len(self.origins) < 8 * max(horizon, 4)

    def walks(self, steps: int) -> Floats:
        shocks = self.rng.standard_normal((self.series + 1, steps), np.float32)
        mixed = (1 - self.correlation) ** 0.5 * shocks[1:] + self.correlation**0.5 * shocks[0]
        return mixed.cumsum(axis=1)

    def blocks(self) -> Blocks:
        task, split = self.task, self.task.splits[0]
        return blocks_of(task.panel, task.layout, split.parts.test, split.cuts.end)

    def moves(self, walks: Floats) -> Floats:
        """Give each test window's change up to its last lead that fits. `walks` end where the series do."""
        origins = self.origins - self.steps
        return (walks[:, np.minimum(origins + self.horizon, -1)] - walks[:, origins]).ravel()

    def claims(self, real: bool) -> bool:
        drawn = self.steps if self.looks_back else self.steps - self.origins[0]
        walks, blocks = self.walks(drawn), self.first
        forecasts = DRIFT * self.horizon, -DRIFT * self.horizon
        if real:
            known = self.walks(drawn)
            walks, forecasts = walks + known, (self.moves(known), 0)
        if self.looks_back:
            self.task.panel.truth[:, 0] = walks.ravel()
            blocks = self.blocks()
        moves = self.moves(walks)
        found = difference(*([score_losses(np.abs(moves - each), blocks)] for each in forecasts))
        return found.p < ALPHA and (found.value < 0 or not real)

    def rate(self, trials: int, *, real: bool = False) -> float:
        return float(np.mean([self.claims(real) for _ in range(trials)]))


def cells(steps: int, horizon: int, trials: int) -> Iterator[str]:
    for panel in PANELS:
        simulation = Simulation(steps, horizon, *panel)
        false = simulation.rate(trials // 4 if simulation.looks_back else trials)  # Those trials are slow.
        found = simulation.rate(trials // 10, real=True)
        yield f"{100 * false:.1f} / {100 * found:.0f}" if false or found else "no test"


def lasting(memory: float, trials: int) -> float:
    """Give the rate of false claims on 1,000 origins whose differences of loss fade over `memory` steps."""
    shocks = np.random.default_rng(0).normal(size=(trials, 2000))
    blocks, losses = time_blocks(np.arange(1000)), signal.lfilter([1], [1, 1 / memory - 1], shocks)[:, 1000:]
    return float(np.mean([mean_score([score_losses(each, blocks)]).p < ALPHA for each in losses]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--steps", type=int, nargs="+", choices=JOBS, default=JOBS)
    given = parser.parse_args()
    print("| Steps | Horizon |", " | ".join(f"{series} series, {r:g}" for series, r in PANELS), "|")
    for steps in given.steps:
        for horizon in JOBS[steps]:
            print(
                f"| {steps:,} | {horizon} |", " | ".join(cells(steps, horizon, given.trials)), "|", flush=True
            )
    for memory in 10, 20, 50, 100:
        print(f"A lead that lasts {memory} of 1,000 steps: {lasting(memory, given.trials):.1%}")
