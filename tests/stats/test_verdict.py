from dataclasses import replace

import numpy as np
import pytest

from backthrough.errors import InputError
from backthrough.stats import Contender, Metric, judge, score_losses

MAE = Metric("mae", "MAE", "°C")
WOBBLE = np.tile([-0.05, 0.05], 10)


def cell(name, level, *, validation=None, seeds=3, **options):
    shifts = [0, -0.01, 0.01][:seeds]
    return Contender(
        name=name,
        kind="cell",
        validation=level if validation is None else validation,
        scores=[score_losses(np.full(20, level + shift)) for shift in shifts],
        **{"weights": 4600, "epochs": 8} | options,
    )


def baseline(name, level, *, validation=None):
    validation = level if validation is None else validation
    return Contender(name=name, kind="baseline", validation=validation, scores=[score_losses(level + WOBBLE)])


def test_a_clear_winner():
    verdict = judge([cell("rnn", 2.0), cell("gru", 1.8), baseline("ridge", 2.1), baseline("mean", 5)], MAE)
    assert verdict.best == "gru"
    assert verdict.sentences[0] == "gru is the best model, with a test MAE of 1.800 °C."
    assert verdict.sentences[1].startswith(
        "It beats ridge, the strongest baseline at 2.100 °C, by 0.300 (95%"
    )
    assert verdict.sentences[2].startswith("gru beats rnn by 0.200 (95% interval 0.17")


def test_a_tie_names_the_cheapest():
    verdict = judge([cell("gru", 1.8), cell("lstm", 1.801, epochs=5), cell("rnn", 2.5, epochs=1)], MAE)
    assert verdict.best == "gru"
    assert "is the best" not in verdict.text
    assert verdict.sentences[-1] == (
        "There is no detectable difference between gru and lstm; "
        "lstm is the cheaper to train, with 4,600 weights for 5 epochs."
    )


def test_the_best_is_chosen_on_validation_data_and_a_reversal_is_told():
    verdict = judge([cell("gru", 2.0, validation=1), cell("lstm", 1.8, validation=2)], MAE)
    assert verdict.best == "gru"
    assert "though, lstm beats gru by 0.200" in verdict.text


@pytest.mark.parametrize(
    ("ridge", "opening", "best"),
    [
        (baseline("ridge", 1.5), "A simple baseline wins: ridge", "ridge"),
        (baseline("ridge", 1.5, validation=3), "A simple baseline wins: ridge", "gru"),
        (baseline("ridge", 1.799), "A simple baseline was not beaten: ridge", "ridge"),
        (
            baseline("ridge", 2.5, validation=1),
            "A simple baseline did best on validation data: ridge",
            "ridge",
        ),
    ],
)
def test_a_baseline_that_wins_comes_first(ridge, opening, best):
    verdict = judge([cell("gru", 1.8), ridge], MAE)
    assert verdict.text.startswith(opening)
    assert verdict.best == best


@pytest.mark.parametrize(
    "ridge", [baseline("ridge", 2.5), baseline("ridge", 1.5), baseline("ridge", 2.5, validation=1)]
)
@pytest.mark.parametrize("blends", [[], [replace(cell("blend", 1.7), kind="blend")]])
def test_a_lone_cell_is_never_called_the_best(ridge, blends):
    text = judge([cell("gru", 1.8), ridge, *blends], MAE).text
    assert "gru, the only cell compared" in text
    assert not any(words in text for words in ("best cell", "gru is the best", "Of the single cells"))


def test_one_seed_supports_no_claim_between_cells():
    verdict = judge([cell("gru", 1, seeds=1), cell("rnn", 9, seeds=1), baseline("ridge", 5)], MAE)
    assert [each.winner for each in verdict.comparisons] == [None, "gru"]
    assert "One seed on one split supports no claim between gru and rnn" in verdict.text
    assert "no detectable difference" not in verdict.text


def test_higher_can_be_better():
    accuracy = Metric("accuracy", "accuracy", higher_is_better=True)
    verdict = judge([cell("gru", 0.8), cell("rnn", 0.6), baseline("majority", 0.5)], accuracy)
    assert verdict.sentences[0] == "gru is the best model, with a test accuracy of 0.800."
    assert {each.winner for each in verdict.comparisons} == {"gru"}


def test_the_cells_are_still_compared_when_their_blend_leads():
    blend = replace(cell("blend", 1.5), kind="blend")
    verdict = judge([cell("rnn", 2.5), cell("lstm", 1.801), cell("gru", 1.8), blend], MAE)
    assert verdict.best == "blend"
    assert [sentence.partition(" (")[0].partition(";")[0] for sentence in verdict.sentences] == [
        "blend is the best model, with a test MAE of 1.500 °C.",
        "Of the single cells, gru did best on validation data, and scores 1.800 °C.",
        "blend beats gru by 0.300",
        "gru beats rnn by 0.700",
        "There is no detectable difference between gru and lstm",
    ]


def test_a_perfect_score_claims_no_certainty():
    accuracy = Metric("accuracy", "accuracy", higher_is_better=True)
    assert np.isnan(judge([cell("gru", 1.0, seeds=1)], accuracy).interval("gru")).all()


def test_an_interval_stays_within_what_a_score_can_be():
    accuracy = Metric("accuracy", "accuracy", higher_is_better=True)
    assert judge([cell("gru", 0.99)], accuracy).interval("gru") == pytest.approx((0.965, 1), abs=1e-3)
    assert judge([cell("gru", 0.01)], MAE).interval("gru") == pytest.approx((0, 0.035), abs=1e-3)


def test_divergence_is_told():
    lost = cell("rnn", np.nan, seeds=0, diverged=3)
    verdict = judge([lost, cell("gru", 1.8, diverged=1), baseline("ridge", 2)], MAE)
    assert "rnn diverged in 3 of 3 fits, so it has no score." in verdict.sentences
    assert (
        "gru diverged in 1 of 3 fits, each of which is scored as a trivial model would be."
        in verdict.sentences
    )
    assert judge([lost, baseline("ridge", 2)], MAE).best == "ridge"
    with pytest.raises(InputError, match="nothing to compare"):
        judge([lost], MAE)


def test_a_blend_does_not_hide_a_baseline_that_beats_every_cell():
    rng = np.random.default_rng(0)

    def contender(name, kind, error, fits=1):
        scores = [score_losses(error + rng.normal(0, 0.05, 40)) for _ in range(fits)]
        return Contender(name=name, kind=kind, validation=error, scores=scores, seeded=kind == "cell")

    field = [
        contender("gru", "cell", 3, 3),
        contender("blend", "blend", 1),
        contender("boosted", "baseline", 2),
    ]
    verdict = judge(field, Metric("mae", "MAE"))
    assert verdict.sentences[0].startswith("A simple baseline wins: boosted")
    assert "for gru, the only cell compared" in verdict.sentences[0]
    assert verdict.best == "blend"
    assert "blend is the best model" in verdict.text


def test_a_baseline_that_the_blend_beats_is_not_called_unbeaten():
    verdict = judge(
        [cell("gru", 1.8), baseline("ridge", 1.799), replace(cell("blend", 1.5), kind="blend")], MAE
    )
    assert verdict.sentences[0].startswith("blend is the best model") and "not beaten" not in verdict.text
    assert verdict.sentences[1].startswith("It beats ridge")
    assert verdict.sentences[2].startswith("gru, the only cell compared")
    assert verdict.sentences[3].startswith("ridge is ahead of that cell by 0.001")


@pytest.mark.parametrize(
    ("gru", "ridge", "learned"), [(1.99, 2.2, False), (2.5, 2.2, False), (1.5, 2.2, True), (2.5, 1.5, True)]
)
def test_the_verdict_opens_by_saying_that_no_gain_was_detected(gru, ridge, learned):
    trivial = [
        replace(baseline(name, level), trivial=True) for name, level in (("mean", 5), ("persistence", 2))
    ]
    verdict = judge([cell("gru", gru), baseline("ridge", ridge), *trivial], MAE)
    assert verdict.learned is learned
    assert verdict.text.startswith("No gain was detected") is not learned
    assert learned or "against 2.000 °C for persistence, the trivial baseline" in verdict.sentences[0]
    assert judge([cell("gru", gru), baseline("ridge", ridge)], MAE).learned is None


@pytest.mark.parametrize("higher", [False, True])
@pytest.mark.parametrize(
    ("gains", "learned", "words"),
    [
        (
            [0.4, 0.3, 0.4],
            None,
            "There is too little test data to tell whether anything was learned: linear has",
        ),
        ([0.1, -0.1] * 3, False, "cannot rule out a gain of up to 0.115."),  # t(5) · 0.1 / √5
        ([0.5, 0.5, -0.4] * 2, False, "There is too little test data"),
        ([-0.1, -0.2] * 3, False, "the trivial baseline."),
    ],
)
def test_a_lack_of_evidence_is_told_with_the_gain_that_it_leaves_open(higher, gains, learned, words):
    def model(name, values, **more):
        return Contender(name=name, kind="baseline", validation=0, scores=[score_losses(values)], **more)

    field = [
        model("linear", 0.5 + np.array(gains) * (1 if higher else -1)),
        model("mean", [0.5] * len(gains), trivial=True),
    ]
    verdict = judge(field, Metric("score", "score", higher_is_better=higher))
    assert verdict.learned is learned and words in verdict.sentences[0]
    assert "Nothing" not in verdict.text


def test_a_leader_that_equals_the_trivial_baseline_does_not_hide_what_another_model_may_gain():
    field = [
        Contender(name=name, kind="baseline", validation=at, scores=[score_losses(each)], trivial=not at)
        for at, (name, each) in enumerate({"last": [1] * 6, "ets": [1] * 6, "ridge": [0.9, 1.1] * 3}.items())
    ]
    assert "a gain of up to 0.141 °C for ridge." in judge(field, MAE).text  # t(5) at 2.5% · 0.1 / √5
