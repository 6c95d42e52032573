"""The verdict in plain words."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from backthrough.stats.contest import Comparison, Contender, Metric
from backthrough.stats.paired import Estimate

_LONE = "the only cell compared"


def decimals(size: float) -> int:
    """Enough for three figures below one and four above: 0.467, 1.838, 106.3."""
    if size == 0 or not math.isfinite(size):
        return 3
    power = math.floor(math.log10(abs(size)))
    return max(0, 3 - power) if power >= 0 else 2 - power


def figure(value: float) -> str:
    if math.isnan(value):
        return "undefined"
    return f"{value:.2e}" if 0 < abs(value) < 1e-4 else f"{value:z,.{decimals(value)}f}"


def listed(names: Sequence[str], joint: str = "and") -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} {joint} {names[-1]}"


def no_gain(tests: Sequence[Comparison], scores: Mapping[str, Estimate], metric: Metric) -> str:
    """Say that no model was shown to beat the trivial one, and how much the `tests`, the leader's first, leave open."""

    def gain(test: Comparison) -> float:
        return test.high if metric.higher_is_better else -test.low

    def amount(value: float) -> str:
        return f"{figure(value)} {metric.unit}".rstrip()

    test = tests[0]
    finding = (
        f"{test.first} has a test {metric.label} of {amount(scores[test.first].value)}, against "
        f"{amount(scores[test.second].value)} for {test.second}, the trivial baseline"
    )
    error = metric.loss(scores[test.second].value) + metric.higher_is_better
    if not test.tested or gain(test) > error:  # The test cannot even rule out a perfect model.
        return f"There is too little test data to tell whether anything was learned: {finding}."
    widest = max((each for each in tests if each.tested), key=gain)
    whose = "" if widest.first == test.first else f" for {widest.first}"
    left_open = f" This test cannot rule out a gain of up to {amount(min(gain(widest), error))}{whose}."
    return f"No gain was detected: {finding}.{left_open if gain(widest) > 0 else ''}"


def describe(
    ranked: Sequence[Contender],
    scores: Mapping[str, Estimate],
    comparisons: Sequence[Comparison],
    metric: Metric,
) -> list[str]:
    """`ranked` is in the order of validation."""
    best = ranked[0]
    leader = next((each for each in ranked if each.trained), best)
    lone = sum(each.kind == "cell" for each in ranked) == 1
    writer = _Writer(leader, scores, comparisons, metric, lone)
    if not leader.trained:
        return [f"Only the baselines have a score: {writer.has_score(best)}."]

    rivals = [each for each in ranked if each.trained and each is not leader]
    baselines = [each for each in ranked if not each.trained]
    strongest = min(baselines, key=lambda each: metric.loss(scores[each.name].value), default=None)
    if strongest and metric.loss(scores[strongest.name].value) <= metric.loss(scores[leader.name].value):
        sentences = writer.baseline_ahead(strongest, best)
    elif not best.trained:
        sentences = writer.baseline_chosen(best)
    else:
        sentences = [writer.headline(), *writer.against_baselines(baselines, strongest)]
    if leader.kind == "cell" or not rivals:
        return sentences + writer.against_rivals(rivals)

    # A blend is made of the cells, so the question of which cell is best is still open.
    first, *others = rivals
    ahead = [each for each in others if writer.against[each.name].winner == each.name]
    among_cells = _Writer(first, scores, comparisons, metric, lone)
    # A blend may hold a baseline, and must not hide that this baseline alone beats every cell.
    alone = among_cells.against_baselines(baselines, strongest)
    if strongest and metric.loss(scores[strongest.name].value) <= metric.loss(scores[first.name].value):
        alone = []
        if best.trained and metric.loss(scores[strongest.name].value) > metric.loss(
            scores[leader.name].value
        ):
            if among_cells.against[strongest.name].winner:
                sentences = [*among_cells.baseline_ahead(strongest, strongest), *sentences]
            else:  # "Not beaten" would be untrue of the blend.
                alone = [among_cells.lead_of(strongest, "ahead of that cell")]
    standing = f"Of the single cells, {first.name} did best on validation data, and"
    return [
        *sentences,
        f"{f'{first.name}, {_LONE},' if lone else standing} scores {writer.score(first)}.",
        *alone,
        *writer.against_rivals([each for each in (first, *ahead) if writer.against[each.name].tested]),
        *among_cells.against_rivals(others),
    ]


@dataclass(frozen=True)
class _Writer:
    """Sentences about the leader: a trained model that did better on validation data than its rivals."""

    leader: Contender
    scores: Mapping[str, Estimate]
    comparisons: Sequence[Comparison]
    metric: Metric
    lone: bool  # Only one cell has a score, so it cannot be the best of any.

    @property
    def against(self) -> dict[str, Comparison]:
        return {each.second: each for each in self.comparisons if each.first == self.leader.name}

    def headline(self) -> str:
        name, score = self.leader.name, self.score(self.leader)
        if self.lone and self.leader.kind == "cell":
            return f"{name}, {_LONE}, has a test {self.metric.label} of {score}."
        if self.leader.repeated and all(each.winner == name for each in self.against.values()):
            return f"{name} is the best model, with a test {self.metric.label} of {score}."
        return f"{name} did best on validation data and has a test {self.metric.label} of {score}."

    def baseline_ahead(self, baseline: Contender, best: Contender) -> list[str]:
        won = self.against[baseline.name].winner == baseline.name
        sentences = [
            f"A simple baseline {'wins' if won else 'was not beaten'}: {self.has_score(baseline)}, "
            f"against {self.score(self.leader)} for {self.leader.name}, {self.role}.",
            self.lead_of(baseline),
        ]
        if best is not baseline:
            sentences.append(f"{best.name} did best on validation data, so it is the model handed over.")
        return sentences

    def lead_of(self, baseline: Contender, ahead: str = "ahead") -> str:
        return f"{baseline.name} is {ahead} by {self.gap(baseline)}{self.caveat(baseline)}."

    def baseline_chosen(self, baseline: Contender) -> list[str]:
        return [
            f"A simple baseline did best on validation data: {self.has_score(baseline)}.",
            f"On test data {self.leader.name}, {self.role}, is ahead of it "
            f"by {self.gap(baseline)}{self.caveat(baseline)}.",
        ]

    def against_baselines(self, baselines: Sequence[Contender], strongest: Contender | None) -> list[str]:
        if strongest is None:
            return []
        role = "the strongest baseline" if len(baselines) > 1 else "the baseline"
        verb = "beats" if self.against[strongest.name].winner else "is ahead of"
        subject = "It" if self.leader.repeated else "This one fit"
        return [
            f"{subject} {verb} {strongest.name}, {role} at {self.score(strongest)}, "
            f"by {self.gap(strongest)}{self.caveat(strongest)}."
        ]

    def against_rivals(self, rivals: Sequence[Contender]) -> list[str]:
        name = self.leader.name
        tested = [each for each in rivals if self.against[each.name].tested]
        beaten = [each for each in tested if self.against[each.name].winner == name]
        better = [each for each in tested if self.against[each.name].winner == each.name]
        tied = [each for each in tested if self.against[each.name].winner is None]
        sentences = [
            f"On test data, though, {each.name} beats {name} by {self.gap(each)}." for each in better
        ]
        if beaten:
            sentences.append(
                f"{name} beats {listed([f'{each.name} by {self.gap(each)}' for each in beaten])}."
            )
        if tied:
            sentences.append(self.tie(tied))
        if untested := [each for each in rivals if each not in tested]:
            sentences.append(self.no_claim(untested))
        return sentences

    def tie(self, tied: Sequence[Contender]) -> str:
        cheapest = min([self.leader, *tied], key=lambda each: each.cost)
        others = "either " * (len(tied) == 2) + listed([each.name for each in tied], "or")
        sentence = f"There is no detectable difference between {self.leader.name} and {others}"
        if not cheapest.weights or self.leader.kind == "blend":
            return sentence + "."
        epochs = f"{round(cheapest.epochs, 1):g} epoch{'' if cheapest.epochs == 1 else 's'}"
        return (
            f"{sentence}; {cheapest.name} is the {'cheaper' if len(tied) == 1 else 'cheapest'} to train, "
            f"with {cheapest.weights:,} weights for {epochs}."
        )

    def no_claim(self, untested: Sequence[Contender]) -> str:
        names = listed([self.leader.name, *(each.name for each in untested)])
        if all(each.repeated for each in [self.leader, *untested]):
            return f"The test cases are too few to support a claim between {names}."
        return f"One seed on one split supports no claim between {names}: try `--seeds 3`."

    @property
    def role(self) -> str:
        if self.leader.kind != "cell":
            return "the best trained model"
        return _LONE if self.lone else "the best cell"

    def has_score(self, model: Contender) -> str:
        return f"{model.name} has a test {self.metric.label} of {self.score(model)}"

    def score(self, model: Contender) -> str:
        return f"{self.number(self.scores[model.name].value)} {self.metric.unit}".rstrip()

    def gap(self, other: Contender) -> str:
        """How far the one of the two that is ahead is ahead."""
        comparison = self.against[other.name]
        size = self.number(abs(comparison.difference))
        if not comparison.tested:
            return size
        sign = math.copysign(1, comparison.difference)
        low, high = sorted([sign * comparison.low, sign * comparison.high])
        return f"{size} (95% interval {self.number(low)} to {self.number(high)})"

    def caveat(self, other: Contender) -> str:
        comparison = self.against[other.name]
        if not comparison.tested:
            return ", on too few test cases to judge"
        return "" if comparison.winner else ", which is no detectable difference"

    def number(self, value: float) -> str:
        return f"{value:z,.{decimals(self.scores[self.leader.name].value)}f}"
