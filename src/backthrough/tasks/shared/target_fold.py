"""A fold whose cases each have a `Target` is validated and tested in one way."""

from abc import abstractmethod
from dataclasses import replace
from typing import Literal

import numpy as np

from backthrough.tasks import Arrays, Fold, Outcome, SavedModel
from backthrough.tasks.shared.arrays import Indices
from backthrough.tasks.shared.targets import Answers, Target, Truth
from backthrough.training.problem import B, N, S

Part = Literal["validation", "test"]


class TargetFold(Fold[S, N, B]):
    @property
    @abstractmethod
    def target(self) -> Target:
        """Give the target by which answers are scored. It has every class, even one that training lacks."""

    @abstractmethod
    def truth(self, part: Part) -> Truth:
        """Give the truth of a part's cases."""

    @abstractmethod
    def answers(self, model: SavedModel[N], part: Part) -> Answers:
        """Give a model's answers for those cases."""

    def validate(self, model: SavedModel[N]) -> Outcome:
        answers = self.answers(model, "validation")
        return self.validated(answers, model.fitted | self.calibrate(model, answers))

    def score_test(self, model: SavedModel[N], validated: Outcome) -> Outcome:
        if not len(self.truth("test").values):
            return validated
        return self.tested(self.answers(model, "test"), validated)

    def calibrate(self, model: SavedModel[N], answers: Answers) -> Arrays:
        return self.target.calibrate(self.truth("validation"), answers)

    def scores(self, part: Part, answers: Answers, fitted: Arrays) -> dict[str, float]:
        return self.target.scores(self.truth(part), answers, fitted)

    def validated(self, answers: Answers, fitted: Arrays) -> Outcome:
        return Outcome(validation=self.scores("validation", answers, fitted), fitted=fitted)

    def tested(self, answers: Answers, validated: Outcome) -> Outcome:
        score, arrays = self.target.tested(self.truth("test"), answers, validated.fitted)
        test = self.scores("test", answers, validated.fitted)
        return replace(validated, test=test, score=score, arrays=validated.arrays | arrays)


def widened(answers: Answers, taught: Indices, classes: int) -> Answers:
    """Give every class a column. One that training lacks has a probability of 0."""
    found = np.zeros((len(answers), classes))
    found[:, taught] = answers
    return found
