import numpy as np
import pytest
from scipy import fft

from backthrough.stats import Company, mean_score, score_losses, time_blocks


@pytest.mark.parametrize(("steps", "span", "cosines"), [(50, 1, 7), (1000, 1, 8), (80, 12, 6), (37, 12, 3)])
def test_the_variance_is_the_mean_square_of_the_slowest_cosines(steps, span, cosines):
    losses = np.random.default_rng(0).normal(size=(3, steps))
    blocks = time_blocks(np.tile(np.arange(steps), 3), span)
    estimate = mean_score([score_losses(losses.ravel(), blocks)])
    slowest = fft.dct(losses.mean(axis=0), norm="ortho")[1 : cosines + 1]
    assert estimate.freedom == pytest.approx(cosines)
    assert estimate.error == pytest.approx(blocks.widening * np.sqrt(np.mean(slowest**2) / steps))


def test_the_widening_makes_up_for_what_overlap_hides():
    steps, span = 60, 12
    blocks, shocks = time_blocks(np.arange(steps), span), np.arange(steps + span - 1)
    # A loss is the sum of the next `span` shocks. Variances add over the shocks, so each is given alone.
    alone = [
        mean_score([score_losses(np.convolve(shocks == at, np.ones(span), "valid"), blocks)]) for at in shocks
    ]
    estimated, true = sum(each.error**2 for each in alone), sum(each.value**2 for each in alone)
    assert estimated / true == pytest.approx((1 + 8 / 5**2) ** 2)


@pytest.mark.parametrize(
    "steps",
    [np.arange(36), np.append(np.tile(np.arange(12), 100), np.arange(12, 200))],
    ids=["short", "crowded"],
)
def test_under_four_horizons_there_is_no_test(steps):
    losses = np.random.default_rng(0).normal(size=len(steps))
    assert np.isnan(mean_score([score_losses(losses, time_blocks(steps, 12))]).error)


@pytest.mark.parametrize(
    ("correlation", "opposed", "worth"), [(0, False, 40), (0.1, False, 40 / 4.9), (1, False, 1), (1, True, 1)]
)
def test_series_are_worth_what_their_correlation_leaves(correlation, opposed, worth):
    shocks = np.random.default_rng(0).normal(size=(41, 400))
    changes = (1 - correlation) ** 0.5 * shocks[1:] + correlation**0.5 * shocks[0]
    changes[::2] *= -1 if opposed else 1
    series, steps = np.indices(changes.shape).reshape(2, -1)
    assert Company.of(changes.ravel(), steps, series, 4).worth == pytest.approx(worth, rel=0.3)
