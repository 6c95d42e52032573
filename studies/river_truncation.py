"""River level 30 and 60 minutes ahead with truncated and full BPTT, after table 1 of Noh 2021.

    python studies/river_truncation.py data/series/river_usgs_raw.txt

Every model reads the same 8 h, forecasts from each step of them, and is trained on the squared
error. Only the number of steps that the gradient goes back differs.

Source: US Geological Survey, site 03287500 on the Kentucky River, every 15 minutes.
"""

import tempfile
import timeit
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from plotting import BASELINE, COLOURS, panels, study_parser

import backthrough as bt

LOOKBACK = 32
DEPTHS = (1, 4, LOOKBACK)
CELLS = ("rnn", "lstm")


def one_forecast_ms(run: Any, cell: str) -> float:
    network = run.network(cell)
    window = torch.randn(1, LOOKBACK, network.layer.input_size)
    ahead = torch.randn(1, len(network.gain), network.from_ahead.in_features)
    with torch.no_grad():
        return 1000 * min(timeit.repeat(lambda: network(window, ahead), number=100, repeat=5)) / 100


def measure(run: Any, depth: int) -> pd.DataFrame:
    by_lead = pd.read_csv(run.path / "figures" / "error-by-lead.csv").pivot(index="model", columns="lead")[
        "rmse"
    ]
    rows = {}
    for name in (*CELLS, "persistence", "ridge"):
        model = run.results["models"][name]
        rows[name] = {
            "depth": depth,
            "validation": model["validation"]["rmse"],
            "test": model["test"]["rmse"],
            **{f"{lead:g} min": value for lead, value in by_lead.loc[name].items()},
        }
        if name in CELLS:
            rows[name] |= {"training s": model["seconds"], "forecast ms": one_forecast_ms(run, name)}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("model").reset_index()


def draw(results: pd.DataFrame, path: Path) -> None:
    with panels(path, 2) as axes:
        for axis, column, title in zip(
            axes, ("test", "training s"), ("Test RMSE (ft)", "Training (s)"), strict=True
        ):
            for cell in CELLS:
                rows = results[results["model"] == cell]
                axis.plot(rows["depth"], rows[column], "o-", color=COLOURS[cell], label=cell)
            axis.set(xscale="log", xlabel="Steps that the gradient goes back", ylabel=title)
            axis.set_xticks(DEPTHS, [*map(str, DEPTHS[:-1]), f"{LOOKBACK} (full)"])
            axis.minorticks_off()
        for name, style in (("persistence", ":"), ("ridge", "--")):
            axes[0].axhline(
                results.set_index("model")["test"][name].mean(), color=BASELINE, ls=style, label=name
            )
        for axis in axes:
            axis.set_ylim(0)
        axes[0].legend(ncols=2)


def main() -> None:
    parser = study_parser(__doc__, "river-truncation.png")
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    job = {"target": "07_00065", "lookback": LOOKBACK, "lead": "30min,60min", "loss": "mse", "refit": False}
    # A window gives 32 forecasts to learn from, so an epoch needs few.
    budget = {"cells": CELLS, "seeds": options.seeds, "windows": 512, "batch_size": 16, "threads": 1}
    frames = []
    for depth in DEPTHS:
        with tempfile.TemporaryDirectory() as folder:
            run = bt.compare_series(options.data, truncate=depth, out=folder, quiet=True, **job, **budget)
            frames.append(measure(run, depth))
            print(f"Depth {depth}:", {c: run.results["models"][c]["interval"] for c in CELLS}, flush=True)
    results = pd.concat(frames, ignore_index=True)
    draw(results, options.figure)
    print(
        results.drop_duplicates(["model", "test"])
        .sort_values(["model", "depth"])
        .round(4)
        .to_string(index=False)
    )


if __name__ == "__main__":
    main()
