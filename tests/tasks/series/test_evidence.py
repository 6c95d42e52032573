"""What a test period can show. `benchmarks/series_false_claims.py` simulates a whole grid."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from backthrough.stats import Contender, Metric, difference, judge, mean_score, score_losses
from backthrough.tasks import Fit
from backthrough.tasks.series.evidence import blocks_of


def walks(rng, steps, series=1, correlation=0.0):
    shocks = rng.normal(size=(series + 1, steps))
    return ((1 - correlation) ** 0.5 * shocks[1:] + correlation**0.5 * shocks[0]).cumsum(axis=1).ravel()


def panel_of(steps, series=1, correlation=0.0):
    y = walks(np.random.default_rng(0), steps, series, correlation)
    return pd.DataFrame({"id": np.arange(len(y)) // steps, "y": y})


def claims(task, steps, series, correlation, *, trials, drifts=(0.1, -0.1)):
    """Give the share of new walks on which the verdict tells apart forecasters that expect these drifts."""
    rng, panel, lead, found = np.random.default_rng(1), task.panel, task.layout.leads[-1], 0
    for _ in range(trials):
        y = panel.truth[:, 0] = walks(rng, steps, series, correlation)
        scores = [], []
        for fold, split in enumerate(task.splits):
            origins = split.parts.test
            blocks = blocks_of(panel, task.layout, origins, split.cuts.end, task.folds)
            moves = y[np.minimum(origins + lead, split.cuts.end[panel.series_of[origins]] - 1)] - y[origins]
            for own, drift in zip(scores, drifts, strict=True):
                own.append(score_losses(np.abs(moves - drift * lead), blocks, fold=fold))
        pair = [
            Contender(name=kind, kind=kind, validation=1, scores=own)
            for kind, own in zip(("cell", "baseline"), scores, strict=True)
        ]
        found += any(each.winner for each in judge(pair, Metric("mae", "MAE")).comparisons)
    return found / trials


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((144, 1, 0), {"horizon": 12}),
        ((730, 1, 0), {"horizon": 28}),
        ((144, 30, 0), {"horizon": 12}),
        ((144, 30, 0.1), {"horizon": 12}),
        ((144, 30, 0.9), {"horizon": 12}),
        ((144, 1, 0), {"horizon": 12, "folds": 5}),
        ((144, 1, 0), {"horizon": 12, "folds": 8}),
        ((144, 1, 0), {"lead": 12, "folds": 8}),
        ((730, 1, 0), {"lead": 12, "folds": 2}),
    ],
)
def test_equal_forecasters_seldom_differ(task_of, shape, options):
    task = task_of(panel_of(*shape), id="id", lookback=4, **options)
    assert claims(task, *shape, trials=1000) <= 0.07


@pytest.mark.parametrize(("correlation", "found"), [(0, 1), (1, 0)])
def test_many_series_make_up_for_a_short_test_only_if_they_move_apart(task_of, correlation, found):
    task = task_of(panel_of(60, 100, correlation), id="id", lookback=4, horizon=8)
    assert claims(task, 60, 100, correlation, trials=10, drifts=(0, 0.6)) == found


@pytest.mark.parametrize(
    ("shape", "options", "test_from"),
    [
        ((144,), {"horizon": 12}, 93),
        ((365,), {"horizon": 7}, 292),
        ((144,), {"horizon": 1}, 122),
        ((144,), {"horizon": 28}, 122),  # Even 35% of the rows would allow no test.
        ((144,), {"horizon": 12, "lookback": 48}, 122),  # Training would lose over half of its windows.
        ((144,), {"horizon": 12, "season": 40}, 122),  # It would no longer hold two seasons.
        ((144, 100, 0), {"horizon": 12}, 122),
        ((144, 100, 0.5), {"horizon": 12}, 93),
    ],
)
def test_the_test_starts_early_where_that_gives_it_horizons(task_of, shape, options, test_from):
    task = task_of(panel_of(*shape), id="id", **{"lookback": 12} | options)
    assert task.cuts.test[0] == test_from
    assert any("starts early" in note for note in task.notes) == (test_from < int(0.85 * shape[0]))


def test_one_shock_that_all_series_share_is_no_evidence(task_of):
    task, rng, found = (
        task_of(panel_of(144, 100), id="id", lookback=4, horizon=12),
        np.random.default_rng(1),
        0,
    )
    origins, ends = task.splits[0].parts.test, task.cuts.end
    for at in range(124, 144):
        y = task.panel.truth[:, 0] = walks(rng, 144, 100) + np.tile(2 * (np.arange(144) >= at), 100)
        blocks, moves = blocks_of(task.panel, task.layout, origins, ends), y[origins + 12] - y[origins]
        found += difference(*([score_losses(np.abs(moves - each), blocks)] for each in (1, -1))).p < 0.05
    assert found <= 1


def test_a_lead_that_lasts_for_one_fold_is_no_evidence_however_many_the_seeds(task_of):
    task, rng = task_of(panel_of(2000), id="id", lookback=4, lead=1, folds=3), np.random.default_rng(0)
    scores = []
    for fold, (split, lead) in enumerate(zip(task.splits, (1.5, -0.4, 0.1), strict=True)):
        blocks = blocks_of(task.panel, task.layout, split.parts.test, split.cuts.end, 3)
        scores += 3 * [score_losses(lead + 0.1 * rng.normal(size=len(blocks.index)), blocks, fold=fold)]
    means = [score.value for score in scores[::3]]
    assert mean_score(scores).error == pytest.approx(np.std(means, ddof=1) / 3**0.5)


@pytest.mark.parametrize("folds", [1, 2, 5])
def test_folds_that_leave_no_test_are_told_before_any_training(task_of, folds):
    notes = task_of(panel_of(2000), id="id", lookback=4, horizon=24, folds=folds).notes
    assert any("fewer --folds" in note for note in notes) == (folds == 5)


def test_one_long_series_is_not_scored_in_place_of_many_short_ones(task_of):
    frame = pd.concat([panel_of(60, 20), panel_of(400).assign(id=20)])
    task = task_of(frame, id="id", lookback=4, horizon=12)
    for origins in task.splits[0].parts.validation, task.splits[0].parts.test:
        assert len(np.unique(task.panel.series_of[origins])) == 21


def test_a_series_that_ends_before_the_test_period_is_named(task_of):
    frame = panel_of(100, 3).assign(day=np.tile(pd.date_range("2001", periods=100), 3))[:-40]
    notes = task_of(frame, id="id", lookback=4, lead=1).notes
    assert any("leave out 1 series with no test window" in note for note in notes)


def test_a_steady_gap_between_series_of_different_years_is_no_noise(task_of):
    days = pd.Timestamp("2001") + pd.to_timedelta(np.arange(900), "D")
    fold = task_of(panel_of(300, 3).assign(day=days), id="id", lead=1).fold(0)
    gains = np.random.default_rng(0).normal(size=len(fold.test.origins))
    level, apart = (
        mean_score([score_losses(each, fold.blocks)]) for each in (gains, gains + fold.test.series)
    )
    assert apart.error == pytest.approx(level.error)


def test_rows_that_a_longer_test_holds_out_choose_no_column(task_of):
    frame = panel_of(144).assign(late=np.maximum(np.arange(144) - 95, 0))
    assert "late" in task_of(frame, id="id", lookback=12, horizon=1).panel.recipe.columns
    assert "late" not in task_of(frame, id="id", lookback=12, horizon=12).panel.recipe.columns


@pytest.mark.parametrize(("rows", "share"), [(60, (1 - 1 / 1.1**4 / (1 + 1 / 1.1**4) * 50 / 59)), (6000, 1)])
def test_with_little_validation_data_a_close_rival_keeps_a_share(task_of, rows, share):
    fold = task_of(pd.DataFrame({"y": np.arange(rows) % 7.0}), lookback=4, lead=1).fold(0)
    fitted = fold.baseline("ridge")
    members = []
    for name, miss in (
        ("ridge", 1),
        ("boosted", 1.1),
    ):  # Their errors never cancel, so a search keeps only the first.
        parts = {"validation": fold.validation, "test": fold.test}
        arrays = {
            part: each.truth + miss - fold.windows.panel.truth[each.origins, None]
            for part, each in parts.items()
        }
        members.append(
            Fit(name=name, kind="baseline", fold=0, seed=None, outcome=replace(fitted, arrays=arrays))
        )
    assert fold.blend(members, None).fitted["shares"][0] == pytest.approx(share)


def test_the_blend_is_validated_and_calibrated_on_rows_that_its_shares_never_saw(task_of):
    fold = task_of(panel_of(200), id="id", lookback=7, lead=1).fold(0)
    members = [
        Fit(name=name, kind="baseline", fold=0, seed=None, outcome=fold.baseline(name))
        for name in ("persistence", "ets", "ridge", "boosted")
    ]
    blend, by_name = (
        fold.blend(members, None),
        {fit.name: fit.outcome.arrays["validation"] for fit in members},
    )
    mean = sum(
        share * by_name[name] for share, (name, _) in zip(blend.fitted["shares"], blend.members, strict=True)
    )
    in_sample = fold.validation.value(mean + fold.windows.panel.truth[fold.validation.origins, None])
    assert blend.validation["mae"] > 1.001 * in_sample
