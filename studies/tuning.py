"""The cells are ranked with and without `--tune 20` on Jena, the chorales and GoEmotions, on one thread.

    python studies/tuning.py FOLDER [--sets jena chorales goemotions] [--full]

FOLDER holds the public data that docs/data.md describes. Without `--full`, each comparison is cut down so that
the study takes a few minutes.
"""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from plotting import COLOURS, panels, study_parser

import backthrough as bt

SETS = {"jena": "MAE (°C)", "chorales": "NLL (nats a frame)", "goemotions": "macro-F1"}
BUDGET = 20
KEPT = {"train": 0.15, "validation": 0.3, "test": 1}  # A cut-down run has these shares of GoEmotions.


def compare(name: str, folder: Path, full: bool, **options: object) -> Any:
    options |= {"threads": 1, "quiet": True, "overwrite": True}
    if name == "chorales":
        return bt.compare_events(
            folder / "events/jsb_chorales.json.gz", epochs=30 if full else 9, refit=False, **options
        )
    if name == "jena":
        job = {"target": "T (degC)", "lead": "12h", "refit": False}
        job |= {"lookback": "120h"} if full else {"lookback": "48h", "windows": 2_000, "batch_size": 64}
        hours = pd.read_csv(folder / "series/jena_hourly.csv.gz")
        return bt.compare_series(hours if full else hours.tail(3 * 8_760), **job, **options)
    texts = pd.read_csv(folder / "text/goemotions.csv.gz", keep_default_na=False)
    if not full:
        texts = texts[np.random.default_rng(0).random(len(texts)) < texts["split"].map(KEPT)]
    return bt.compare_text(texts, text="text", split_column="split", threshold="f1", refit=False, **options)


def updates(run: Any) -> int:
    """Count the updates of every fit and every trial."""
    fits = (json.loads(path.read_bytes()) for path in run.path.glob("models/*.seed*.json"))
    judged = sum(epoch["updates"] for fit in fits for epoch in fit["history"]["epochs"][-1:])
    return judged + (run.results.get("search") or {}).get("updates", 0)


def main() -> None:
    parser = study_parser(__doc__, "tuning.png")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sets", nargs="*", choices=SETS, default=SETS)
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/tuning"))
    options = parser.parse_args()

    for name in options.sets:
        # The search comes first, and so pays for whatever is loaded or compiled only once.
        for label, tune in (("tuned", BUDGET), ("plain", None)):
            started = time.process_time()
            run = compare(name, options.folder, options.full, tune=tune, out=options.out / f"{name}-{label}")
            print(f"{name}, {label}: {time.process_time() - started:.0f} s of CPU, {updates(run):,} updates")
            flags = run.results["search"]["flags"].values() if tune else ()
            print(run.scores.iloc[:, 0].round(3).to_dict(), run.verdict, *flags, sep="\n  ", flush=True)

    curves = {name: options.out / f"{name}-tuned/figures/search-budget.csv" for name in SETS}
    if all(path.exists() for path in curves.values()):
        with panels(options.figure, len(SETS), height=2.6) as axes:
            for axis, (name, path) in zip(axes, curves.items(), strict=True):
                for cell, curve in pd.read_csv(path).groupby("model", sort=False):
                    axis.plot(curve["settings"], curve["score"], color=COLOURS[cell], label=cell)
                axis.set(title=name, xlabel="Settings tried", xticks=[1, 5, 10, 15, 20])
                axis.set_ylabel(f"Validation {SETS[name]}")
            axes[0].legend()


if __name__ == "__main__":
    main()
