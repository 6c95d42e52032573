import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from backthrough.tasks.shared.blending import choose_shares, cross_fit


def test_shares_go_by_inverse_variance_and_a_poor_model_gets_none():
    residuals = np.random.default_rng(0).normal(size=(3, 4000, 2)) * np.array([1, 2**0.5, 30])[:, None, None]
    np.testing.assert_allclose(
        choose_shares(residuals, np.arange(4000) // 100, np.square), [2 / 3, 1 / 3, 0], atol=0.04
    )


def test_cross_fitting_leaves_out_quarters_of_the_blocks_as_scikit_learn_does():
    rng = np.random.default_rng(0)
    x, y, blocks = rng.normal(size=(80, 3)), rng.normal(size=80), rng.permutation(80) % 8
    model, outputs = cross_fit(
        lambda cases: LinearRegression().fit(x[cases], y[cases]),
        lambda model, cases: model.predict(x[cases]),
        blocks,
    )
    expected = cross_val_predict(LinearRegression(), x, y, cv=PredefinedSplit(blocks // 2))
    np.testing.assert_allclose(outputs, expected)
    np.testing.assert_allclose(model.coef_, LinearRegression().fit(x, y).coef_)


@pytest.mark.parametrize("blocks", [list("aaaaaa"), list("ab"), list("abcabc")])
def test_no_case_gets_weights_that_saw_it_however_few_the_blocks(blocks):
    _, seen = cross_fit(lambda cases: cases, lambda saw, cases: np.isin(cases, saw).astype(float), blocks)
    assert seen.tolist() == [0] * len(blocks)


def test_shares_of_probabilities_recover_the_mixture_that_drew_the_classes():
    rng = np.random.default_rng(0)
    members = rng.random((2, 20_000))
    drawn = rng.random(20_000) < [0.75, 0.25] @ members
    shares = choose_shares(np.where(drawn, members, 1 - members), np.arange(20_000), lambda p: -np.log(p))
    np.testing.assert_allclose(shares, [0.75, 0.25], atol=0.04)
