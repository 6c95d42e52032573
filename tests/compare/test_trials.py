import json

import pytest
from samples import OPTIONS, QUICK, compare_sample, kind_of, sample, task_of

import backthrough as bt
from backthrough.compare.fitter import Fitter
from backthrough.compare.request import read_request
from backthrough.runs import FitKey, RunFolder
from backthrough.tasks import task_class

KEY = FitKey("gru", 0, 0)
CHANGES = {"learning_rate": 0.03, "dropout": 0.4, "weight_decay": 0.5, "hidden": 5}


def fitter_for(task, **options):
    request = read_request(task_of(task), None, QUICK | OPTIONS[task] | options)
    return Fitter(
        task_class(task_of(task))(sample(task), request.settings),
        request.cells,
        "cpu",
        {"gru": request.settings.hidden},
    )


def test_a_candidate_is_the_fit_that_its_flags_give_and_is_never_tested(sample_run, monkeypatch):
    task = kind_of(sample_run)
    changes = CHANGES | ({} if task == "trees" else {"init": "orthogonal"})
    by_flags, fitter = fitter_for(task, **changes).fit(KEY, 1)[0], fitter_for(task)
    with monkeypatch.context() as patch:
        patch.setattr(type(fitter.fold(0)), "score_test", lambda *_: pytest.fail("a candidate was tested"))
        candidate, weights = fitter.run(fitter.trial(KEY, 1).candidate(**changes), 1)
    assert candidate.outcome.validation == by_flags.outcome.validation
    assert candidate.settings == by_flags.settings and changes.items() <= candidate.settings.items()
    assert not (candidate.outcome.test or candidate.outcome.score or candidate.flow or weights)
    # The candidate leaves the fold as it was.
    assert fitter.fit(KEY, 1)[0].outcome.test == RunFolder(sample_run.path).read_fit(KEY)[0].outcome.test


def test_the_folder_holds_the_values_that_were_used(sample_run):
    task, stored = kind_of(sample_run), json.loads((sample_run.path / "settings.json").read_text())
    used = {
        "series": {"batch_size": 16, "patience": 5, "dropout": 0.1},
        "text": {"batch_size": 8, "patience": 5, "dropout": 0.15},
        "trees": {"batch_size": 32, "patience": 1, "dropout": 0.1},
        "events": {"batch_size": 8, "patience": 15, "dropout": 0.2},
        "logs": {"batch_size": 8, "patience": 15, "dropout": 0.2},
        "sequences": {"batch_size": 4, "patience": 1, "dropout": 0.3},
    }[task]
    fit = RunFolder(sample_run.path).read_fit(KEY)[0]
    for values in (stored["settings"], sample_run.settings, fit.settings):
        assert {name: values[name] for name in used} == used
    assert stored["given"]["batch_size"] is None


def test_a_network_is_rebuilt_with_its_own_settings_and_not_the_runs(tmp_path):
    run, fitter = compare_sample("events", tmp_path, cells="gru"), fitter_for("events", layers=2)
    RunFolder(run.path).write_fit(*fitter.fit(KEY, 1))
    assert bt.load(run.path).network(refit=False).recurrent.num_layers == 2
