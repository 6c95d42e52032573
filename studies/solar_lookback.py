"""Solar power an hour ahead against the lookback, after figures 7 and 8 of Noh 2021.

    python studies/solar_lookback.py data/series/solar_hourly.csv.gz

The models get power alone, or power with irradiance and temperature, and no calendar: it would
tell them the time of day that the lookback is meant to. All are scored on the same test hours.

Source: NREL, PVDAQ system 50 and NSRDB.
"""

import tempfile
from pathlib import Path

import pandas as pd
from plotting import BASELINE, COLOURS, panels, study_parser

import backthrough as bt

LOOKBACKS = (1, 3, 9, 24, 72)
INPUTS = {"Power alone": [], "With weather": ["ghi", "temp_air"]}
MODELS = ("rnn", "lstm", "gru", "ridge")
PERIODS = {"validation_from": "2013-03-15", "test_from": "2013-08-01"}


def errors(table: pd.DataFrame, lookback: int, seeds: int) -> dict[tuple[str, int], pd.Series]:
    """Each fit's absolute error at every test hour."""
    job = {"target": "ac_power", "lookback": lookback, "lead": "1h", "calendar": False}
    job |= {"seeds": seeds, "batch_size": 256, "learning_rate": 0.015}
    job |= {"refit": False}  # A refitted model would have seen the test hours.
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        run = bt.compare_series(table, out=folder, quiet=True, **job, **PERIODS)
        for name in MODELS:
            for seed in [None] if name == "ridge" else range(seeds):
                replay = run.predict(table, model=name, seed=seed, replay=True).set_index("time")
                error = (replay["ac_power"] - replay["ac_power observed"]).abs()
                found[name, seed or 0] = error[PERIODS["test_from"] :]
    return found


def draw(mae: pd.Series, path: Path) -> None:
    with panels(path, len(INPUTS), sharey=True) as axes:
        for axis, inputs in zip(axes, INPUTS, strict=True):
            for name in MODELS:
                seeds, colour = (
                    mae[inputs].xs(name, level="model").groupby("lookback"),
                    COLOURS.get(name, BASELINE),
                )
                axis.plot(seeds.mean(), "o--" if name == "ridge" else "o-", color=colour, ms=4, label=name)
                axis.fill_between(LOOKBACKS, seeds.min(), seeds.max(), color=colour, alpha=0.15, lw=0)
            axis.set(xscale="log", title=inputs, xlabel="Lookback (h)")
            axis.set_xticks(LOOKBACKS, map(str, LOOKBACKS))
            axis.minorticks_off()
        axes[0].set_ylabel("Test MAE (W)")
        axes[1].legend()


def main() -> None:
    parser = study_parser(__doc__, "solar-lookback.png")
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    table = bt.read_table(options.data)
    columns = {
        (inputs, lookback, *fit): error
        for inputs, names in INPUTS.items()
        for lookback in LOOKBACKS
        for fit, error in errors(table[["time", "ac_power", *names]], lookback, options.seeds).items()
    }
    common = pd.concat(columns, axis=1, names=["inputs", "lookback", "model", "seed"], sort=True).dropna()
    mae = common.mean().sort_index()
    draw(mae, options.figure)
    print(f"Test MAE (W) on {len(common):,} hours, the mean over seeds")
    print(mae.groupby(["inputs", "model", "lookback"]).mean().unstack().round(1))


if __name__ == "__main__":
    main()
