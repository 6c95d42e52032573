import os
import subprocess
import sys
import time

import pytest
import torch
from samples import compare_sample

import backthrough as bt
from backthrough import lifetime
from backthrough.tasks.series.preparation import SeriesPreparation


@pytest.mark.parametrize("task", ["series", "text", "events", "sequences"])
def test_a_model_too_large_for_memory_is_refused_unbuilt(task, tmp_path, monkeypatch):
    monkeypatch.setattr("backthrough.compare.sizes.memory_limit", lambda: 4 * 10**9)
    with pytest.raises(bt.InputError, match=r"gru would have [\d,]{13} weights.* 4.0 GB"):
        compare_sample(task, tmp_path / "run", hidden=4096, layers=32)
    assert not (tmp_path / "run").exists()


def test_a_failed_allocation_is_a_refusal(tmp_path, monkeypatch):
    monkeypatch.setattr(SeriesPreparation, "build", lambda *_: torch.empty(2**60, device="cpu"))
    with pytest.raises(bt.InputError, match="ran out of memory"):
        compare_sample("series", tmp_path)


def test_a_cell_that_needs_its_weights_values_to_be_built_trains_and_predicts(wave, small, tmp_path):
    class Scaled(bt.Cell):
        states = ("h",)

        def __init__(self, input_size, hidden_size):
            super().__init__(input_size, hidden_size)
            self.mix = torch.nn.Linear(input_size + hidden_size, hidden_size)
            self.mix.weight.data /= self.mix.weight.norm().item()

        def forward(self, x, h):
            return torch.tanh(self.mix(torch.cat([x, h], 1)))

    run = bt.compare_series(wave, **small | {"cells": [Scaled], "seeds": 1}, out=tmp_path)
    assert len(run.predict(wave, model="Scaled")) == 1


def test_a_worker_ends_with_its_comparison_though_its_parent_seems_unchanged(monkeypatch):
    """On Windows `os.getppid()` outlives the parent."""
    comparison = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
    exits = []
    monkeypatch.setattr(os, "getppid", lambda: comparison.pid)
    monkeypatch.setattr(os, "_exit", exits.append)
    try:
        lifetime.die_with(comparison.pid)
        time.sleep(0.2)
        assert not exits
    finally:
        comparison.communicate(b"\n")
        for _ in range(3000):
            if exits:
                break
            time.sleep(0.01)
    assert exits == [1]
