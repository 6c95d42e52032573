from types import SimpleNamespace

import pytest

from backthrough.compare import advice
from backthrough.settings import Settings
from backthrough.training.history import History

TASK = SimpleNamespace(settings=Settings(epochs=6, dropout=0.5))
LEVEL = [2, 1, 1.01, 1.02, 1.01, 1.02]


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
            "was still learning: its stopping loss was lowest at epoch 6, having fallen by 25.0%",
            "--epochs 12",
        ),
        ([2, 1.2, 1.05, 1.02, 1.01, 1], "had nearly converged", None),
        (LEVEL, "converged: its stopping loss was lowest at epoch 2", None),
        ([1, 0, 0, 0, 0, 0], "converged", None),
        ([1], "had too few epochs to tell", None),
    ],
)
def test_the_learning_curves_say_how_training_ended_and_advise_only_where_they_are_clear(
    losses, finding, remedy
):
    ending = advice.ending_of(TASK, fit(losses, dropout=0.1, epochs=len(losses)))
    assert ending.finding.startswith(f"gru {finding}")
    assert remedy in ending.remedy if remedy else not ending.remedy


@pytest.mark.parametrize("learned", [True, False])
def test_the_advice_follows_the_tests(learned):
    models = {"gru": {"kind": "cell", "diverged": 0}, "ridge": {"kind": "baseline"}}
    given = advice.advise(TASK, [fit(LEVEL)], models, SimpleNamespace(learned=learned), "gru")
    assert [each.startswith("As no model was shown to beat") for each in given] == [True] * (not learned)
