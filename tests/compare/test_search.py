import itertools
import json
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pytest
from samples import KINDS, OPTIONS, QUICK, compare_sample, other_trees, sample

import backthrough as bt
from backthrough.compare import dispatch
from backthrough.compare.fitter import Fitter
from backthrough.compare.request import read_request
from backthrough.compare.search import Space, run_search
from backthrough.compare.search.effects import effects, expected_best, full_length_losses
from backthrough.compare.search.halving import entrants, plan_rounds, winner
from backthrough.compare.search.space import LABELS, draw_points
from backthrough.console import plain_console
from backthrough.figures import load_page
from backthrough.runs import FitKey, RunFolder
from backthrough.runs.files import read_document, write_document
from backthrough.runs.search import TrialRecord, read_trials, search_path
from backthrough.stats import Metric
from backthrough.stats.paired import difference
from backthrough.tasks import task_class

pytestmark = pytest.mark.slow

TUNED = {
    "tune": 5,
    "seeds": 2,
}
ONE_CELL = {"tune": 2, "cells": "gru"}
MAE = Metric("mae", "MAE")


def request(task="events", **options):
    return read_request(task, None, OPTIONS[task] | options)


def trials(run, cell="gru", fold=0):
    return [replace(each, seconds=0) for each in read_trials(search_path(RunFolder(run.path), cell, fold))]


def records(index, scores):
    common = {"cell": "gru", "fold": 0, "round": index, "values": {}, "updates": 1, "seconds": 0}
    return [TrialRecord(number=number, score=score, loss=score, **common) for number, score in scores.items()]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return compare_sample("events", tmp_path_factory.mktemp("tuned"), **TUNED)


@pytest.fixture
def unfinished(tuned, tmp_path):
    folder = shutil.copytree(tuned.path, tmp_path / "run")
    (folder / "results.json").unlink()
    return folder


def test_the_points_differ_and_start_with_the_defaults():
    few, many = (draw_points(list(LABELS), request(tune=count).settings) for count in (5, 40))
    defaults = {"learning_rate": 0.01, "dropout": 0.2, "weight_decay": 0.01, "hidden": 1, "init": "default"}
    assert many[0] == defaults and many[:5] == few and len({str(each) for each in many}) == 40
    assert len(draw_points(["hidden", "init"], request(tune=40).settings)) == 12


def test_an_option_that_was_given_stays_fixed_even_at_its_default(tmp_path):
    (config := tmp_path / "options.toml").write_text("weight-decay = 0.2")
    assert request(tune=5, learning_rate=0.01, weights=900, config=config).searched == ("dropout", "init")
    assert request().searched == ()
    with pytest.raises(bt.InputError, match="nothing to vary"):
        request("trees", tune=5, learning_rate=0.1, dropout=0, weight_decay=0, hidden=4)


def test_the_best_third_and_the_defaults_go_on():
    rounds = plan_rounds(20)
    assert rounds == [(20, 1 / 9), (7, 1 / 3), (3, 1)]
    assert all(sum(size * share for size, share in plan_rounds(n)) <= n for n in range(2, 501))
    first = records(0, {number: 20.0 - number for number in range(19)} | {19: None})
    assert entrants(rounds, 1, first, MAE) == [0, 13, 14, 15, 16, 17, 18]
    assert entrants(rounds, 1, first, replace(MAE, higher_is_better=True)) == [0, 1, 2, 3, 4, 5, 6]
    assert winner(rounds, first + records(2, {0: 5.0, 3: None, 4: 4.0}), MAE).number == 4
    assert winner(rounds, records(2, {3: None, 0: None}), MAE).number == 0


def test_every_cell_has_the_same_settings_in_its_own_units_and_schemes():
    asked = request(tune=12, cells="gru,rnn")
    preparation = task_class("events")(sample("events"), asked.settings).fold(0).preparation
    candidates = Space.of(asked.searched, preparation, asked.cells).candidates
    for gru, rnn in zip(*candidates.values(), strict=True):
        assert all(gru[name] == rnn[name] for name in ("learning_rate", "dropout", "weight_decay"))
        assert rnn["init"] == ("default" if gru["init"] == "default" else "orthogonal")
        ours, theirs = (
            preparation.count_weights(preparation.build(cell, values["hidden"]))
            for cell, values in zip(asked.cells.values(), (gru, rnn), strict=True)
        )
        assert ours == pytest.approx(theirs, rel=0.02)
    assert candidates["gru"][0]["hidden"] == 96 and len({each["hidden"] for each in candidates["gru"]}) == 3


def test_a_short_trial_has_its_share_of_the_updates(tuned):
    assert [(each.round, each.updates) for each in trials(tuned)] == [(0, 2)] * 5 + [(1, 6)] * 3


def test_the_printed_flags_repeat_the_winner_with_seeds_that_the_search_never_had(tuned, tmp_path):
    flags = tuned.results["search"]["flags"]["gru"]
    assert any(f"`{flags}`" in each for each in tuned.results["findings"])
    words = shlex.split(flags)
    options = {name[2:].replace("-", "_"): value for name, value in zip(words[::2], words[1::2], strict=True)}
    again = compare_sample("events", tmp_path, seeds=2, **options)
    assert again.results["models"]["gru"]["test"] == tuned.results["models"]["gru"]["test"]
    best = min(trials(tuned)[5:], key=lambda each: each.score)
    assert best.number != 0 and tuned.results["search"]["winners"]["gru"] == [best.values]
    for seed in (0, 1):
        assert (
            RunFolder(tuned.path).read_fit(FitKey("gru", 0, seed))[0].outcome.validation["nll"] != best.score
        )


@pytest.mark.parametrize("task", sorted({*KINDS} - {"events"}))
def test_every_task_fits_and_refits_each_folds_winner(task, tmp_path):
    run = compare_sample(task, tmp_path, **ONE_CELL, hidden=None if task == "trees" else 8)
    winners = run.results["search"]["winners"]["gru"]
    assert ("hidden" in winners[0]) == (task == "trees")
    for key in run.results["fits"] + run.results["refits"]:
        if key[0] == "gru":
            settings = RunFolder(run.path).read_fit(FitKey(*key))[0].settings
            assert winners[min(key[1], len(winners) - 1)].items() <= settings.items()
    assert len(run.predict(sample(task), model="gru"))


def test_a_regression_on_trees_is_tuned_on_each_fold(tmp_path):
    run = compare_sample("trees", tmp_path / "run", **ONE_CELL, **other_trees(tmp_path))
    assert len(run.results["search"]["winners"]["gru"]) >= 2
    assert run.predict(sample("trees"), model="gru")["prediction"].between(-1, 2).all()


def test_test_cases_have_no_say_in_the_search(tmp_path):
    pieces, asked, found = sample("events"), request(**QUICK | ONE_CELL), []
    for at, test in enumerate((pieces[26:], [[[70], [71], [72]]] * 9)):
        task = task_class("events")(
            {"train": pieces[:20], "valid": pieces[20:26], "test": test}, asked.settings
        )
        fitter, folder = Fitter(task, asked.cells, "cpu", {"gru": 8}), RunFolder(tmp_path / str(at))
        space = Space.of(asked.searched, fitter.fold(0).preparation, asked.cells)
        folder.path.mkdir()
        run_search(fitter, space, folder, asked.execution, plain_console(quiet=True))
        found.append(trials(folder))
    assert len(found[0]) == 2 and found[0] == found[1]


def test_a_search_resumes_and_makes_only_the_missing_trials(tuned, unfinished, numbers, monkeypatch):
    path, made, attempt = unfinished / "models/lstm.fold0.search.json", [], Fitter.attempt
    write_document(path, {"trials": read_document(path)["trials"][:4]})
    monkeypatch.setattr(Fitter, "attempt", lambda self, job, n: made.append(job) or attempt(self, job, n))
    with pytest.raises(bt.InputError, match="would now vary --learning-rate, --weight-decay"):
        compare_sample("events", unfinished, **TUNED, dropout=0.2)
    compare_sample("events", unfinished, **TUNED)
    assert [(job.key.name, job.round) for job in made] == [("lstm", 0)] + [("lstm", 1)] * 3
    assert numbers(unfinished) == numbers(tuned.path)


def test_workers_that_end_in_any_order_give_the_same_search(tuned, numbers, tmp_path, monkeypatch):
    def last_first(fitter, work, jobs, threads, here):
        parcel = dispatch._pack(fitter)
        return (dispatch._fit(parcel, job, threads) for job in reversed(work))

    monkeypatch.setattr(dispatch, "_in_processes", last_first)
    run = compare_sample("events", tmp_path, **TUNED, jobs=2)
    assert numbers(run.path) == numbers(tuned.path) and trials(run) == trials(tuned)


@pytest.mark.parametrize(
    ("at", "change", "message"),
    [
        (1, {"values": {"hidden": 10**9}}, "another search"),
        (1, {"number": 10**9}, "another search"),
        (1, {"number": 0}, "another search"),
        (1, {"round": 7}, "another search"),
        (1, {"cell": "../gru"}, "damaged"),
        (1, {"score": "good"}, "damaged"),
        (5, {"score": 0.0}, "other settings than its search now chooses"),
    ],
)
def test_a_stored_trial_is_not_trusted(unfinished, at, change, message):
    path = unfinished / "models/gru.fold0.search.json"
    stored = read_document(path)["trials"]
    stored[at] |= change
    write_document(path, {"trials": stored})
    with pytest.raises(bt.InputError, match=message):
        compare_sample("events", unfinished, **TUNED)


def test_the_verdict_allows_for_the_luck_of_the_search(tuned):
    gru, lstm = (
        [RunFolder(tuned.path).read_fit(FitKey(name, 0, seed))[0].outcome.score for seed in (0, 1)]
        for name in ("gru", "lstm")
    )
    (made,) = (
        each for each in tuned.results["comparisons"] if {each["first"], each["second"]} == {"gru", "lstm"}
    )
    plain, searched = (difference(gru, lstm, searched=searched) for searched in (False, True))
    seeds = sum(np.var([score.value for score in scores], ddof=1) for scores in (gru, lstm))
    assert searched.error**2 == pytest.approx(plain.error**2 + 1.5 * seeds)
    assert made["p"] >= searched.p - 1e-9 > plain.p


def test_the_report_shows_the_search(tuned):
    page = load_page(tuned.path)
    (section,) = (each for each in page.sections if each.title == "The search for settings")
    figures = {figure.name: figure.data for figure in section.figures}
    ends = figures["search-budget"].query("settings == 5").set_index("model")["score"]
    assert ends["gru"] == pytest.approx(min(each.score for each in trials(tuned)[5:]), rel=1e-5)
    assert len(figures["search-trials"]) == 16 and "too few trials" in section.items[0]
    assert "the same 5 settings" in page.methods
    assert json.loads((tuned.path / "settings.json").read_text())["searched"] == [
        n for n in LABELS if n != "hidden"
    ]


def test_the_expected_best_is_the_mean_over_all_draws():
    losses = np.random.default_rng(0).normal(size=7)
    means = [np.mean([*map(min, itertools.combinations(losses, count))]) for count in range(1, 8)]
    np.testing.assert_allclose(expected_best(losses), means)


def test_a_stopped_trial_gains_what_the_survivors_gained():
    made = records(0, {0: 9.0, 1: 8.0, 2: 7.0, 3: 12.0, 4: None}) + records(1, {0: 6.0, 1: 6.0, 2: 6.0})
    assert full_length_losses(made, plan_rounds(5), MAE).tolist() == [6, 6, 6, 10, 10]


def test_a_setting_matters_only_if_it_moves_the_score():
    points, rng = draw_points(list(LABELS), request(tune=20).settings), np.random.default_rng(0)
    bowl = np.log([each["learning_rate"] / 0.007 for each in points]) ** 2
    found = effects(points, bowl + 0.1 * rng.normal(size=(1, 20)))
    assert [name for name in found if found[name].p < 0.05] == ["learning_rate"]
    assert found["learning_rate"].share > 0.5
    alarms = [min(each.p for each in effects(points, rng.normal(size=(1, 20))).values()) for _ in range(100)]
    assert np.mean(np.less(alarms, 0.05)) <= 0.1
