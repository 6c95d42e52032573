"""The newer cells, whose states are many and wide, through whole comparisons."""

import pandas as pd
import pytest
from samples import compare_sample, sample

import backthrough as bt

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("error:Running on the reference loop")
@pytest.mark.parametrize(
    ("task", "cells", "options"),
    [
        ("series", ["lru", "mlstm"], {"truncate": 3, "init": "chrono"}),
        ("text", ["mingru", "deltanet"], {"recurrent_dropout": 0.2}),
        ("events", ["slstm", "mamba"], {}),
    ],
)
def test_they_get_equal_weights_are_measured_and_predict(tmp_path, task, cells, options):
    run = compare_sample(task, tmp_path / "run", cells=cells, hidden=None, weights=2000, jobs=1, **options)
    flow = pd.read_csv(run.path / "figures/flow-summary.csv")
    assert flow["Cell"].tolist() == cells and flow["log10 trained"].notna().all()
    for cell in cells:
        assert run.results["models"][cell]["weights"] == pytest.approx(2000, rel=0.05)
        assert len(bt.load(run.path).predict(sample(task, 40), model=cell))
