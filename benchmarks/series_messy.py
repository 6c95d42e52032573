"""Measure the default comparison on intermittent demand, and on a sensor's outages.

    python benchmarks/series_messy.py data/series [--only intermittent outages]

The demand is made up, so its expected total is known. Outages of up to a day take a twentieth of a file's rows. The
two runs, with and without them, are cut at the same dates and scored on the forecasts that both make of real values.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import backthrough as bt
from backthrough.runs import Run

HORIZON = 28
SENSORS = {
    "solar_hourly.csv.gz": {"target": "ac_power", "lead": "1h"},
    "jena_hourly.csv.gz": {"target": "T (degC)", "horizon": "24h", "inputs": []},
}


def compare(data: pd.DataFrame, folder: str, **options: Any) -> Run:
    out = Path(tempfile.mkdtemp(dir=folder))
    return bt.compare_series(data, cells="gru", seeds=1, threads=1, jobs=1, quiet=True, out=out, **options)


def products(seed: int, count: int = 40, days: int = 730) -> pd.DataFrame:
    """Make products that sell on 3 to 35% of days, more at weekends. Their demand drifts, and some dies away."""
    rng, shape = np.random.default_rng(seed), (count, days + HORIZON)
    dates = pd.date_range("2022-01-01", periods=shape[1])
    drift = np.exp(rng.normal(0, 0.02, shape).cumsum(axis=1))
    chance = (rng.uniform(0.03, 0.35, (count, 1)) * drift * np.where(dates.day_of_week > 4, 1.4, 1)).clip(
        max=0.9
    )
    size = rng.uniform(0, 3, (count, 1))
    sold = (rng.random(shape) < chance) * (1 + rng.poisson(size, shape))
    table = {"product": np.arange(count).repeat(shape[1]), "date": np.tile(dates, count)}
    return pd.DataFrame(table | {"sold": sold.ravel(), "expected": (chance * (1 + size)).ravel()})


def intermittent(folder: str, seed: int) -> None:
    frame = products(seed)
    hidden = frame["date"] > frame["date"].max() - pd.Timedelta(days=HORIZON)
    shown, expected = frame[~hidden].drop(columns="expected"), frame["expected"][hidden].sum()
    run = compare(shown, folder, target="sold", id="product", horizon=HORIZON)
    totals = {name: run.predict(shown, model=name)["sold"].sum() for name in run.scores.index}
    table = run.scores[["rmsse"]].assign(total=totals).assign(of_expected=lambda f: f["total"] / expected)
    print(f"\n{frame['sold'][hidden].sum()} were sold and {expected:.0f} expected; {run.best} is handed over")
    print(table.round(3).to_string(), flush=True)


def outages(path: Path, folder: str, seed: int, options: dict[str, Any]) -> None:
    whole, rng, target = pd.read_csv(path).tail(20_000), np.random.default_rng(seed), options["target"]
    lost = np.zeros(len(whole), bool)
    while lost.mean() < 0.05:
        start = rng.integers(200, len(whole) - 48)
        lost[start : start + rng.integers(1, 25)] = True
    times = pd.to_datetime(whole.iloc[:, 0])
    validation, test = (f"{times.iloc[int(share * len(whole))]:%Y-%m-%d}" for share in (0.7, 0.85))
    errors = []
    for data in whole, whole[~lost]:
        run = compare(data, folder, validation_from=validation, test_from=test, refit=False, **options)
        found = run.predict(data, replay=True).query("~seen").set_index(["origin", "lead"])
        errors.append((found[target] - found[f"{target} observed"]).abs())
    answered = errors[1].index.unique("origin")
    rows = whole[~lost & whole[target].notna() & (times.dt.tz_localize(None) >= test)]
    both = pd.concat(errors, axis=1).dropna().mean()
    print(
        f"\n{path.name}: {np.sum(answered.tz_localize(None) >= test):,} of the test's {len(rows):,} origins have a "
        f"forecast. MAE goes from {both[0]:.4g} to {both[1]:.4g}: {both[1] / both[0] - 1:+.1%}.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=(jobs := ["intermittent", "outages"]), default=jobs)
    parser.add_argument("--seed", type=int, default=0, help="This seeds the made-up demand and outages.")
    given = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        if "intermittent" in given.only:
            intermittent(folder, given.seed)
        for name, options in SENSORS.items() if "outages" in given.only else ():
            outages(given.data / name, folder, given.seed, options)


if __name__ == "__main__":
    main()
