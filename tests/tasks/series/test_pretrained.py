"""A pretrained forecaster is a baseline and a member of the blend. A tiny one with random weights stands in."""

import shutil
import time

import numpy as np
import pandas as pd
import pytest
import torch

import backthrough as bt
from backthrough.cli import main
from backthrough.tasks.series import pretrained
from backthrough.tasks.series.forecasts import forecast

chronos = pytest.importorskip("chronos")

QUICK = {"target": "y", "lookback": 24, "horizon": 3, "cells": "gru", "hidden": 4, "seeds": 1, "epochs": 1}
QUICK |= {"windows": 64, "quiet": True, "jobs": 1}


def save_model(folder, seed=0):
    settings = {
        "context_length": 96,
        "quantiles": [*(n / 10 for n in range(1, 10)), 0.99],
        "max_output_patches": 2,
        "use_reg_token": True,
    }
    settings |= dict.fromkeys(("input_patch_size", "input_patch_stride", "output_patch_size"), 16)
    config = chronos.chronos2.config.Chronos2CoreConfig(
        d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, initializer_factor=1.0, chronos_config=settings
    )
    config.chronos_pipeline_class = "Chronos2Pipeline"
    torch.manual_seed(seed)
    chronos.Chronos2Model(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each test starts with a cache that knows no model, as on another machine."""
    monkeypatch.setattr("backthrough.tasks.shared.named_model.cache_folder", lambda name: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def calls(monkeypatch):
    """The number of windows in each call of the model."""
    counts, predict = [], chronos.Chronos2Pipeline.predict

    def counting(self, inputs, **options):
        counts.append(len(inputs))
        return predict(self, inputs, **options)

    monkeypatch.setattr(chronos.Chronos2Pipeline, "predict", counting)
    return counts


@pytest.mark.parametrize(
    ("loss", "mass"), [("huber", np.eye(10)[4]), ("mse", [0.15, *[0.1] * 7, 0.095, 0.055])]
)
def test_it_gets_its_own_series_past_and_the_known_future(weather, task_of, saved, tiny, loss, mass):
    frame = pd.concat([weather(300, seed).assign(site=seed, z=lambda f: -f["y"] * f["x"]) for seed in (0, 1)])
    frame = frame.reset_index(drop=True).assign(y=lambda f: f["y"].mask(f.index.isin(range(480, 490))))
    fold = task_of(
        frame, target=["y", "z"], id="site", known="x", lead="2,5", loss=loss, pretrained=tiny
    ).fold(0)
    ours, pipeline = saved(fold, "pretrained"), chronos.BaseChronosPipeline.from_pretrained(tiny)
    for first, origin in (300, 331), (405, 500):
        past, future = frame[first : origin + 1], frame[origin + 1 : origin + 6]
        given = {"target": past[["y", "z"]].to_numpy().T, "past_covariates": {"x": past["x"].to_numpy()}}
        (theirs,) = pipeline.predict([given | {"future_covariates": {"x": future["x"].to_numpy()}}], 5)
        theirs = np.tensordot(mass, theirs[..., [1, 4]], (0, 1)).T
        theirs[:, 0] = theirs[:, 0].clip(0)
        np.testing.assert_allclose(forecast(ours, fold.windows, np.array([origin]))[0], theirs, rtol=1e-3)


def test_the_windows_are_sampled_by_work_and_each_is_forecast_once(
    weather, task_of, tiny, calls, monkeypatch
):
    weights = task_of(weather(), pretrained=tiny).pretrained.weights
    monkeypatch.setattr(pretrained, "WORK", 50 * weights * (96 / 16 + 2))
    task = task_of(weather(2000), pretrained=tiny)
    assert list(task.groundwork("cpu"))[-1][1] == 1
    fold = task.fold(0)
    assert (len(fold.validation.origins), len(fold.test.origins), len(fold.stopping.origins)) == (20, 30, 300)
    assert np.diff(fold.test.origins).max() < 20
    assert fold.baseline("pretrained").arrays["test"].shape == fold.baseline("ridge").arrays["test"].shape
    assert set(task.refit(fold.preparation).held) <= set(task.panel.remembered)
    assert sum(calls) == 50
    assert any("the same 30 of the 300 test windows" in note for note in task.notes)
    assert any("may have seen them" in note for note in task.notes)
    monkeypatch.setattr(pretrained, "WORK", 8 * weights * (96 / 16 + 2))
    with pytest.raises(bt.InputError, match="only 8 windows"):
        task_of(weather(), pretrained=tiny)


def test_what_is_no_forecaster_is_refused(weather, task_of, tiny, tmp_path):
    with pytest.raises(bt.InputError, match="forecasts up to 32 steps"):
        task_of(weather(), lead=33, pretrained=tiny)
    with pytest.raises(bt.InputError, match="--no-history withholds"):
        task_of(weather(), history=False, pretrained=tiny)
    other = shutil.copytree(tiny, tmp_path / "other")
    (other / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(bt.InputError, match="Not a Chronos config file"):
        task_of(weather(), pretrained=str(other))


@pytest.mark.slow
def test_a_blend_that_holds_it_predicts_and_updates_and_exports_another(
    weather, tiny, cache, tmp_path, monkeypatch, capsys
):
    frame = weather()

    def knowing(self, panel, layout, origins, mean):
        future = panel.truth.take(origins[:, None] + layout.leads, axis=0, mode="clip")
        noise = np.random.default_rng(0).normal(0, 0.1, future.shape)
        panel.remembered.update(zip(origins.tolist(), np.nan_to_num(future + noise, nan=20), strict=True))

    with monkeypatch.context() as patch:
        patch.setattr(pretrained.Chronos, "_remember", knowing)
        run = bt.compare_series(frame, pretrained=tiny, out=tmp_path / "run", **QUICK)
    assert run.best == "blend"
    assert "may have seen them" in " ".join(run.results["findings"])
    forecasts = run.predict(frame)
    assert "pretrained" in forecasts.attrs["notes"][-1]
    assert np.isfinite(run.update(weather(700)).predict(frame)[["y", "y low"]]).all(axis=None)

    assert main(["export", str(run.path)]) == 0
    cost = f"{run.scores['mae']['ridge']:.4g} against {run.scores['mae']['blend']:.4g}"
    assert f"The best fitted model without it is ridge, whose test MAE is {cost}" in capsys.readouterr().out
    with pytest.raises(bt.InputError, match=r"pretrained cannot be exported.*--model ridge"):
        run.export(model="pretrained")

    # On another machine the stored name leads nowhere, although the folder is there.
    shutil.rmtree(cache)
    stranger = bt.load(run.path)
    for use in stranger.predict, stranger.update:
        with pytest.raises(
            bt.InputError, match="Nothing is fetched on a run's word alone: give --pretrained FOLDER"
        ):
            use(frame)
    assert len(stranger.predict(frame, model="gru")) == 3
    with pytest.raises(bt.InputError, match="not those that the run was trained with"):
        stranger.predict(frame, pretrained=save_model(tmp_path / "other", seed=1))
    pd.testing.assert_frame_equal(stranger.predict(frame, pretrained=tiny), forecasts)


@pytest.mark.slow
def test_it_is_charged_its_forecasts_time_and_is_not_said_to_be_fitted(weather, tiny, tmp_path, monkeypatch):
    def knowing(self, panel, layout, origins, mean):
        time.sleep(0.3)
        future = panel.truth.take(origins[:, None] + layout.leads, axis=0, mode="clip")
        panel.remembered.update(zip(origins.tolist(), future + 0.001, strict=True))

    monkeypatch.setattr(pretrained.Chronos, "_remember", knowing)
    run = bt.compare_series(weather(), pretrained=tiny, out=tmp_path / "run", **QUICK)
    assert run.results["models"]["pretrained"]["seconds"] >= 0.3
    assert "new data, gru was then fitted again" in run.results["handover"]
    assert "pretrained has nothing to fit" in run.results["handover"]


@pytest.mark.slow
def test_the_real_model_follows_a_daily_wave_and_a_known_input(weather, task_of):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("amazon/chronos-2", "model.safetensors")
    except OSError:
        pytest.skip("the Hugging Face hub cannot be reached")
    frame = weather(200).assign(y=lambda f: f["y"] + 5 * f["x"])
    fold = task_of(frame, known="x", horizon=12, pretrained="amazon/chronos-2").fold(0)
    origins = fold.test.origins[:4]
    ours = fold.preparation.pretrained.forecast(fold.windows, origins)
    naive, truth = fold.windows.naive.baseline("seasonal", origins), fold.windows.truth(origins)
    assert np.nanmean(np.abs(ours - truth)) < 0.4 * np.nanmean(np.abs(naive - truth))
