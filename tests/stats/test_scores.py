import json
from dataclasses import asdict

import numpy as np
import pytest
from sklearn.metrics import f1_score

from backthrough.stats import Score, mean_score, score_cases, score_losses, score_totals
from backthrough.stats.scores import MOST_BLOCKS


def test_totals_give_macro_f1_with_each_group_left_out_as_scikit_learn_does():
    rng = np.random.default_rng(0)
    truth, guess = rng.random((2, 200, 4)) < 0.3
    groups = rng.choice(list("abcdef"), 200)
    counts = np.stack([2 * (truth & guess), truth.astype(int) + guess], axis=1)

    ours = score_totals(counts, lambda total: np.mean(total[0] / total[1]), groups)
    theirs = score_cases(lambda keep: f1_score(truth[keep], guess[keep], average="macro"), groups)

    assert ours.value == pytest.approx(f1_score(truth, guess, average="macro"))
    assert ours.without == pytest.approx(theirs.without)
    assert len(ours.without) == 6


def test_the_jackknife_of_a_mean_is_its_textbook_standard_error():
    losses = np.random.default_rng(0).exponential(size=50)
    estimate = mean_score([score_losses(losses)])
    assert estimate.error == pytest.approx(losses.std(ddof=1) / np.sqrt(50))
    assert estimate.freedom == pytest.approx(49)


def test_many_groups_are_dealt_into_few_blocks_and_none_is_split():
    groups = np.random.default_rng(0).integers(1000, size=5000)
    masks = []
    score_cases(lambda keep: masks.append(keep) or 0.0, groups)
    assert len(masks) == MOST_BLOCKS + 1
    assert all(set(groups[keep]).isdisjoint(groups[~keep]) for keep in masks)


def test_one_block_gives_a_score_and_no_error():
    estimate = mean_score([score_losses([1, 2] * 3, blocks=["a"] * 6)])
    assert estimate.value == 1.5
    assert np.isnan(estimate.error)


def test_a_score_survives_json():
    score = score_losses([1, 2, 4] * 2, fold=2)
    assert Score(**json.loads(json.dumps(asdict(score)))) == score
