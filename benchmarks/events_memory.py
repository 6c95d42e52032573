"""The peak memory of a whole comparison on a log of sessions with 50,000 distinct events, from the CSV to the report.

python benchmarks/events_memory.py
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import backthrough as bt

SHELF = 25


def sessions(items: int, rows: int) -> pd.DataFrame:
    """Make up a shop's clicks. A session stays at one shelf of items, but for a stray click in every four."""
    rng = np.random.default_rng(0)
    lengths = 1 + rng.geometric(0.2, rows // 6)
    session = np.repeat(np.arange(len(lengths)), lengths)
    item = SHELF * rng.integers(items // SHELF, size=len(lengths))[session]
    item += (SHELF * rng.random(len(session)) ** 2).astype(int)
    item = np.where(rng.random(len(session)) < 0.25, rng.integers(items, size=len(session)), item)
    seconds = pd.to_timedelta(rng.integers(1, 60, len(session)).cumsum(), unit="s")
    return pd.DataFrame({"session": session, "item": item, "time": pd.Timestamp("2024-01-01") + seconds})


def compare(path: Path, epochs: int) -> str:
    """One cell and one seed: further ones take time and no more memory."""
    start = time.process_time()
    options = {"cells": "gru", "seeds": 1, "epochs": epochs, "refit": False, "threads": 1, "quiet": True}
    run = bt.compare_events(path, id="session", event="item", out=path.with_suffix(""), **options)
    run.predict(pd.read_csv(path, nrows=10_000))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    cost = f"{peak / 1e9:.2f} GB at the peak, {time.process_time() - start:.0f} s of one core"
    seconds = {name: model["seconds"] for name, model in run.results["models"].items() if name != "blend"}
    return f"{run.results['title']}: {cost}\n{run.scores.assign(seconds=pd.Series(seconds)).round(3)}"


def write_file(path: Path, items: int, rows: int) -> None:
    sessions(items, rows).to_csv(path, index=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=300_000)
    parser.add_argument("--items", type=int, nargs="+", default=[55_000, 5_000])
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    # Each job has a process of its own, so that none inherits another's peak.
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        for items in options.items:
            path = Path(folder, f"{items}.csv")
            pool.submit(write_file, path, items, options.rows).result()
            print(pool.submit(compare, path, options.epochs).result(), flush=True)


if __name__ == "__main__":
    main()
