"""How often is a planted input or lag named, and how often one that is noise?

Each draw is a new made-up series, on which `ridge` is fitted and then measured as a comparison does.

    python benchmarks/planted.py [--draws 60] [--rows 3000]
"""

import argparse

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from backthrough import uses
from backthrough.settings.series import SeriesSettings
from backthrough.tasks import SavedModel
from backthrough.tasks.series.task import SeriesTask

LOOKBACK = 32
# Each job has a lag, and the correlation of an input with its last value.
JOBS = {
    "white inputs": (11, 0.0),
    "slow inputs": (11, 0.9),
    "lag just inside a measured point": (15, 0.0),
    "lag just beyond it": (16, 0.0),
    "the window's oldest step": (LOOKBACK - 1, 0.0),
}


def series(rng: np.random.Generator, rows: int, lag: int, memory: float) -> pd.DataFrame:
    """The next `y` is `planted` of `lag` steps before the last, with noise. `twin` has a correlation of 0.9 with it."""
    shocks = rng.standard_normal((7, rows + 100))
    planted, apart, *noise = lfilter([np.sqrt(1 - memory**2)], [1, -memory], shocks[:5])
    columns = {f"noise {i}": each for i, each in enumerate(noise)} | {"noise walk": shocks[5].cumsum()}
    columns |= {"planted": planted, "twin": 0.9 * planted + np.sqrt(1 - 0.9**2) * apart}
    return pd.DataFrame(columns | {"y": np.roll(planted, lag + 1) + 0.5 * shocks[6]})[100:]


def measured(table: pd.DataFrame) -> uses.Use:
    options = {
        "time": "step",
        "target": "y",
        "lookback": LOOKBACK,
        "lead": 1,
        "inputs": [*table.columns.drop("y")],
    }
    fold = SeriesTask(table.assign(step=range(len(table))), SeriesSettings.from_dict(options)).fold(0)
    sample = fold.sample(SavedModel(name="ridge", kind="baseline", fitted=fold.fit_baseline("ridge")))
    assert sample is not None
    return uses.measure("ridge", sample)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=60)
    parser.add_argument("--rows", type=int, default=3000)
    options, rng, shares = parser.parse_args(), np.random.default_rng(0), {}
    for job, (lag, memory) in JOBS.items():
        found = []
        for _ in range(options.draws):
            use = measured(series(rng, options.rows, lag, memory))
            named = use.named
            found.append(
                {
                    "planted first": named[:1] == ["planted"],
                    "its lag": use.lag == lag,
                    "history named": use.history.most == lag + 1,
                    "older used too": use.history.needed > lag,
                    "any noise": any(name.startswith("noise") for name in named),
                    "twin": "twin" in named,
                }
            )
        shares[job] = pd.DataFrame(found).mean()
    print(pd.DataFrame(shares).T.to_string(float_format="{:.0%}".format))


if __name__ == "__main__":
    main()
