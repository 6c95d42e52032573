"""Run default comparisons on the public files, and forecast what they were never shown.

    python benchmarks/series_results.py data/series [--only load prices] [--out runs] [--threads 1]

Hidden rows are scored here, apart from the package's own scores. For M4 that follows the competition's rules.
A job that hides nothing is not refitted, as a refit changes no score.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from series_jobs import JOBS, Job

import backthrough as bt


def hidden_scores(
    job: Job, shown: pd.DataFrame, hidden: pd.DataFrame, forecast: pd.DataFrame
) -> dict[str, float]:
    """Score a forecast of the hidden rows, which `forecast` has in the same order within each series."""
    target, key = job.options["target"], job.options.get("id")
    if key:
        forecast, hidden = (frame.sort_values(key, kind="stable") for frame in (forecast, hidden))
    truth, values = hidden[target].to_numpy()[-len(forecast) :], forecast[target].to_numpy()
    error = np.abs(values - truth)
    scores = {"mae": error.mean(), "smape": 200 * np.mean(error / (np.abs(values) + np.abs(truth)))}
    if job.hidden_series:
        scores["nse"] = 1 - np.mean(error**2) / truth.var()
    elif key:
        changes = shown.groupby(key)[target].diff(job.options["season"]).abs()
        scores["mase"] = np.mean(error / changes.groupby(shown[key]).mean()[hidden[key]].to_numpy())
    if f"{target} low" in forecast:
        scores["coverage"] = np.mean(
            (forecast[f"{target} low"] <= truth) & (truth <= forecast[f"{target} high"])
        )
    return scores | {"negative": np.sum(values < 0)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--out", type=Path, default=Path("runs"))
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cells", default="rnn,lstm,gru")
    options = parser.parse_args()
    for name in options.only:
        job, started = JOBS[name], time.process_time()
        shown, hidden = job.read(options.data)
        how = {"out": options.out / name, "threads": options.threads, "refit": hidden is not None}
        run = bt.compare_series(shown, **job.options, **how, seeds=options.seeds, cells=options.cells)
        print(f"\n{name}: {run.results['title']}; {time.process_time() - started:.0f} CPU seconds")
        print(f"Handed over: {run.best}. Best cell: {run.results['best_cell']}.")
        print(run.scores.round(4).to_string(), run.verdict, *run.results["findings"], sep="\n")
        if hidden is not None:
            given = hidden.drop(columns=job.options["target"]) if job.hidden_series else shown
            for model in dict.fromkeys([run.best, run.results["best_cell"]]):
                scores = hidden_scores(job, shown, hidden, run.predict(given, model=model))
                print(
                    f"Never shown, {model}:", ", ".join(f"{key} {value:.4g}" for key, value in scores.items())
                )
        print(flush=True)


if __name__ == "__main__":
    main()
