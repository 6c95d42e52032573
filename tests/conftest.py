import math
import multiprocessing
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, settings
from samples import KINDS, compare_sample

import backthrough as bt
from backthrough.compare import cores
from backthrough.engine import precision

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Keep compiled kernels out of the user's own cache."""
    os.environ["BACKTHROUGH_CACHE"] = str(config.rootpath / ".pytest_cache")
    # A comparison must not send its fits to other processes, where tests cannot watch them.
    cores.FEWEST_UPDATES = math.inf
    torch.set_num_threads(min(torch.get_num_threads(), 3))


@pytest.fixture(autouse=True)
def float64_is_the_judge(request, monkeypatch):
    """Tests compare with float64, so that must run in PyTorch, unless a test is marked as one of its kernels."""
    if not request.node.get_closest_marker("float64_kernels"):
        for name in "WIDE", "SERVED":
            monkeypatch.setattr(precision, name, getattr(precision, name) - {torch.float64})


@pytest.fixture(autouse=True)
def distributions_check_their_arguments():
    """`torch.compile` turns those checks off for the rest of the process."""
    torch.distributions.Distribution.set_default_validate_args(True)


@pytest.fixture
def new_machine(monkeypatch, tmp_path):
    """No kernel, plan or outcome of a trial comes from another test, or outlives this one."""
    from backthrough.engine import plans
    from backthrough.engine.cpu import backend
    from backthrough.engine.trial import outcomes

    monkeypatch.setenv("BACKTHROUGH_CACHE", str(tmp_path))
    for module, name in (
        (plans, "_histories"),
        (backend, "_kernels"),
        (outcomes, "_faults"),
        (outcomes, "_passed"),
    ):
        monkeypatch.setattr(module, name, type(getattr(module, name))())


@pytest.fixture(scope="session")
def data():
    """The folder of large public data sets."""
    if "BACKTHROUGH_DATA" not in os.environ:
        pytest.skip("BACKTHROUGH_DATA is not set")
    return Path(os.environ["BACKTHROUGH_DATA"])


@pytest.fixture(scope="session")
def wave(tmp_path_factory):
    """A CSV file of 400 hours: a noisy daily wave, and an input that runs two hours ahead of it."""
    rng = np.random.default_rng(0)
    level = 10 + np.sin(np.arange(402) * np.pi / 12) + 0.2 * rng.standard_normal(402)
    times = pd.date_range("2024-01-01", periods=400, freq="h")
    path = tmp_path_factory.mktemp("data") / "wave.csv"
    upstream = level[2:] + 0.02 * rng.standard_normal(400)  # An exact copy would be set aside.
    pd.DataFrame({"time": times, "level": level[:-2], "upstream": upstream}).to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def small():
    """Options that make a comparison on `wave` take a moment."""
    job = {"target": "level", "lookback": "6h", "lead": "2h"}
    return job | {"cells": "gru", "hidden": 8, "seeds": 2, "epochs": 2, "windows": 256, "threads": 1}


@pytest.fixture(scope="session")
def finished_run(wave, small, tmp_path_factory):
    """That comparison's folder. Copy it before changing it."""
    return bt.compare_series(wave, **small, out=tmp_path_factory.mktemp("runs") / "wave", quiet=True).path


@pytest.fixture(scope="session", params=[pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS])
def sample_run(request, tmp_path_factory):
    """A small comparison of each task in turn. Copy its folder before changing it."""
    return compare_sample(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="session")
def processes():
    """A multiprocessing context whose processes start with the slow imports done."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs a fork server")
    context = multiprocessing.get_context("forkserver")
    slow = [
        "backthrough.cli",
        "backthrough.compare",
        "backthrough.tasks.series",
        "distributed",
    ]
    context.set_forkserver_preload(slow)
    return context
