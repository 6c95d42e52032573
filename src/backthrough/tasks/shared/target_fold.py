"""A fold whose cases each have a `Target` is validated, tested and blended in one way."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from backthrough.tasks import Arrays, Fit, Fold, Outcome, SavedModel
from backthrough.tasks.shared.arrays import Indices
from backthrough.tasks.shared.blending import cross_fit, of_used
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
        return self.tested(self.answers(model, "test"), validated)

    def blend(self, members: Sequence[Fit], load: Callable[[Fit], SavedModel[N]]) -> Outcome:
        members, target, truth = self.informed(members), self.target, self.truth("validation")
        held, test = (
            np.stack([fit.outcome.arrays[part] for fit in members if fit.outcome])
            for part in ("validation", "test")
        )
        weights, answers = cross_fit(
            lambda cases: target.fit_blend(truth.take(cases), held[:, cases]),
            lambda weights, cases: target.blended(weights, held[:, cases]),
            truth.blocks,
        )
        validated = self.validated(answers, weights | target.calibrate(truth, answers))
        return of_used(self.tested(target.blended(weights, test), validated), members)

    def calibrate(self, model: SavedModel[N], answers: Answers) -> Arrays:
        return self.target.calibrate(self.truth("validation"), answers)

    def scores(self, part: Part, answers: Answers, fitted: Arrays) -> dict[str, float]:
        return self.target.scores(self.truth(part), answers, fitted)

    def validated(self, answers: Answers, fitted: Arrays) -> Outcome:
        arrays = {"validation": self.target.kept(answers)}
        return Outcome(validation=self.scores("validation", answers, fitted), fitted=fitted, arrays=arrays)

    def tested(self, answers: Answers, validated: Outcome) -> Outcome:
        score, arrays = self.target.tested(self.truth("test"), answers, validated.fitted)
        test = self.scores("test", answers, validated.fitted)
        arrays = validated.arrays | arrays | {"test": self.target.kept(answers)}
        return replace(validated, test=test, score=score, arrays=arrays)


def widened(answers: Answers, taught: Indices, classes: int) -> Answers:
    """Give every class a column. One that training lacks has a probability of 0."""
    found = np.zeros((len(answers), classes))
    found[:, taught] = answers
    return found
