"""Score LightGBM and neuralforecast's NHITS on the windows that a comparison is scored on.

    python benchmarks/series_rivals.py data/series [--only load prices m4] [--rivals lightgbm nhits]

They need the extra `benchmarks`. Each trains on our training period, with its own inputs and scaling. Where a job
hides its last rows, it trains on all the others and forecasts those. Run `series_results.py` for our side.
"""

import argparse
import logging
import time
from pathlib import Path

import numpy as np
import pandas as pd
from series_jobs import JOBS
from series_results import hidden_scores

from backthrough.settings.series import SeriesSettings
from backthrough.tasks.series import SeriesTask
from backthrough.tasks.series.oddities import mean_changes

SEASON, TREE_WINDOWS = 24, 10_000


def lightgbm(task: SeriesTask, ends: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Fit 200 trees on lags taken relative to the seasonal naive forecast, with the lead as a feature."""
    from lightgbm import LGBMRegressor

    panel, leads, lookback = task.panel, np.array(task.layout.leads), task.layout.lookback
    y, scale = panel.values[:, 0], mean_changes(panel, task.layout, panel.starts, ends)[panel.series_of, 0]
    spreads = np.array(
        [panel.known[start:end].std(axis=0) for start, end in zip(panel.starts, ends, strict=True)]
    )

    def cases(origins: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        now, lead = np.repeat(origins, len(leads)), np.tile(leads, len(origins))
        due, same_phase = np.minimum(now + lead, len(y) - 1), now - -lead % SEASON
        naive, unit = y[same_phase], scale[now]
        changes = [y[same_phase - lag] - naive for lag in range(SEASON, lookback - SEASON + 1, SEASON)]
        changes += [y[now - lag] - naive for lag in (0, 1, 2)]
        changes += [y[now - lag] - y[now - lag - SEASON] for lag in (0, 1, 2, 6, 12)]
        changes.append(y[now] - y[now - lookback + 1])
        features = [lead, *(change / unit for change in changes)]
        if panel.clock is not None:
            features += [panel.clock[due] // 3600 % 24, panel.clock[due] // 86_400 % 7]
        for earlier in (same_phase, now):
            features += [*((panel.known[due] - panel.known[earlier]) / spreads[panel.series_of[now]]).T]
        return np.column_stack(features).astype(np.float32), naive, (y[due] - naive) / unit

    rows = np.arange(len(y))
    whole = (rows - panel.starts[panel.series_of] >= lookback - 1) & (
        rows + leads[-1] < ends[panel.series_of]
    )
    x, _, wanted = cases(np.random.default_rng(0).permutation(rows[whole])[:TREE_WINDOWS])
    model = LGBMRegressor(objective="l1", n_estimators=200, n_jobs=1, verbose=-1).fit(x, wanted)
    x, naive, _ = cases(origins)
    return (
        naive.reshape(len(origins), -1)
        + model.booster_.predict(x).reshape(len(origins), -1) * scale[origins, None]
    )


def nhits(task: SeriesTask, ends: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Fit a reduced NHITS: 256 units and 500 steps of 256 windows, for its defaults of 512, 1,000 and 1,024."""
    from neuralforecast import NeuralForecast
    from neuralforecast.models import NHITS

    logging.disable(logging.INFO)
    panel, lookback, horizon = task.panel, task.layout.lookback, task.layout.leads[-1]
    known = list(panel.recipe.known)

    def frame(rows: np.ndarray, names: np.ndarray, times: np.ndarray) -> pd.DataFrame:
        columns = {"unique_id": names, "ds": times, "y": panel.values[rows, 0]}
        return pd.DataFrame(columns | dict(zip(known, panel.known[rows].T, strict=True)))

    def windows(offsets: np.ndarray) -> pd.DataFrame:
        rows = origins[:, None] + offsets
        return frame(
            rows.ravel(), np.arange(len(origins)).repeat(len(offsets)), np.tile(offsets, len(origins))
        )

    model = NHITS(
        h=horizon,
        input_size=lookback,
        futr_exog_list=known or None,
        mlp_units=[[256, 256]] * 3,
        windows_batch_size=256,
        max_steps=500,
        scaler_type="robust",
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    )
    forecaster = NeuralForecast([model], freq=1)
    rows = np.flatnonzero(np.arange(len(panel)) < ends[panel.series_of])
    forecaster.fit(frame(rows, panel.series_of[rows], rows - panel.starts[panel.series_of[rows]]))
    future = windows(np.arange(1, horizon + 1)).drop(columns="y") if known else None
    forecast = forecaster.predict(windows(np.arange(1 - lookback, 1)), futr_df=future)
    return forecast["NHITS"].to_numpy(np.float64).reshape(len(origins), horizon)


def main() -> None:
    rivals, names = {"lightgbm": lightgbm, "nhits": nhits}, ["load", "prices", "m4"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rivals", nargs="+", choices=rivals, default=list(rivals))
    options = parser.parse_args()
    for name in options.only:
        job = JOBS[name]
        shown, hidden = job.read(options.data)
        task = SeriesTask(shown, SeriesSettings(**job.options))
        panel, test = task.panel, task.fold(0).test
        for rival in options.rivals:
            started = time.process_time()
            if hidden is None:
                scores = test.summary(rivals[rival](task, task.cuts.validation, test.origins)[..., None])
            else:
                values = rivals[rival](task, panel.ends, panel.ends - 1)
                forecast = {job.options["id"]: np.repeat(panel.ids, values.shape[1]), "y": values.ravel()}
                scores = hidden_scores(job, shown, hidden, pd.DataFrame(forecast))
            figures = f"MASE {scores['mase']:.4f}, sMAPE {scores['smape']:.2f}"
            print(f"{name}, {rival}: {figures}; {time.process_time() - started:.0f} CPU seconds", flush=True)


if __name__ == "__main__":
    main()
