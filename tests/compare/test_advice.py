from types import SimpleNamespace

import pytest

from backthrough.compare import advice
from backthrough.settings import Settings
from backthrough.training.history import History

TASK = SimpleNamespace(settings=Settings(epochs=6, dropout=0.5))
LEVEL = [2, 1, 1.01, 1.02, 1.01, 1.02]


def verdict(learned=True):
    gains = [SimpleNamespace(first="gru", tested=True)]
    return SimpleNamespace(
        learned=learned, best="ridge", bar="mean", gains=gains, beats_nothing=lambda _: learned
    )


def fit(losses, **settings):
    history = History(epochs=tuple(SimpleNamespace(validation_loss=loss) for loss in losses))
    return SimpleNamespace(name="gru", history=history, settings=settings, outcome=True, flow=None)


@pytest.mark.parametrize(
    ("losses", "finding", "remedy"),
    [
        (
            [2, 1, 1.05, 1.1, 1.15, 1.2],
            "overfits: its stopping loss was lowest at epoch 2",
            "--dropout 0.3",
        ),
        (
            [4, 3, 2, 1.8, 1.6, 1.5],
            "may gain from longer training: its stopping loss was lowest at epoch 6, having fallen by 25.0%",
            "--epochs 12",
        ),
        ([2, 1.2, 1.05, 1.02, 1.01, 1], "had nearly converged", None),
        ([2, 1, 1.1, 1.02, 1.06, 1.04], "converged", None),
        (LEVEL, "converged: its stopping loss was lowest at epoch 2", None),
        ([1, 0, 0, 0, 0, 0], "converged", None),
        ([1], "had too few epochs to tell", None),
    ],
)
def test_the_learning_curves_say_how_training_ended_and_advise_only_where_they_are_clear(
    losses, finding, remedy
):
    ending = advice.ending_of(TASK, fit(losses, dropout=0.1, epochs=len(losses)), verdict())
    assert ending.finding.startswith(f"gru {finding}")
    assert remedy in ending.remedy if remedy else not ending.remedy


@pytest.mark.parametrize("learned", [True, False])
def test_the_advice_follows_the_tests(learned):
    models = {"gru": {"kind": "cell", "diverged": 0}, "ridge": {"kind": "baseline"}}
    given = advice.advise(TASK, [fit(LEVEL)], models, verdict(learned), "gru")
    assert [each.startswith("As no model was shown to beat") for each in given] == [True] * (not learned)


def test_a_cell_that_never_learned_is_not_said_to_overfit():
    ending = advice.ending_of(TASK, fit([1, 1.1, 1.2, 1.3, 1.3, 1.3]), verdict(learned=False))
    assert (
        ending.finding.startswith("gru was not shown to beat the trivial baseline, mean")
        and not ending.remedy
    )
