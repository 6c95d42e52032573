from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from backthrough.settings.series import SeriesSettings
from backthrough.tasks import SavedModel
from backthrough.tasks.series import SeriesTask


@pytest.fixture(scope="session")
def weather():
    """Makes an hourly table in which `y` has a daily wave and follows `x` three hours later.

    A `jagged` day is one that only the seasonal forecast can follow.
    """

    def make(rows=600, seed=0, jagged=False):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=rows + 3)
        y = 20 + 5 * np.sin(np.arange(rows) * np.pi / 12) + x[:-3] + 0.1 * rng.normal(size=rows)
        y += jagged * np.resize(np.random.default_rng(5).normal(0, 9, 24), rows)
        return pd.DataFrame({"time": pd.date_range("2024-01-01", periods=rows, freq="h"), "y": y, "x": x[3:]})

    return make


@pytest.fixture(scope="session")
def task_of():
    def make(frame, **options):
        ahead = {} if "horizon" in options else {"lead": 3}
        return SeriesTask(frame, SeriesSettings(**{"target": "y", "lookback": 24} | ahead | options))

    return make


@pytest.fixture(scope="session")
def cases():
    return Path(__file__).with_name("cases")


@pytest.fixture(scope="session")
def saved():
    """Fits a baseline on a fold, or takes an untrained cell, and calibrates it as a run would."""

    def make(fold, name):
        if name in [each.name for each in fold.preparation.baselines]:
            return SavedModel(name=name, kind="baseline", fitted=fold.baseline(name, tested=False).fitted)
        torch.manual_seed(0)
        network = fold.new_model(name, 5).eval()
        torch.nn.init.normal_(network.weigh, std=0.1)
        fitted = fold.evaluate(network, tested=False).fitted
        return SavedModel(name="cell", kind="cell", fitted=fitted, network=network)

    return make
