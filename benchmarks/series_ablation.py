"""Take one part at a time from the forecasting model, and score what is left on validation data.

    python benchmarks/series_ablation.py data/series [--only load prices] [--parts state] [--windows 12000]

Each figure is one GRU, trained for five short epochs. The test period is never scored.
"""

import argparse
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from series_jobs import JOBS

from backthrough.settings.series import SeriesSettings
from backthrough.tasks.series import SeriesTask, model, view
from backthrough.training.loop import train

_ahead = view.View.ahead
WITHOUT: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "nothing": nullcontext,
    "state": lambda: patch.object(
        model, "last_output", lambda x, layer: x.new_zeros(len(x), layer.hidden_size)
    ),
    "lead-inputs": lambda: patch.object(view.View, "ahead", lambda self: _ahead(self) * 0),
    "weighing": lambda: patch.object(model, "WEIGHING", 0.0),
    "window-unit": lambda: patch.object(view, "WINDOW_SHARE", 0.0),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=["load", "prices", "m4", "jena", "solar"])
    parser.add_argument("--parts", nargs="+", choices=WITHOUT, default=list(WITHOUT))
    parser.add_argument("--windows", type=int, default=12_000)
    options = parser.parse_args()
    for name in options.only:
        job = JOBS[name]
        settings = SeriesSettings(**job.options, epochs=5, windows=options.windows, batch_size=64)
        task = SeriesTask(job.read(options.data)[0], settings)
        for part in options.parts:
            with WITHOUT[part]():
                fold = task.fold(0)
                torch.manual_seed(0)
                history = train(fold, fold.new_model("gru", 32), np.random.default_rng(0))
            least = min(epoch.validation_loss for epoch in history.epochs)
            print(f"{name} without {part}: validation {task.loss_name} {least:.4g}", flush=True)


if __name__ == "__main__":
    main()
