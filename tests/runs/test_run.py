import shutil

import pandas as pd
import pytest
from torch import nn

import backthrough as bt
from backthrough.runs import FitKey, RunFolder


def test_a_loaded_run_forecasts_after_the_last_row(finished_run, wave):
    frame = pd.read_csv(wave, parse_dates=["time"])
    forecast = bt.load(finished_run).predict(frame, model="Persistence")
    assert forecast["time"].tolist() == [frame["time"].iloc[-1] + pd.Timedelta("2h")]
    assert forecast["level"].item() == pytest.approx(frame["level"].iloc[-1])


def test_the_default_is_the_best_model_with_its_best_seed(finished_run, wave):
    run = bt.load(finished_run)
    assert run.predict(wave).equals(run.predict(wave, model=run.best))
    errors = [
        RunFolder(finished_run).read_fit(FitKey("gru", 0, s))[0].outcome.validation["mae"] for s in (0, 1)
    ]
    chosen = [run.predict(wave, model="gru").equals(run.predict(wave, model="gru", seed=s)) for s in (0, 1)]
    assert chosen == [error == min(errors) for error in errors]


def test_the_notes_name_the_model(finished_run, wave):
    run = bt.load(finished_run)
    judged = run.predict(wave, model="gru", seed=1, refit=False).attrs["notes"][-1]
    assert judged == "Predicted with gru, seed 1, as it was judged and not refitted."
    assert run.predict(wave, model="gru").attrs["notes"][-1].endswith(", refitted on all the data.")
    assert run.predict(wave, model="ridge").attrs["notes"][-1].startswith("Predicted with ridge, a baseline")


def test_an_open_run_never_uses_the_models_of_one_that_replaced_it(finished_run, wave, small, tmp_path):
    old = bt.load(shutil.copytree(finished_run, tmp_path / "run"))
    bt.compare_series(wave, **small | {"lookback": "3h", "seeds": 1}, out=old.path, overwrite=True)
    with pytest.raises(bt.InputError, match="replaced"):
        old.predict(wave, model="gru", seed=0)


def test_the_network_is_a_plain_module(finished_run):
    network = bt.load(finished_run).network()
    assert isinstance(network, nn.Module) and not network.training
    assert any(isinstance(module, bt.nn.Recurrent) for module in network.modules())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "lstm"}, "no model 'lstm'. It has"),
        ({"model": "gru", "seed": 7}, "0, 1"),
        ({"modle": 1}, "'model'"),
    ],
)
def test_an_unknown_choice_lists_the_known(finished_run, wave, options, message):
    with pytest.raises(bt.InputError, match=message):
        bt.load(finished_run).predict(wave, **options)


def test_a_folder_holds_nothing_but_plain_data(finished_run):
    kinds = {path.suffix for path in finished_run.rglob("*") if path.is_file() and path.name != ".lock"}
    assert kinds == {".json", ".safetensors", ".csv", ".html"}


def test_what_is_not_a_run_is_refused(tmp_path, wave):
    for path, message in [
        (tmp_path, "not a run folder"),
        (wave, "not a run"),
        (tmp_path / "x", "does not exist"),
    ]:
        with pytest.raises(bt.InputError, match=message):
            bt.load(path)
