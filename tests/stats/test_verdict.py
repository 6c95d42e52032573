from dataclasses import replace

import numpy as np
import pytest

from backthrough.errors import InputError
from backthrough.stats import Contender, Metric, Subject, describe, judge, score_losses

MAE = Metric("mae", "MAE")
ACCURACY = Metric("accuracy", "accuracy", higher_is_better=True)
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


def trivial(name, level):
    return replace(baseline(name, level), trivial=True)


def blend(level):
    return replace(cell("blend", level), kind="blend")


def said(*field, metric=MAE, **subject):
    return describe(judge(field, metric), Subject(**subject))[0]


def test_a_clear_winner():
    field = cell("rnn", 2.0), cell("gru", 1.8), baseline("ridge", 2.1), trivial("persistence", 4.5)
    assert said(*field, noun="forecasts", target="level") == [
        "Use gru (a recurrent network): its forecasts of level miss by 1.80 on average, 60% less than repeating the "
        "last value.",
        "It clearly beats the best simple rival, ridge (a linear regression), which misses by 2.10.",
        "The cell (kind of recurrent network) matters: gru beats rnn.",
    ]


def test_a_tie_is_no_win_and_close_scores_are_told_apart():
    _, rival, cells = said(cell("gru", 1.8), cell("lstm", 1.801), baseline("ridge", 1.802))
    assert rival.endswith("misses by 1.802, and this test cannot tell the two apart.")
    assert cells == "No cell (kind of recurrent network) clearly beats another."


def test_the_best_is_chosen_on_validation_data_and_a_reversal_is_told():
    use, cells = said(cell("gru", 2.0, validation=1), cell("lstm", 1.8, validation=2))
    assert use.startswith("Use gru") and cells.endswith("on test data lstm beats gru.")


@pytest.mark.parametrize(
    ("ridge", "first", "second"),
    [
        (baseline("ridge", 1.5), "Use ridge", "It clearly beats the network that led"),
        (baseline("ridge", 1.5, validation=3), "The best simple rival, ridge", "`predict` still uses gru"),
        (
            baseline("ridge", 1.799),
            "Use ridge",
            "The network that led on validation data, gru, misses by 1.800, and",
        ),
        (baseline("ridge", 2.5, validation=1), "Use ridge", "On test data, though, it clearly loses"),
    ],
)
def test_a_baseline_that_wins_comes_first(ridge, first, second):
    sentences = said(cell("gru", 1.8), ridge)
    assert sentences[0].startswith(first) and sentences[1].startswith(second)
    assert sentences[2] == "No other cell (kind of recurrent network) was tried beside gru."


def test_one_seed_supports_no_claim_between_cells():
    field = cell("gru", 1, seeds=1), cell("rnn", 9, seeds=1), baseline("ridge", 5)
    assert [each.winner for each in judge(field, MAE).comparisons] == [None, "gru"]
    assert said(*field)[-1].startswith("It takes more seeds")


def test_higher_can_be_better():
    field = cell("gru", 0.8), cell("rnn", 0.6), trivial("majority", 0.5)
    assert "it is right 80.0% of the time, against 50.0% for always" in said(*field, metric=ACCURACY)[0]
    assert {each.winner for each in judge(field, ACCURACY).comparisons} == {"gru"}


def test_a_scaled_score_decides_and_one_in_the_datas_units_is_told():
    field = [replace(cell("gru", 0.5), test={"mae": 300}), replace(trivial("seasonal", 1), test={"mae": 400})]
    use, rival, _ = said(*field, metric=Metric("rmsse", "RMSSE"), measure=MAE)
    assert "miss by 300 on average, 25% less than repeating the last season" in use
    assert rival.startswith("Judged by RMSSE, it clearly beats") and rival.endswith("misses by 400.")


def test_a_leak_comes_first_and_a_pretrained_rival_is_doubted():
    leak, use, *_ = said(cell("gru", 1.8), baseline("pretrained", 1.5), leak="copies")
    assert leak == "These scores may be too good, as training and test share copies."
    assert use.startswith("Use pretrained (a forecaster that may have seen public data)")


def test_a_perfect_score_claims_no_certainty():
    assert np.isnan(judge([cell("gru", 1.0, seeds=1)], ACCURACY).interval("gru")).all()


def test_an_interval_stays_within_what_a_score_can_be():
    assert judge([cell("gru", 0.99)], ACCURACY).interval("gru") == pytest.approx((0.965, 1), abs=1e-3)
    assert judge([cell("gru", 0.01)], MAE).interval("gru") == pytest.approx((0, 0.035), abs=1e-3)


def test_divergence_is_told():
    lost = cell("rnn", np.nan, seeds=0, diverged=3)
    verdict, details = describe(
        judge([lost, cell("gru", 1.8, diverged=1), baseline("ridge", 2)], MAE), Subject()
    )
    assert verdict[-1].endswith("; rnn and gru had fits that diverged.")
    assert details == [
        "rnn diverged in 3 of 3 fits, so it has no score.",
        "gru diverged in 1 of 3 fits, each of which is scored as a trivial model would be.",
    ]
    assert judge([lost, baseline("ridge", 2)], MAE).best == "ridge"
    with pytest.raises(InputError, match="nothing to compare"):
        judge([lost], MAE)


@pytest.mark.parametrize(("ridge", "hidden"), [(1.65, True), (1.799, False)])
def test_a_blend_does_not_hide_a_baseline_that_beats_every_cell(ridge, hidden):
    use, rival, cells = said(cell("gru", 1.8), cell("rnn", 2.5), blend(1.5), baseline("ridge", ridge))
    assert use.startswith("Use the blend") and rival.startswith(
        "It clearly beats the best simple rival, ridge"
    )
    assert cells.endswith("gru beats rnn; ridge alone beats gru." if hidden else "gru beats rnn.")


@pytest.mark.parametrize(
    ("gru", "ridge", "learned"), [(1.99, 2.2, False), (2.5, 2.2, False), (1.5, 2.2, True), (2.5, 1.5, True)]
)
def test_the_verdict_opens_by_saying_that_no_gain_was_detected(gru, ridge, learned):
    field = cell("gru", gru), baseline("ridge", ridge), trivial("mean", 5), trivial("persistence", 2)
    assert judge(field, MAE).learned is learned
    assert said(*field)[0].startswith("No gain was detected over repeating the last value") is not learned
    assert judge([cell("gru", gru), baseline("ridge", ridge)], MAE).learned is None


@pytest.mark.parametrize("higher", [False, True])
@pytest.mark.parametrize(
    ("gains", "learned", "words"),
    [
        (
            [0.4, 0.3, 0.4],
            None,
            "There is too little test data to tell whether any model beats always guessing the mean",
        ),
        ([0.1, -0.1] * 3, False, "cannot rule out a gain of up to 0.115 for linear."),  # t(5) · 0.1 / √5
        ([0.5, 0.5, -0.4] * 2, False, "There is too little test data"),
        ([-0.1, -0.2] * 3, False, "against 0.500 for always guessing the mean."),
    ],
)
def test_a_lack_of_evidence_is_told_with_the_gain_that_it_leaves_open(higher, gains, learned, words):
    def model(name, values, **more):
        return Contender(name=name, kind="baseline", validation=0, scores=[score_losses(values)], **more)

    field = [
        model("linear", 0.5 + np.array(gains) * (1 if higher else -1)),
        model("mean", [0.5] * len(gains), trivial=True),
    ]
    metric = Metric("score", "score", higher_is_better=higher)
    assert judge(field, metric).learned is learned and words in " ".join(said(*field, metric=metric))


def test_a_leader_that_equals_the_trivial_baseline_does_not_hide_what_another_model_may_gain():
    field = [
        Contender(name=name, kind="baseline", validation=at, scores=[score_losses(each)], trivial=not at)
        for at, (name, each) in enumerate({"last": [1] * 6, "ets": [1] * 6, "ridge": [0.9, 1.1] * 3}.items())
    ]
    assert "a gain of up to 0.141 for ridge." in said(*field)[-1]  # t(5) at 2.5% · 0.1 / √5
