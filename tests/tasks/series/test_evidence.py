"""What a test period can show. `benchmarks/series_false_claims.py` simulates a whole grid."""

import numpy as np
import pandas as pd
import pytest

from backthrough.stats import Contender, Metric, judge, mean_score, score_losses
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


def test_the_blend_is_validated_and_calibrated_on_rows_that_its_shares_never_saw(task_of):
    fold = task_of(panel_of(200), id="id", lookback=7, lead=1).fold(0)
    members = [
        Fit(name=name, kind="baseline", fold=0, seed=None, outcome=fold.baseline(name))
        for name in ("persistence", "ets", "ridge", "boosted")
    ]
    blend, by_name = fold.blend(members), {fit.name: fit.outcome.arrays["validation"] for fit in members}
    mean = sum(
        share * by_name[name] for share, (name, _) in zip(blend.fitted["shares"], blend.members, strict=True)
    )
    in_sample = fold.validation.value(mean + fold.windows.panel.truth[fold.validation.origins, None])
    assert blend.validation["mae"] > 1.001 * in_sample
