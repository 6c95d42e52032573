"""Scrambling finds what a known function uses, and the sentences say that and no more."""

import re

import numpy as np
import pytest
from scipy.signal import lfilter

from backthrough import uses
from backthrough.stats import Blocks
from backthrough.uses import Sample, Scramble

STEPS = 40


def use_of(model, seed=0, cases=300, noise=0.5, truth=None, twin=False, **fields):
    """Measure a function of (B, T, 3) values, against a truth that is by default its own answer and noise."""
    rng = np.random.default_rng(seed)
    own = rng.standard_normal((cases, STEPS, 3))
    if twin:
        own[..., 2] = own[..., 1] + 0.1 * own[..., 2]
    donor = own[uses.donors_among(np.zeros(cases))]
    wanted = (truth or model)(own) + noise * rng.standard_normal(cases)
    sample = Sample(
        errors=lambda scramble: (model(scramble.applied(own, donor)) - wanted) ** 2,
        error_name="RMSE",
        squared=True,
        blocks=Blocks.of(np.arange(cases)),
        inputs={"a": [0], "b": [1], "c": [2]},
        gaps=(own - donor)[:, -1],
        length=STEPS,
        **fields,
    )
    return uses.measure("model", sample)


def delayed(lag):
    return lambda x: x[:, -1 - lag, 1]


@pytest.mark.parametrize("lag", [0, 1, 9, 10, 19, 20, 29, 30, STEPS - 1])
def test_a_planted_input_and_lag_are_named_on_either_side_of_a_measured_point(lag):
    use = use_of(delayed(lag))
    assert (use.named, use.lag or 0, use.history.reach) == (["b"], lag, lag + 1)
    # The squared error goes from 0.25 to 0.25 + 2, so the RMSE triples.
    assert use.inputs["b"].low < 2 < use.inputs["b"].high


def test_noise_that_a_model_reads_is_seldom_named():
    def overfitted(x):
        return x[:, -1, 1] + 0.3 * x[:, -1, 0] + 0.3 * x[:, 0, 2]

    found = [use_of(overfitted, seed, cases=100, truth=delayed(0)) for seed in range(60)]
    assert sum(use.named != ["b"] for use in found) <= 5 and sum(use.history.reach > 1 for use in found) <= 5


def test_a_window_that_is_scaled_by_its_own_history_is_not_said_to_need_it():
    def scaled(x):
        return x[:, -6, 1] * np.abs(np.diff(x[..., 1])).mean(1) / 1.128

    assert use_of(scaled, truth=delayed(5)).history.reach == 6


@pytest.mark.parametrize("memory", [0, 0.9, 1])
def test_scrambled_history_moves_as_the_real_one_does_where_they_meet(memory):
    own, donor = lfilter(
        [1], [1, -memory], np.random.default_rng(0).standard_normal((2, 2000, 200, 1)), axis=2
    )
    found = Scramble(None, 10).applied(own, donor)
    assert (found[:, -10:] == own[:, -10:]).all()
    assert np.diff(found[:, -11:-9, 0]).std() == pytest.approx(np.diff(own[:, -11:-9, 0]).std(), rel=0.07)
    assert abs(np.corrcoef(*(np.diff(each[:, -20:-18, 0]).ravel() for each in (found, own)))[0, 1]) < 0.1


def test_an_exact_model_has_a_finite_rise_and_a_constant_one_none():
    assert np.isfinite(use_of(delayed(3), noise=0).inputs["b"]).all()
    assert uses.findings(use_of(lambda x: np.zeros(len(x)), noise=0)) == [
        "model was not shown to depend on any one input.",
        "For model, history beyond 1 step adds nothing.",
    ]


def test_too_few_cases_support_no_claim_and_no_advice():
    use = use_of(delayed(3), cases=4, lookbacks=range(1, STEPS + 1))
    assert uses.findings(use) == ["There is too little validation data to tell what model uses."]
    assert uses.window_advice(use) == (0, "")


def test_a_wide_interval_is_not_quoted_as_a_bound():
    use = use_of(lambda x: x[:, -1, 1] + x[:, 0, 0], cases=12, truth=delayed(0))
    assert uses.findings(use)[1] == "It takes more validation data to tell whether model looks beyond 1 step."


def test_the_sentences_give_the_tables_numbers_in_the_datas_time():
    use = use_of(delayed(11), twin=True, step=15, unit="min")
    inputs, history = uses.findings(use)
    table = uses.section(use, {}).figures[0].data.iloc[0]
    assert inputs == (
        "model relies on b, above all 165 min before the last step: with that scrambled, its validation RMSE "
        f"rises by {table['rise']:.0f}% (95% interval {table['low']:.0f}% to {table['high']:.0f}%). No other input "
        "was shown to help. As b moves with c, one might do for both."
    )
    assert history == "model looks back 180 min. History beyond 180 min adds nothing."


def test_a_small_use_of_old_history_does_not_hide_where_most_of_it_lies():
    use = use_of(lambda x: 4 * x[:, -3, 1] + 0.4 * x[:, -26, 0])
    assert uses.findings(use)[1].startswith(
        "model draws mostly on the last 3 steps, but looks back 26 steps."
    )


@pytest.mark.parametrize(
    ("lag", "least", "flags"),
    [(9, 1, ["--lookback 11h"]), (9, 24, ["--lookback 24h"]), (26, 1, []), (35, 1, ["--lookback 80h"])],
)
def test_the_advised_window_holds_what_is_used(lag, least, flags):
    use = use_of(delayed(lag), lookbacks=range(least, STEPS + 1), unit="h")
    assert re.findall("`(.*?)`", uses.window_advice(use)[1]) == flags


def test_a_donor_is_another_case_of_the_same_kind():
    kinds = np.array([2, 0, 2, 1, 0, 2])
    donors = uses.donors_among(kinds)
    assert (kinds[donors] == kinds).all() and np.flatnonzero(donors == np.arange(6)).tolist() == [3]
