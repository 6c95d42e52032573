"""Simulated comparisons whose truth is known. Run this file for the table in docs/statistics.md,
and with `tuned` for that in docs/tuning.md.
"""

import sys
import tempfile
from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter

from backthrough.cli import main
from backthrough.compare.search.halving import entrants, plan_rounds, winner
from backthrough.runs import FitKey, RunFolder
from backthrough.runs.search import TrialRecord
from backthrough.stats import Contender, Metric, judge, score_losses, score_totals

pytestmark = pytest.mark.slow

CASES = 400
MAE = Metric("mae", "MAE")
BLOCKS = np.arange(CASES) // 20
# The standard deviation of a fit's score that is due to its seed, and to the draw of test cases.
NOISE = {"seeds dominate": (1.0, 0.1), "both": (0.7, 0.7), "cases dominate": (0.1, 1.0)}


def drifting(rng, memory=0.6):
    """Autocorrelated noise whose mean has a standard deviation of about one."""
    return lfilter([1 - memory], [1, -memory], rng.normal(size=CASES)) * np.sqrt(CASES)


def forecaster(rng, name, noise, *, shift=0.0, seeds=3, folds=1):
    seed_noise, case_noise = NOISE[noise]
    luck = seed_noise * rng.normal(size=(folds, seeds))
    scores = []
    for fold in range(folds):
        cases = case_noise * drifting(rng)
        scores += [score_losses(shift + cases + each, BLOCKS, fold=fold) for each in luck[fold]]
    # A lucky seed is lucky on validation data too.
    return Contender(name=name, kind="cell", validation=shift + luck.mean(), scores=scores)


def forecasts(rng, noise, *, cells=2, planted=0.0, **design):
    shifts = [-planted] + [0.0] * (cells - 1)
    models = [forecaster(rng, f"cell{at}", noise, shift=shift, **design) for at, shift in enumerate(shifts)]
    return judge(models, MAE)


def codings(rng, *, planted=0.0):
    """Macro-F1 over three categories, from 40 writers whom each cell reads more or less well."""
    writers = rng.integers(40, size=CASES)
    truth = rng.random((CASES, 3)) < [0.1, 0.2, 0.4]
    models = []
    for name, slips in [("cell0", 0.2 - planted), ("cell1", 0.2)]:
        by_writer = slips + 0.08 * rng.normal(size=40)[writers, None]
        scores = []
        for luck in 0.01 * rng.normal(size=3):
            guess = truth ^ (rng.random(truth.shape) < by_writer + luck)
            counts = np.stack([2 * (truth & guess), truth.astype(int) + guess], axis=1)
            scores.append(score_totals(counts, lambda total: (total[0] / total[1]).sum() / 3, writers))
        models.append(Contender(name=name, kind="cell", validation=rng.random(), scores=scores))
    return judge(models, Metric("macro_f1", "macro-F1", higher_is_better=True))


def claims(trial, trials, *, winner=None, seed=0):
    """The share of trials whose verdict claims any difference, or one in favour of `winner`."""
    rng = np.random.default_rng(seed)
    winners = [{each.winner for each in trial(rng).comparisons} - {None} for _ in range(trials)]
    return np.mean([winner in found if winner else bool(found) for found in winners])


DESIGNS = {
    "two cells": {},
    "five cells": {"cells": 5},
    "two seeds": {"seeds": 2},
    "five folds of one seed": {"seeds": 1, "folds": 5},
}


@pytest.mark.parametrize("noise", NOISE)
def test_two_copies_of_a_cell_seldom_differ(noise):
    assert claims(lambda rng: forecasts(rng, noise), 300) <= 0.10


@pytest.mark.parametrize("design", ["five cells", "five folds of one seed"])
def test_nor_do_many_copies_or_folds(design):
    assert claims(lambda rng: forecasts(rng, "seeds dominate", **DESIGNS[design]), 150) <= 0.10


@pytest.mark.parametrize("noise", NOISE)
def test_a_planted_difference_is_found(noise):
    assert claims(lambda rng: forecasts(rng, noise, planted=5), 50, winner="cell0") >= 0.8


def test_the_same_holds_for_macro_f1_by_group():
    assert claims(codings, 150) <= 0.10
    assert claims(lambda rng: codings(rng, planted=0.12), 30, winner="cell0") >= 0.8


def search(rng, worth, short_bias, seed_noise):
    """Return the winner's number. A short trial is noisier, and is misled in the same way for every cell."""
    rounds, records = plan_rounds(len(worth)), []
    for index, (_, share) in enumerate(rounds):
        scores = worth + (1 - share) * short_bias + seed_noise / share**0.5 * rng.normal(size=len(worth))
        common = {"cell": "", "fold": 0, "round": index, "values": {}, "loss": 0, "updates": 0, "seconds": 0}
        records += [
            TrialRecord(number=number, score=scores[number], **common)
            for number in entrants(rounds, index, records, MAE)
        ]
    return winner(rounds, records, MAE).number


def tuned(rng, noise, spread, *, planted=0.0, allowed_for=True):
    """The settings' true scores differ by `spread` times the seeds' noise. Each search has its own luck."""
    seed_noise = NOISE[noise][0]
    worth, short_bias = spread * seed_noise * rng.normal(size=(2, 20))
    models = []
    for at in range(2):
        shift = worth[search(rng, worth, short_bias, seed_noise)] - planted * (at == 0)
        models.append(replace(forecaster(rng, f"cell{at}", noise, shift=shift), searched=allowed_for))
    return judge(models, MAE)


def test_the_luck_of_a_search_is_not_taken_for_a_difference():
    assert claims(lambda rng: tuned(rng, "seeds dominate", 3), 150) <= 0.07
    assert claims(lambda rng: tuned(rng, "seeds dominate", 3, allowed_for=False), 150) > 0.10


def test_a_planted_difference_is_still_found():
    assert claims(lambda rng: tuned(rng, "both", 3, planted=8), 25, winner="cell0") >= 0.8


def refits(seeds=30):
    """A trial that deals six real fits of one GRU on the demo's data into two cells of three."""
    with tempfile.TemporaryDirectory() as out:
        main(["demo", "--cells=gru", f"--seeds={seeds}", "--epochs=2", "--lookback=12h", f"--out={out}"])
        outcomes = [RunFolder(out).read_fit(FitKey("gru", 0, seed))[0].outcome for seed in range(seeds)]

    def cell(name, chosen):
        validation = np.mean([outcomes[at].validation["mae"] for at in chosen])
        return Contender(
            name=name, kind="cell", validation=validation, scores=[outcomes[at].score for at in chosen]
        )

    return lambda rng: judge([*map(cell, "ab", rng.choice(seeds, (2, 3), replace=False))], MAE)


def print_tuned():
    def row(label, spread, trials=1500, winner=None, **design):
        rates = [
            claims(lambda rng, n=n: tuned(rng, n, spread, **design), trials, winner=winner, seed=1)
            for n in NOISE
        ]
        print(f"| {label} |", " | ".join(f"{rate:.1%}" for rate in rates), "|", flush=True)

    for spread in (10, 1, 100):
        row(f"spread {spread}", spread)
    row("no allowance", 10, 300, allowed_for=False)
    for size in (5, 8):
        row(f"planted {size}", 10, 200, "cell0", planted=size)


if __name__ == "__main__" and sys.argv[1:] == ["tuned"]:
    print_tuned()
elif __name__ == "__main__":
    print(f"real fits: {claims(refits(), 2000):.1%}")
    for label, design in DESIGNS.items():
        rates = [claims(lambda rng, n=n, d=design: forecasts(rng, n, **d), 2000) for n in NOISE]
        print(f"| {label} |", " | ".join(f"{rate:.1%}" for rate in rates), "|")
    for size in (3, 5):
        rates = [
            claims(lambda rng, n=n, s=size: forecasts(rng, n, planted=s), 500, winner="cell0") for n in NOISE
        ]
        print(f"| planted {size} |", " | ".join(f"{rate:.0%}" for rate in rates), "|")
    print(f"macro-F1: {claims(codings, 2000):.1%}")
