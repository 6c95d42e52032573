"""Every task takes a new baseline, blends its models and fits a final one, in the same way."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from samples import KINDS, OPTIONS, QUICK, compare_sample, kind_of, sample, task_of

import backthrough as bt
from backthrough.settings import PredictOptions, settings_class
from backthrough.tasks import SavedModel, task_class
from backthrough.tasks.events.logs.models import LogModel, LogTable
from backthrough.tasks.sequences.preparation import SequencesPreparation


def first_fold(kind, data=None, **options):
    settings = settings_class(task_of(kind)).from_dict(OPTIONS[kind] | options)
    return task_class(task_of(kind))(sample(kind) if data is None else data, settings).fold(0)


def test_the_manuals_baseline_is_scored_stored_and_explained(tmp_path, monkeypatch):
    page, names = (Path(__file__).parents[2] / "docs/extending.md").read_text("utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names)
    monkeypatch.setattr(
        SequencesPreparation, "baselines", [*SequencesPreparation.baselines, names["CENTROID"]]
    )
    run = compare_sample("sequences", tmp_path, cells="gru", refit=False)
    tested = sample("sequences").query("part == 'test'")
    hits = (
        run.predict(tested, model="centroid")["prediction"]
        == tested.groupby("trial")["kind"].first().to_numpy()
    )
    assert run.scores["accuracy"]["centroid"] == pytest.approx(hits.mean()) and hits.mean() > 0.6
    assert "mean input is nearest (centroid)" in run.report.read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_no_code_asks_for_a_baseline_by_name(kind, tmp_path, monkeypatch):
    preparation = type((fold := first_fold(kind)).preparation)
    known = [each for each in preparation.baselines if each.suits(fold.preparation.job) and not each.trivial][
        -1
    ]
    monkeypatch.setattr(preparation, "baselines", [*preparation.baselines, replace(known, name="twin")])
    run = compare_sample(kind, tmp_path, cells="gru")
    pd.testing.assert_series_equal(run.scores.loc["twin"], run.scores.loc[known.name], check_names=False)
    new = sample(kind, seed=1)
    pd.testing.assert_frame_equal(
        *(run.predict(new, model=name, refit=False) for name in ("twin", known.name))
    )


def test_the_chosen_model_is_fitted_again_on_all_the_data(sample_run):
    new = sample(kind_of(sample_run), seed=1)
    final, judged = (sample_run.predict(new, refit=refit) for refit in (True, False))
    assert "blend" in sample_run.scores.index and "refitted on all the data" in final.attrs["notes"][-1]
    assert not final.equals(judged)


@pytest.mark.parametrize("kind", ["trees", "events", "logs", "sequences"])
def test_a_blend_gives_the_weighted_mean_of_its_members_probabilities(kind):
    fold = first_fold(kind)
    preparation, new = fold.preparation, sample(kind, seed=1)
    cell = SavedModel(
        name="gru", kind="cell", fitted={}, network=fold.new_model(preparation.load_cell("gru"), 4).eval()
    )
    name = preparation.baselines[-1].name
    rival = SavedModel(name=name, kind="baseline", fitted=fold.fit_baseline(name))
    blend = SavedModel(
        name="blend", kind="blend", fitted={"shares": np.array([0.3, 0.7])}, members=(cell, rival)
    )
    with torch.no_grad():
        found = [
            preparation.predict(new, model, PredictOptions()).filter(regex=r"^p\(|p_end")
            for model in (cell, rival, blend)
        ]
    assert found[0].size
    np.testing.assert_allclose(found[2], 0.3 * found[0] + 0.7 * found[1], atol=1e-5)


def test_the_judged_models_stay_if_all_the_data_passes_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("backthrough.tasks.events.frames.fold.MOST_EVENTS", 4)
    pieces = sample("events")
    parts = {"train": pieces, "test": (np.array(pieces) + 1).tolist()}
    run = bt.compare_events(parts, **QUICK | {"cells": "gru"}, out=tmp_path)
    assert not run.results["refits"] and "the limit is 4" in run.results["handover"]


def test_the_likeliest_of_many_events_are_those_of_the_whole_table():
    rng = np.random.default_rng(0)
    fold = first_fold("events", (rng.zipf(1.2, (900, 8)) % 5000).tolist())
    table, codes = LogTable(fold.fit_baseline("transitions")), torch.from_numpy(fold.test.codes[:300])
    assert fold.train.width > 1024
    contexts = torch.stack([codes.roll(1), codes], 1)
    sparse, dense = (
        each.likeliest(table, contexts, 20, codes.roll(-1)[:, None]) for each in (LogTable, LogModel)
    )
    torch.testing.assert_close(sparse[1], dense[1], atol=1e-4, rtol=0)
    torch.testing.assert_close(
        table.logits(contexts).gather(1, sparse[0]), sparse[1][:, :20], atol=1e-4, rtol=0
    )
