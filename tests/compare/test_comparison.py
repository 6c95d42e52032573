import json
import math
import shutil
from dataclasses import replace

import pandas as pd
import pytest
import torch

import backthrough as bt
from backthrough.cells.loading import load_cell
from backthrough.compare.request import read_request
from backthrough.compare.sizes import hidden_sizes, nearest
from backthrough.runs import FitKey, RunFolder
from backthrough.tasks import task_class


def test_results_hold_the_mean_over_seeds(finished_run):
    results = json.loads((finished_run / "results.json").read_text())
    assert (results["format"], results["task"]) == (3, "series")
    baselines = "persistence", "seasonal", "constant", "ets", "ridge", "boosted"
    kinds = {name: model["kind"] for name, model in results["models"].items()}
    assert kinds == {"gru": "cell", "blend": "blend"} | dict.fromkeys(baselines, "baseline")
    validation = {name: model["validation"]["mae"] for name, model in results["models"].items()}
    assert validation[results["best"]] == min(validation.values())
    first, second = (RunFolder(finished_run).read_fit(FitKey("gru", 0, seed))[0] for seed in (0, 1))
    errors = first.outcome.test["mae"], second.outcome.test["mae"]
    assert errors[0] != errors[1]
    assert results["models"]["gru"]["test"]["mae"] == pytest.approx(sum(errors) / 2)
    assert first.flow and not second.flow


def test_a_run_repeats_exactly_and_leaves_the_caller_alone(wave, small, finished_run, numbers, tmp_path):
    torch.manual_seed(123)
    random_state, threads = torch.get_rng_state(), torch.get_num_threads()
    run = bt.compare_series(wave, **small, out=tmp_path)
    assert numbers(run.path) == numbers(finished_run)
    run.predict(wave, model="gru")
    assert torch.equal(torch.get_rng_state(), random_state) and torch.get_num_threads() == threads


def test_a_run_on_two_threads_repeats_exactly(wave, small, numbers, tmp_path):
    options = small | {"threads": 2, "batch_size": 128, "seeds": 1, "dropout": 0.1}
    first, second = (bt.compare_series(wave, **options, out=tmp_path / name).path for name in "ab")
    assert numbers(first) == numbers(second)


def test_the_test_period_changes_no_weight_scaler_or_choice(wave, small, finished_run, tmp_path):
    frame = pd.read_csv(wave, engine="pyarrow")  # The default parser of older pandas can change the last bit.
    frame.loc[345:, ["level", "upstream"]] *= -30
    frame.to_csv(tmp_path / "changed.csv", index=False)
    changed = bt.compare_series(tmp_path / "changed.csv", **small, out=tmp_path / "run")
    original = bt.load(finished_run)
    assert changed.best == original.best
    assert (changed.scores["mae"] > 2 * original.scores["mae"]).all()
    for name in ("preparation.json", "preparation.safetensors"):
        assert (changed.path / name).read_bytes() == (original.path / name).read_bytes()
    for key in original.results["fits"]:
        (ours, our_weights), (theirs, their_weights) = (
            RunFolder(run.path).read_fit(FitKey(*key)) for run in (changed, original)
        )
        assert ours.outcome.validation == theirs.outcome.validation
        torch.testing.assert_close(our_weights, their_weights, rtol=0, atol=0)
        torch.testing.assert_close(ours.outcome.fitted, theirs.outcome.fitted, rtol=0, atol=0)


@pytest.mark.parametrize("weights", [None, 20_000])
def test_cells_get_equal_numbers_of_weights(wave, small, weights):
    options = small | {"cells": "rnn,lstm,gru,peephole,gru-cho", "hidden": None, "weights": weights}
    request = read_request("series", wave, options)
    preparation = task_class("series")(wave, request.settings).fold(0).preparation
    sizes = hidden_sizes(preparation, request.cells, request.settings)
    counts = {
        name: sum(weight.numel() for weight in preparation.build(cell, sizes[name]).parameters())
        for name, cell in request.cells.items()
    }
    assert sizes["rnn"] > sizes["gru"] > sizes["lstm"]
    assert list(counts.values()) == pytest.approx([weights or counts["gru"]] * 5, rel=0.04)


def test_the_nearest_size_is_that_of_a_full_search():
    for wanted in range(1, 900):
        assert nearest(lambda n: n * n, wanted) == min(range(1, 40), key=lambda n: abs(n * n - wanted))
    assert nearest(lambda n: 5, 100) is None


@pytest.mark.parametrize(
    ("options", "changes"),
    [({"clip": 1e-6}, True), ({"init": "chrono"}, True), ({"recurrent_dropout": 0.3}, True), ({}, False)],
)
def test_remedies_reach_the_training(wave, small, finished_run, options, changes):
    from backthrough.compare.fitter import Fitter

    request = read_request("series", wave, small | options)
    fitter = Fitter(task_class("series")(wave, request.settings), request.cells, "cpu", {"gru": 8})
    key = FitKey("gru", 0, 1)
    plain = RunFolder(finished_run).read_fit(key)[0]
    assert (fitter.fit(key, threads=1)[0].outcome.test != plain.outcome.test) == changes


@pytest.fixture(scope="module")
def own_run(wave, small, own_cells, tmp_path_factory):
    options = small | {"cells": f"{own_cells}:Explosive,{own_cells}:Leaky", "seeds": 1}
    return bt.compare_series(wave, **options, out=tmp_path_factory.mktemp("own")), options


def test_a_diverged_fit_is_reported_and_the_others_go_on(own_run, wave):
    run = own_run[0]
    assert math.isnan(run.scores.loc["Explosive", "mae"]) and run.scores.loc["Leaky", "mae"] > 0
    assert "diverged" in run.verdict and "Explosive diverged in 1 of 1" in run.results["findings"][0]
    assert "--learning-rate" in run.results["advice"][0]
    with pytest.raises(bt.InputError, match="Explosive diverged"):
        run.predict(wave, model="Explosive")


def test_a_diverged_fit_counts_against_its_cell(wave, small, finished_run, tmp_path):
    folder = RunFolder(shutil.copytree(finished_run, tmp_path / "run"))
    kept, lost = (folder.read_fit(FitKey("gru", 0, seed))[0] for seed in (0, 1))
    folder.write_fit(replace(lost, outcome=None), {})
    folder.results.unlink()
    run = bt.compare_series(wave, **small, out=folder.path)
    trivial = [
        folder.read_fit(FitKey(name, 0, None))[0].outcome for name in ("persistence", "seasonal", "constant")
    ]
    worst = max([*trivial, kept.outcome], key=lambda outcome: outcome.validation["mae"])
    assert worst is not kept.outcome and "gru diverged in 1 of 2 fits" in run.results["findings"][0]
    for part in "validation", "test":
        expected = (getattr(kept.outcome, part)["mae"] + getattr(worst, part)["mae"]) / 2
        assert run.results["models"]["gru"][part]["mae"] == pytest.approx(expected)


def test_a_run_in_which_every_cell_diverges_still_has_its_baselines(wave, small, tmp_path):
    run = bt.compare_series(wave, **small | {"learning_rate": 1e20, "seeds": 1}, out=tmp_path)
    assert run.best == "ridge" and len(run.predict(wave)) == 1
    with pytest.raises(bt.InputError, match="every cell diverged"):
        run.network()
    assert run.export().name == "ridge.onnx"


def test_opening_a_run_imports_no_cell_unless_it_is_named_again(own_run, wave, own_cells):
    run = own_run[0]
    with pytest.raises(bt.InputError, match=r"never imports code.*--cells FILE.py:Leaky"):
        bt.load(run.path).predict(wave, model="Leaky")
    assert len(bt.load(run.path).predict(wave, model="ridge")) == 1
    for named in (f"{own_cells}:Leaky", [load_cell(f"{own_cells}:Leaky")]):
        again = bt.load(run.path, cells=named).predict(wave, model="Leaky")
        pd.testing.assert_frame_equal(again, run.predict(wave, model="Leaky"))


def test_a_cell_may_move_but_not_change(own_run, wave, own_cells, tmp_path):
    run, options = own_run
    moved = shutil.copy(own_cells, tmp_path / "moved.py")
    classes = [load_cell(f"{moved}:{name}") for name in ("Explosive", "Leaky")]
    assert bt.compare_series(wave, **options | {"cells": classes}, out=run.path).results == run.results

    edited = tmp_path / "edited.py"
    edited.write_text(own_cells.read_text().replace("0.9 * h", "0.8 * h"))
    with pytest.raises(bt.InputError, match="the code of Leaky has changed"):
        bt.compare_series(wave, **options | {"cells": f"{edited}:Explosive,{edited}:Leaky"}, out=run.path)
    with pytest.raises(bt.InputError, match="Leaky no longer computes"):
        bt.load(run.path, cells=f"{edited}:Leaky")


def test_a_faulty_cell_is_refused_before_any_training(wave, small, own_cells, tmp_path):
    with pytest.raises(bt.InputError, match="Misshapen"):
        bt.compare_series(wave, **small | {"cells": f"gru,{own_cells}:Misshapen"}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_options_beat_the_config_file(wave, tmp_path, encoding):
    config = tmp_path / "job.toml"
    text = 'target = "level"\nlookback = 6\nlead = ["1h", "2h"]\nbatch-size = 7\nseeds = 9\njobs = 2\n'
    config.write_text(text, encoding=encoding)
    request = read_request("series", wave, {"config": config, "seeds": 2})
    assert (request.settings.batch_size, request.settings.seeds, request.execution.jobs) == (7, 2, 2)
    assert request.folder.path.parts == ("runs", "wave")
