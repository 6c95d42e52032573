"""The verdict in plain words: what to use, how good it is, whether it beats the rival, and whether the cell matters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from backthrough.stats.contest import Contender, Metric
from backthrough.stats.verdict import Verdict
from backthrough.wording import Sentence, is_plain

MOST_WORDS = 70
SCORES, TESTS, GAINS, FITS = "results", "tests", "gains", "costs"  # The report's tables have these names.

# A trivial baseline is put as something that one does, so that it can follow "less than".
MEANINGS = {
    "blend": "a mix of the models",
    "persistence": "repeating the last value",
    "seasonal": "repeating the last season",
    "mean": "always guessing the mean",
    "constant": "always guessing the same value",
    "majority": "always giving training's commonest answer",
    "chance": "guessing",
    "frequency": "always expecting what was commonest in training",
    "ets": "exponential smoothing",
    "tsb": "smoothing for sparse demand",
    "ridge": "a linear regression",
    "boosted": "decision trees",
    "pretrained": "a forecaster that may have seen public data",
    "tfidf": "a regression on word counts",
    "embedding": "a regression on the encoder's output",
    "bag": "a regression on symbol counts",
    "transitions": "a table of what followed what",
    "summary": "a regression on means and spreads",
    "rocket": "a regression on random filters",
}

# A score is first said of the chosen model, and then of another. Any other score is said by its label.
_SURPRISE = "its surprise at what comes next is {value} {unit}", "scores {value}"
_SAYINGS = {
    "mae": ("its {answers} miss by {value} on average", "misses by {value}"),
    "rmse": ("its {answers} typically miss by {value}", "typically misses by {value}"),
    "accuracy": ("it is right {value} of the time", "is right {value} of the time"),
    "macro_f1": ("over all categories it scores {value} out of 1 (macro-F1)", "scores {value}"),
    "nll": _SURPRISE,
    "joint_nll": _SURPRISE,
}


@dataclass(frozen=True, kw_only=True)
class Subject:
    """A task says in these few words what its verdict is about."""

    noun: str = "predictions"
    target: str = ""
    measure: Metric | None = None
    """The verdict quotes this score, which is in the data's units, where the one that decides is not."""
    leak: str = ""
    """Training and test share these, as in "some copies"."""
    use: Sentence = field(default=Sentence("Use {}"))
    """The verdict opens with these words, round the model's name."""
    meanings: Mapping[str, str] = field(default_factory=dict)
    """These baselines are not what `MEANINGS` says."""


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


def saving(error: float, trivial: float) -> float:
    """Give the per cent of the trivial baseline's error that a model does without."""
    return 100 * (1 - error / trivial) if trivial > 0 else math.nan


def describe(verdict: Verdict, subject: Subject) -> tuple[list[Sentence], list[Sentence]]:
    """Give the verdict's sentences, and those that follow it.

    Where it would be too long, it first does without explanations, and then hands its last sentences on.
    """
    for brief in False, True:
        sentences = _Writer(verdict, subject, brief).sentences()
        if _words(sentences) <= MOST_WORDS:
            break
    kept = max(count for count in range(len(sentences) + 1) if _words(sentences[:count]) <= MOST_WORDS)
    return sentences[:kept], [*sentences[kept:], *_divergence(verdict.contenders)]


def _words(sentences: Sequence[str]) -> int:
    return len(" ".join(sentences).split())


def _divergence(contenders: Sequence[Contender]) -> list[Sentence]:
    return [
        Sentence(
            f"{each.name} diverged in {each.diverged} of {max(each.diverged, len(each.scores))} fits, "
            + (
                "each of which is scored as a trivial model would be."
                if each.scores
                else "so it has no score."
            ),
            FITS,
        )
        for each in contenders
        if each.diverged
    ]


@dataclass(frozen=True)
class _Writer:
    verdict: Verdict
    subject: Subject
    brief: bool

    def sentences(self) -> list[Sentence]:
        verdict, leak = self.verdict, self.subject.leak
        opening = [Sentence(f"These scores may be too good, as training and test share {leak}.")] * bool(leak)
        if verdict.gains and not verdict.learned:
            return [*opening, *self.no_gain()]
        rival = verdict.rival
        if rival is None:
            return [*opening, self.choice(self.subject.use), self.cells()]
        if not rival.trained and verdict.between(verdict.best, rival.name).winner == rival.name:
            chosen = Sentence("`predict` still uses {}, which did best on validation data")
            return [*opening, self.against(rival), self.choice(chosen), self.cells()]
        return [*opening, self.choice(self.subject.use), self.against(rival), self.cells()]

    def no_gain(self) -> list[Sentence]:
        """Say that no model was shown to beat the trivial one, and how much the tests leave open."""
        verdict, metric, test = self.verdict, self.verdict.metric, self.verdict.gains[0]
        nothing = self.meaning(test.second) or test.second
        scores = Sentence(
            f"The leading model, {self.name(test.first)}, has a test {metric.label} of "
            f"{self.value(test.first, metric)}, against {self.value(test.second, metric)} for {nothing}"
            f"{', which may be luck' * (metric.loss(test.difference) < 0)}.",
            SCORES,
        )
        error = metric.loss(verdict.scores[test.second].value) + metric.higher_is_better
        if not test.tested or verdict.most_gain(test) > error:  # Not even a perfect model is ruled out.
            unsure = f"There is too little test data to tell whether any model beats {nothing}, so rely on none yet."
            return [Sentence(unsure, GAINS), scores]
        sentences = [
            Sentence(f"No gain was detected over {nothing}, so rely on no model yet.", GAINS),
            scores,
        ]
        widest = max((each for each in verdict.gains if each.tested), key=verdict.most_gain)
        if (most := verdict.most_gain(widest)) > 0:
            size = "a large gain" if most > error else f"a gain of up to {self.number(most, metric)}"
            sentences.append(Sentence(f"This test cannot rule out {size} for {widest.first}.", GAINS))
        return sentences

    def choice(self, use: Sentence) -> Sentence:
        """Name the model, and say how good it is against doing nothing."""
        verdict, subject, best = self.verdict, self.subject, self.verdict.best
        metric, sources = subject.measure or verdict.metric, [SCORES, *use.figures]
        named = is_plain(subject.target) and not self.brief
        good = _SAYINGS.get(metric.key, ("its {label} is {value}",))[0].format(
            answers=f"{subject.noun} of {subject.target}" if named else subject.noun,
            value=self.value(best, metric),
            label=metric.label,
            unit=metric.unit,
        )
        if (bar := verdict.bar) and bar != best:
            nothing = self.meaning(bar) or bar
            saved = saving(verdict.score(best, metric), verdict.score(bar, metric))
            if metric.higher_is_better or not 1 <= abs(saved) < 99.5:
                good += f", against {self.value(bar, metric)} for {nothing}"
            else:
                good += f", {abs(saved):.0f}% {'less' if saved > 0 else 'more'} than {nothing}"
            ahead = metric.loss(verdict.score(best, metric)) < metric.loss(verdict.score(bar, metric))
            if ahead and not verdict.beats_nothing(best):
                good += ", which may be luck"
                sources.append(GAINS)
        return Sentence(f"{use.format(self.name(best))}: {good}.", *sources)

    def against(self, rival: Contender) -> Sentence:
        """Set the chosen model against the best of the other sort."""
        verdict, best, metric = self.verdict, self.verdict.best, self.subject.measure or self.verdict.metric
        test, value = verdict.between(best, rival.name), self.value(rival.name, metric)
        role = "network that led on validation data" if rival.trained else "best simple rival"
        who = f"{role}, {self.name(rival.name, not rival.trained)}"
        score = _SAYINGS.get(metric.key, ("", "scores {value}"))[1].format(value=value)
        # The quoted score may put the two in another order than the tested one does.
        by = f" by {verdict.metric.label}" * (metric != verdict.metric)
        if test.winner == best:
            text = f"{f'Judged{by}, it' if by else 'It'} clearly beats the {who}, which {score}."
        elif test.winner and rival.trained:
            text = f"On test data, though, it clearly loses{by} to the {who}, which {score}."
        elif test.winner:
            text = f"The {who}, {score}, and clearly beats {self.name(best, False)}{by}."
        elif test.tested:
            text = f"The {who}, {score}, and this test cannot tell the two apart{by}."
        else:
            text = f"The {who}, {score}, on too few test cases to judge."
        return Sentence(text, SCORES, TESTS)

    def cells(self) -> Sentence:
        """Say whether the cell matters."""
        verdict, cells = self.verdict, self.verdict.cells
        names, lost = (
            [each.name for each in cells],
            [each.name for each in verdict.contenders if each.diverged],
        )
        if not cells:
            return Sentence("Training diverged for every cell, so try a lower `--learning-rate`.", FITS)
        tests = [each for each in verdict.comparisons if each.first in names and each.second in names]
        beaten = {
            name: [other for other in names if other != name and verdict.between(name, other).winner == name]
            for name in names
        }
        losers = max(beaten.values(), key=len)
        cell = "cell" if self.brief else "cell (kind of recurrent network)"
        if not tests:
            text = f"No other {cell} was {'scored' if {*lost} - {*names} else 'tried'} beside {names[0]}"
        elif losers:
            winners = [name for name in names if beaten[name] == losers]
            text = (
                f"The {cell} matters: {'on test data ' * (names[0] in losers)}{_few(winners, 'cells')} "
                f"beat{'s' * (len(winners) == 1)} {_few(losers, 'others')}"
            )
        elif any(each.tested for each in tests):
            text = f"No {cell} clearly beats another"
        elif all(each.repeated for each in cells):
            text = f"The test cases are too few to show whether the {cell} matters"
        else:
            text = f"It takes more seeds (`--seeds 3`) to show whether the {cell} matters"
        # A blend may hold a baseline, and must not hide that this baseline alone beats the best cell.
        rival = verdict.rival
        if rival and not rival.trained and verdict.best != names[0]:
            text += f"; {rival.name} alone beats {names[0]}" * (
                verdict.between(names[0], rival.name).winner == rival.name
            )
        if lost:
            text += f"; {_few(lost, 'cells')} had fits that diverged"
        return Sentence(f"{text}.", *[TESTS] * bool(verdict.comparisons), *[FITS] * bool(lost))

    def meaning(self, name: str) -> str:
        if any(each.name == name for each in self.verdict.cells):
            return "a recurrent network"
        return self.subject.meanings.get(name) or MEANINGS.get(name, "")

    def name(self, name: str, explained: bool = True) -> str:
        """Write a model's name with what it is. Brevity does not drop the doubt about a pretrained one."""
        meaning = self.meaning(name) if explained and (not self.brief or name == "pretrained") else ""
        return f"{'the ' * (name == 'blend')}{name}{f' ({meaning})' if meaning else ''}"

    def value(self, name: str, metric: Metric) -> str:
        return self.number(
            self.verdict.score(name, metric), metric, self.verdict.score(self.verdict.best, metric)
        )

    def number(self, value: float, metric: Metric, beside: float = 0) -> str:
        """Give three figures, or more to tell the chosen model from its rival, and a share from a perfect one."""
        verdict = self.verdict
        if not math.isfinite(value) or 0 < abs(value) < 1e-4:
            return figure(value)
        share, size = metric.key == "accuracy", max(value, beside) if metric.higher_is_better else value
        digits = 3 if share else max(decimals(size) - (size >= 1), 0)
        if verdict.rival:
            own, other = (verdict.score(name, metric) for name in (verdict.best, verdict.rival.name))
            digits += own != other and round(own, digits) == round(other, digits)
        while metric.higher_is_better and value < 1 - 1e-9 and round(value, digits) == 1:
            digits += 1
        return f"{value:.{digits - 2}%}" if share else f"{value:,.{digits}f}"


def _few(names: Sequence[str], plural: str) -> str:
    return listed(names) if len(names) <= 2 else f"several {plural}"
