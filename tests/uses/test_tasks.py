"""In every task with columns or a history, what was planted is what is named."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import backthrough as bt
from backthrough import uses
from backthrough.settings import settings_class
from backthrough.tasks import SavedModel, task_class
from backthrough.uses.scrambling import NOTHING


def measured(task, data, baseline, **options):
    fold = task_class(task)(data, settings_class(task).from_dict(options)).fold(0)
    model = SavedModel(name=baseline, kind="baseline", fitted=fold.fit_baseline(baseline))
    return uses.measure(baseline, fold.sample(model)), fold.validate(model).validation


def delayed(rows=2500, lag=7):
    a, b, noise = np.random.default_rng(0).standard_normal((3, rows))
    return pd.DataFrame({"step": range(rows), "a": a, "b": b, "y": np.roll(b, lag + 1) + 0.3 * noise})


SERIES = {"time": "step", "target": "y", "lookback": 12, "lead": 1}


def test_a_series_names_its_input_and_lag_from_the_judged_forecasts():
    use, scores = measured("series", delayed(), "ridge", **SERIES)
    assert (use.named, use.lag, use.history.most) == (["b"], 7, 8)
    assert use.sample.errors(NOTHING).mean() == pytest.approx(scores["mae"])


def test_the_targets_own_past_is_an_input_that_hides_no_others_lag():
    table = delayed()
    table["y"] = lfilter([1], [1, -0.95], table["y"] + np.random.default_rng(1).standard_normal(len(table)))
    use, _ = measured("series", table, "ridge", **SERIES)
    assert (use.named, use.lag) == (["b"], 7)
    told = uses.findings(use)[0]
    assert told.startswith("ridge relies on the past of y:") and "above all 7 steps before" in told


def test_one_long_sequence_does_not_set_the_size_of_every_case():
    rng = np.random.default_rng(0)
    ids = np.repeat(np.arange(200), [3000, *[10] * 199])
    table = pd.DataFrame({"id": ids, "a": rng.normal(size=len(ids)), "b": rng.normal(size=len(ids))})
    table["y"] = table.groupby("id")["b"].transform("mean") > 0
    table["part"] = np.array(["validation", "train", "test"])[ids % 3]
    use, _ = measured("sequences", table, "summary", id="id", label="y", split_column="part")
    assert use.sample.length == 10 and uses.findings(use)[-1] == "History beyond 10 steps was not examined."


def test_a_run_outlives_a_failure_to_measure_it(tmp_path, monkeypatch):
    def exhausted(*_):
        raise MemoryError("no room")

    monkeypatch.setattr(uses, "measure", exhausted)
    options = SERIES | {"cells": "rnn", "seeds": 1, "epochs": 1, "hidden": 4, "refit": False}
    run = bt.compare_series(delayed(600), **options, out=tmp_path, quiet=True)
    assert f"What {run.best} uses could not be measured: MemoryError: no room" in run.results["findings"]


def test_an_input_that_is_known_ahead_is_scrambled_there_too():
    use, _ = measured("series", delayed(lag=-1), "ridge", known="b", **SERIES)
    assert (use.named, use.lag, use.history.needed) == (["b"], None, 0)


def test_history_beyond_the_window_is_scrambled_too():
    """Each step of the season has a level of its own, which only many seasons tell from the noise."""
    rng = np.random.default_rng(0)
    levels = lfilter([0.14], [1, -0.99], rng.standard_normal((1000, 6)), axis=0).ravel()
    table = pd.DataFrame({"step": range(6000), "y": levels + rng.standard_normal(6000)})
    use, _ = measured("series", table, "ridge", **SERIES | {"lookback": 6, "season": 6})
    assert use.history.rises[6].value > 0.05 and use.sample.length > 200


def test_a_panel_swaps_attributes_between_series_and_nothing_else():
    rng, parts = np.random.default_rng(0), []
    for number in range(30):
        size, table = (
            rng.uniform(-1, 1),
            delayed(100, 0).assign(a=rng.normal(size=100), b=rng.normal(size=100)),
        )
        parts.append(table.assign(id=number, size=size, y=table["b"] + 3 * size + 0.1 * rng.normal(size=100)))
    options = SERIES | {"id": "id", "static": "size", "history": False, "lead": 0, "lookback": 4}
    assert sorted(measured("series", pd.concat(parts), "ridge", **options)[0].named) == ["b", "size"]


@pytest.mark.parametrize("each_step", [False, True])
def test_sequences_of_any_lengths_name_their_input(each_step):
    rng = np.random.default_rng(0)
    ids = np.repeat(np.arange(300), rng.integers(5, 15, 300))
    table = pd.DataFrame({"id": ids, "a": rng.normal(size=len(ids)), "b": rng.normal(size=len(ids))})
    table["y"] = (table["b"] if each_step else table.groupby("id")["b"].transform("mean")) > 0
    use, _ = measured("sequences", table, "summary", id="id", label="y")
    assert use.named == ["b"] and (use.history.needed == 0) == each_step


def test_a_table_of_the_last_two_events_looks_back_two():
    rng, cases = np.random.default_rng(0), []
    for _ in range(300):
        case = [*rng.integers(4, size=2)]
        for _ in range(rng.integers(4, 12)):
            case.append(case[-2] if rng.random() < 0.8 else rng.integers(4))
        cases.append(["abcd"[each] for each in case])
    use, scores = measured("events", cases, "transitions")
    assert use.history.reach == 2 and use.sample.errors(NOTHING).mean() == pytest.approx(scores["nll"])


def test_a_comparison_tells_what_its_model_uses_and_why_its_cell_does_not(tmp_path):
    options = SERIES | {"lookback": 32, "cells": "rnn", "seeds": 1, "epochs": 1, "hidden": 4}
    run = bt.compare_series(delayed(lag=25), **options, out=tmp_path, quiet=True)
    best, findings, advice = (
        run.results["best"],
        " ".join(run.results["findings"]),
        " ".join(run.results["advice"]),
    )
    assert f"{best} relies on b, above all 25 steps before the last step" in findings
    assert f"why it misses the older history that {best} uses. Try `--cells gru,lstm --init chrono`" in advice
    assert set(pd.read_csv(tmp_path / "figures/uses-history.csv")["model"]) == {best, "rnn"}
