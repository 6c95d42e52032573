"""The models learn, read neither padding nor the future, and come out of ONNX Runtime as they went in."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import threadpoolctl
import torch
from samples import OPTIONS, QUICK, compare_sample, sample
from scipy import optimize, stats
from sklearn import linear_model, metrics

import backthrough as bt
from backthrough.runs.codec import encode
from backthrough.settings.sequences import SequencesSettings
from backthrough.tasks.sequences import SequencesTask, baselines, features
from backthrough.tasks.sequences.steps import Steps
from backthrough.tasks.shared.targets import Classes, Numbers, Truth
from backthrough.training.repeatable import isolated

ONE_CELL = QUICK | {"cells": "gru", "epochs": 8}
BY_STEP = {"id": "trial", "split_column": "part", "time": "time"}


def by_step(size, seed=0):
    """The target is the running total of `x`, or its sign, and is blank at every fifth step. Times are uneven."""
    rng, table = np.random.default_rng(seed), sample("sequences", size, seed).drop(columns=["kind", "person"])
    total = table.groupby("trial")["x"].cumsum().mask(table.index % 5 == 0)
    time = rng.integers(1, 4, len(table)).cumsum()
    return table.assign(time=time, total=total, sign=np.sign(total).map({-1: "under", 1: "over"}))


@pytest.fixture(
    scope="module",
    params=[
        "class of a sequence",
        "number at each step",
        pytest.param("number of a sequence", marks=pytest.mark.slow),
        pytest.param("class at each step", marks=pytest.mark.slow),
    ],
)
def run_and_new(request, tmp_path_factory):
    def data(size, seed):
        table = by_step(size, seed) if "step" in request.param else sample("sequences", size, seed)
        return table.eval("slope = 1e6 + trial % 3")

    options = {
        "class of a sequence": OPTIONS["sequences"],
        "number of a sequence": {
            "id": "trial",
            "target": "slope",
            "folds": 2,
            "pooling": "last",
            "layers": 2,
        },
        "number at each step": BY_STEP | {"target": "total", "truncate": 4},
        "class at each step": BY_STEP | {"label": "sign", "ignore": "total"},
    }[request.param]
    run = bt.compare_sequences(data(300, 0), **ONE_CELL | options, out=tmp_path_factory.mktemp("run"))
    return run, data(30, 1)


def numbers(predictions):
    return predictions.select_dtypes(float).to_numpy()


def test_every_model_beats_the_constant(run_and_new):
    run, _ = run_and_new
    errors = run.scores["rmse"] if "rmse" in run.scores else 1 - run.scores["accuracy"]
    constant = errors.pop("mean" if "mean" in errors else "majority")
    assert len(errors) == 4 and (errors < 0.7 * constant).all()


def test_padding_changes_nothing(run_and_new):
    run, new = run_and_new
    longer = pd.concat([new.query("trial == 0")] * 9).assign(trial=99, time=lambda each: range(len(each)))
    for model in run.scores.index:
        alone = run.predict(new.query("trial == 3"), model=model)
        padded = run.predict(pd.concat([longer[new.columns], new]), model=model).query("trial == '3'")
        np.testing.assert_allclose(numbers(alone), numbers(padded), rtol=0, atol=1e-5)


def test_a_later_step_never_changes_an_earlier_prediction(run_and_new):
    run, new = run_and_new
    if not run.settings["each_step"]:
        return
    early = (new.groupby("trial").cumcount() < 3).to_numpy()
    changed = new.assign(
        x=new["x"].where(early, 50), y=new["y"].where(early), time=new["time"] + ~early * 1000
    )
    for model in run.scores.index:
        whole, other, cut = (numbers(run.predict(each, model=model)) for each in (new, changed, new[early]))
        np.testing.assert_array_equal(whole[early], other[early])
        np.testing.assert_allclose(whole[early], cut, rtol=0, atol=1e-5)
        assert (whole != other).any() == (model not in ("majority", "mean"))


def test_onnx_runtime_gives_what_predict_gives(run_and_new):
    run, new = run_and_new
    parts = [part for _, part in new.groupby("trial")]
    lengths = np.array([len(part) for part in parts])

    def padded(take):
        tensors = [torch.tensor(take(part).to_numpy(float)) for part in parts]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=7).numpy()

    for model in run.scores.index:
        session = onnxruntime.InferenceSession(run.export(model=model))
        columns = json.loads(session.get_modelmeta().custom_metadata_map["columns"])
        inputs = {"values": padded(lambda part, columns=columns: part[columns]), "lengths": lengths}
        if run.settings["each_step"]:
            inputs["gaps"] = padded(lambda part: part["time"].diff())
        outputs = session.run(None, inputs)
        found = outputs[0] if len(outputs) == 1 else np.stack(outputs, -1)
        if run.settings["each_step"]:
            found = found[np.arange(lengths.max()) < lengths[:, None]]
        np.testing.assert_allclose(found, numbers(run.predict(new, model=model)), rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"pooling": "mean", "cells": "mingru"},
        {"pooling": "max", "cells": "lstm", "layers": 2},
        {"pooling": "last", "cells": "gru", "bidirectional": False},
    ],
)
def test_other_cells_and_poolings_export(options, tmp_path):
    assert compare_sample("sequences", tmp_path, **options).export(model=options["cells"]).exists()


def test_predict_points_out_what_training_did_not_have(run_and_new):
    run, new = run_and_new
    notes = " ".join(run.predict(new.assign(x=new["x"].mask(new.index == 2) * 1000)).attrs["notes"])
    assert "stands in: 1 in 'x'" in notes and "check their units" in notes
    if "time" in new:
        assert "Check its unit" in " ".join(run.predict(new.eval("time = 60 * time")).attrs["notes"])
    with pytest.raises(bt.InputError, match="no column 'y'"):
        run.predict(new.drop(columns="y"))


def test_the_test_part_decides_nothing():
    table, settings = by_step(150), SequencesSettings(**BY_STEP, target="total")
    tested = table["part"] == "test"
    other = table.assign(x=table["x"].mask(tested, 9.0), total=table["total"].mask(tested, 1.0))
    other.loc[tested.idxmax(), "x"] = np.nan
    first, second = (SequencesTask(each, settings).fold(0) for each in (table, other))
    np.testing.assert_equal(encode(first.preparation), encode(second.preparation))
    for name in ("summary", "boosted"):
        np.testing.assert_equal(first.baseline(name).fitted, second.baseline(name).fitted)


def test_a_logistic_regression_has_one_thread_in_each_library(monkeypatch):
    threads, minimize = set(), optimize.minimize

    def watched(*given, **options):
        threads.update(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
        return minimize(*given, **options)

    monkeypatch.setattr(optimize, "minimize", watched)
    fold = SequencesTask(by_step(60), SequencesSettings(**BY_STEP, label="sign", ignore=("total",))).fold(0)
    with isolated(2):
        fold.baseline("summary")
        assert threads == {1} and torch.get_num_threads() == 2


@pytest.fixture
def steps():
    rng, lengths = np.random.default_rng(0), np.array([1, 70, 8, 3])
    return Steps((rng.integers(-2000, 2000, (lengths.sum(), 2)) / 1024).astype(np.float32), lengths)


def test_summaries_are_those_of_pandas(steps):
    table, found = pd.DataFrame(steps.values), features.describer(steps, True, {})(np.arange(82))
    rolling = table.groupby(steps.owner).rolling(16, min_periods=1)
    np.testing.assert_allclose(found[:, 4:6], rolling.mean(), atol=1e-6)
    np.testing.assert_allclose(found[:, 10:12], rolling.std(ddof=0), atol=1e-6)
    x = steps.values[71:79]
    expected = [x.mean(0), x.std(0), x.min(0), x.max(0), *x.reshape(4, 2, 2).mean(1), [np.log(8)]]
    np.testing.assert_allclose(
        features.describer(steps, False, {})(np.array([2]))[0], np.concatenate(expected), atol=1e-6
    )


def test_a_rocket_feature_is_the_share_of_a_convolution_above_its_threshold(steps):
    fitted = features.draw_rocket(steps, 10_000)
    found = features.describer(steps, False, fitted)(np.arange(4)).reshape(4, *fitted["thresholds"].shape)
    dilation, x = fitted["dilations"][-1], steps.values[1:71]
    for kernel in (0, 40, 83):
        taps = np.zeros(8 * dilation + 1)
        taps[::dilation] = features.KERNELS[kernel]
        output = np.correlate(x[:, fitted["channels"][-1, kernel]].sum(1), taps, "same")
        shares = (output[:, None] > fitted["thresholds"][-1, :, kernel]).mean(0)
        np.testing.assert_allclose(found[1, -1, :, kernel], shares, atol=1e-6)
    assert dilation > 1 and 0.3 < found.mean() < 0.7


@pytest.mark.parametrize("width", [5, 50])
def test_ridge_is_scikit_learns(width):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(20, width)).astype(np.float32), rng.normal(size=20).astype(np.float32)
    cases = baselines._Cases(x - x.mean(0), y)
    weights, bias = next(baselines._ridge(cases, cases, 1))
    theirs = linear_model.Ridge(baselines.RIDGES[0] * max(x.shape)).fit(*cases)
    np.testing.assert_allclose([*weights[:, 0], *bias], [*theirs.coef_, theirs.intercept_], atol=1e-6)


def test_scores_are_scikit_learns_and_intervals_hold_their_share():
    rng = np.random.default_rng(0)
    truth, chances = rng.integers(3, size=200).astype(float), rng.dirichlet([1, 1, 1], 200)
    assert Classes([*map(str, range(chances.shape[1]))]).scores(
        Truth(truth, truth), chances, {}
    ) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(truth, chances.argmax(1)),
            "macro_f1": metrics.f1_score(truth, chances.argmax(1), average="macro"),
            "auroc": metrics.roc_auc_score(truth, chances, multi_class="ovr"),
            "kappa": metrics.cohen_kappa_score(truth, chances.argmax(1)),
        }
    )
    found = Numbers(0, 1).scores(Truth(truth, truth), chances[:, :1], {"interval": np.array([-1, 1])})
    assert found["rmse"] == pytest.approx(metrics.root_mean_squared_error(truth, chances[:, 0]))
    assert found["r2"] == pytest.approx(metrics.r2_score(truth, chances[:, 0]))
    # Between two uniform errors lies the share that is their difference.
    held = [np.ptp(interval(rng.random(39))) for _ in range(2000)]
    assert np.mean(held) == pytest.approx(0.9, abs=0.005)


def interval(residuals):
    return Numbers(0, 1).calibrate(Truth(residuals, residuals), np.zeros((len(residuals), 1)))["interval"]


def test_too_few_cases_give_no_interval():
    assert np.isnan(interval(np.arange(18.0))).all()
    assert interval(np.arange(19.0)).tolist() == [0, 18]


def test_an_interval_holds_its_share_of_new_sequences_whose_steps_err_together():
    rng, blocks = np.random.default_rng(0), np.arange(12).repeat(50)

    def held(count):
        residuals = (rng.normal(size=12)[blocks] + rng.normal(0, 0.5, 600))[: 50 * count]
        fitted = Numbers(0, 1).calibrate(Truth(residuals, blocks[: 50 * count]), np.zeros((50 * count, 1)))
        return np.ptp(stats.norm.cdf(fitted["interval"], scale=1.25**0.5))

    assert 0.89 < np.mean([held(12) for _ in range(500)]) < 0.96 and np.isnan(held(8))
