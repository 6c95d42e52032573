import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.multitest import multipletests

from backthrough.stats import Estimate, Score, difference, holm, holm_intervals, mean_score, score_losses


def steady(value, fold=0):
    """A fit whose score is the same on every block."""
    return Score(value, [value] * 20, fold)


def test_without_seed_noise_it_is_the_paired_t_test():
    first, second = np.random.default_rng(0).normal(size=(2, 12))
    expected = stats.ttest_rel(first, second)
    estimate = difference([score_losses(first)], [score_losses(second)])
    assert estimate.p == pytest.approx(expected.pvalue)
    assert estimate.interval() == pytest.approx(tuple(expected.confidence_interval()))


def test_without_block_noise_it_is_welchs_test():
    first, second = [1.0, 1.2, 1.7], [2.0, 2.1, 2.15, 2.4]
    expected = stats.ttest_ind(first, second, equal_var=False)
    estimate = difference([steady(value) for value in first], [steady(value) for value in second])
    assert estimate.freedom == pytest.approx(expected.df)
    assert estimate.p == pytest.approx(expected.pvalue)


def test_the_variances_of_seeds_and_blocks_add():
    # Blocks: variance 10/3 over 4 with 3 degrees of freedom. Seeds: 1 over 3 with 2.
    losses = np.repeat([0.0, 1, 3, 4], 2)
    estimate = difference(
        [score_losses(losses + shift, losses) for shift in (-1, 0, 1)], [score_losses(0 * losses, losses)]
    )
    assert estimate.value == pytest.approx(2)
    assert estimate.error**2 == pytest.approx(5 / 6 + 1 / 3)
    assert estimate.freedom == pytest.approx((7 / 6) ** 2 / ((5 / 6) ** 2 / 3 + (1 / 3) ** 2 / 2))


def test_with_one_seed_a_fold_the_folds_are_paired():
    first, second = np.random.default_rng(1).normal(size=(2, 10))
    scores = [[steady(value, fold) for fold, value in enumerate(model)] for model in (first, second)]
    assert difference(*scores).p == pytest.approx(stats.ttest_rel(first, second).pvalue)


def test_a_model_does_not_beat_its_own_rounded_copy():
    losses = np.resize([0.1, 0.2, 0.3], 100)
    assert difference([score_losses(losses)], [score_losses(losses.astype(np.float32))]).p == 1


def test_only_the_folds_that_both_have_are_compared():
    first = [steady(1, 0), steady(100, 1), steady(3, 2)]
    second = [steady(0, 0), steady(np.nan, 1), steady(1, 2)]
    assert difference(first, second).value == 1.5


def test_folds_weigh_the_same_whatever_their_number_of_seeds():
    assert mean_score([steady(1, 0), steady(3, 0), steady(10, 1)]).value == 6


def test_equal_models_do_not_differ():
    scores = [score_losses([1, 2, 4] * 2)]
    assert difference(scores, scores).p == 1


@pytest.mark.parametrize("gains", [[1, 1, 1], [0.69, 0.7, 0.71, 0.7, 0.7]])
def test_five_cases_allow_no_test(gains):
    assert np.isnan(difference([score_losses(gains)], [score_losses(np.zeros(len(gains)))]).p)


@pytest.mark.parametrize(
    ("wins", "ties", "losses", "size"), [(6, 0, 0, 1), (4, 16, 0, 1), (7, 2, 1, 1), (3, 0, 0, 10)]
)
def test_equal_differences_get_the_sign_test(wins, ties, losses, size):
    gains = np.repeat([1, 0, -1], np.multiply([wins, ties, losses], size))
    blocks = np.arange(len(gains)) // size
    estimate = difference([score_losses(gains, blocks)], [score_losses(0 * gains, blocks)])
    assert estimate.p == pytest.approx(stats.binomtest(wins, wins + losses).pvalue)


def test_folds_do_not_stand_in_for_cases_that_allow_no_test():
    first, second = (
        [Score(value, [np.nan], fold) for fold, value in enumerate(each)] for each in ([1, 2, 4], [0] * 3)
    )
    assert np.isnan(difference(first, second).p)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
def test_holm_equals_its_definition(p):
    expected = [min(1, max(q * sum(r >= q for r in p) for q in p if q <= each)) for each in p]
    assert holm(p) == pytest.approx(expected)


def test_holm_equals_statsmodels_on_what_was_tested():
    adjusted = holm([0.01, np.nan, 0.04, 0.03])
    assert adjusted[[0, 2, 3]] == pytest.approx(multipletests([0.01, 0.04, 0.03], method="holm")[1])
    assert np.isnan(adjusted[1])


@given(st.lists(st.tuples(st.floats(-5, 5), st.floats(2, 30)), min_size=1, max_size=6))
def test_an_interval_excludes_zero_just_when_holm_rejects(tests):
    estimates = [Estimate(value, 1, freedom) for value, freedom in tests]
    excluded = [low > 0 or high < 0 for low, high in holm_intervals(estimates)]
    assert excluded == list(holm([estimate.p for estimate in estimates]) < 0.05)
