"""A forecasting job describes itself: its title, its notes, its methods and what it found."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from backthrough.settings.series import SeriesSettings
from backthrough.stats import Blocks
from backthrough.stats.wording import SCORES
from backthrough.stats.wording import listed as joined
from backthrough.tasks import Results
from backthrough.tasks.series import charts
from backthrough.tasks.series.calendar import usable_periods
from backthrough.tasks.series.evidence import blocks_of
from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.metrics import METRICS
from backthrough.tasks.series.model import Forecaster
from backthrough.tasks.series.oddities import ODD
from backthrough.tasks.series.panel import Flags, Panel, Rows
from backthrough.tasks.series.pretrained import NAME, Chronos
from backthrough.tasks.series.quantiles import memory, too_few_errors
from backthrough.tasks.series.splits import Split
from backthrough.tasks.series.training import epoch_windows
from backthrough.wording import Sentence, counted, listed, quoted

LOSS_NAMES = {"mae": "absolute error", "mse": "squared error", "huber": "Huber loss"}
FEW_FOR_A_CELL = 300  # With fewer training windows than this, a cell seldom learns what a baseline cannot.
MOST_NAMED = 40  # The methods name this many columns.
NOTABLE_BIAS = 10  # In per cent.
NOTABLE_RATIO = 1.25


@dataclass(frozen=True)
class Description:
    panel: Panel
    layout: WindowLayout
    settings: SeriesSettings
    splits: Sequence[Split]
    lengthened: bool  # The test period is longer than its usual share.
    pretrained: Chronos | None

    def title(self) -> str:
        recipe, series = self.panel.recipe, len(self.panel.ids)
        many = f" of {series:,} series" if series > 1 else ""
        source = recipe.grid.span(self.layout.lookback) + ("" if recipe.history else " of the other columns")
        return f"{listed(recipe.targets, 3)}{many}, {self._ahead()} from {source}"

    def notes(self) -> list[str]:
        """Say how the data was split, and what was left out of which score."""
        panel, last, notes = self.panel, self.splits[-1].parts, [self._split()]
        if rolling := self._rolling():
            notes.append(rolling)
        if last.in_gaps:
            notes.append(f"Left out {counted(last.in_gaps, 'window')} whose inputs have too long a gap.")
        if last.unobserved:
            where = "in the last input row, or none to forecast" if panel.recipe.history else "to simulate"
            notes.append(
                f"Left out {counted(last.unobserved, 'window')} with no real value of the target {where}."
            )
        notes += self._series_notes()
        if self.splits[1:] and not all(len(self._blocks_of(split)) for split in self.splits):
            notes.append("A fold holds too few horizons for any difference to be tested. Give fewer --folds.")
        drawn = epoch_windows(len(last.training), len(self.layout.leads), self.settings)
        if drawn != len(last.training):
            notes.append(f"An epoch draws {counted(drawn, 'window')} from the training period (--windows).")
        used = len(self._tested(self.splits[-1]))
        if used < len(last.test):
            notes.append(
                f"Every model is scored on the same {used:,} of the {len(last.test):,} test windows."
            )
        return notes + self._pretrained()

    def _pretrained(self) -> list[str]:
        if (model := self.pretrained) is None:
            return []
        given = "and the known inputs" if model.takes_known else "but not the known inputs"
        return [
            f"The pretrained forecaster is {model}, which reads up to {model.context:,} rows of the target"
            f"{f' {given}' * bool(self.panel.recipe.known)}. If these data are public, it may have seen them, and "
            "its scores would then flatter it."
        ]

    def _tested(self, split: Split) -> Rows:
        return split.scored(len(self.layout.leads) * len(self.panel.recipe.targets))[1]

    def pooling(self) -> str:
        recipe, windows = self.panel.recipe, self._test_windows()
        parts = {"leads": self.layout.leads, "targets": recipe.targets, "series": self.panel.ids}
        several = [name for name, each in parts.items() if len(each) > 1]
        where = f"its fold's share of the {windows}" if self.splits[1:] else f"the {windows}"
        sentence = f"A fit's scores pool {where}{f', over all {joined(several)}' if several else ''}."
        if groups := [name for name in several if name != "leads"]:
            sentence += f" NSE and KGE are instead medians over {joined(groups)}."
        if len(recipe.targets) > 1:
            sentence += " MAE, RMSE and bias mix the targets' units here, so read them by target."
        return sentence

    def _test_windows(self) -> str:
        return counted(sum(len(self._tested(split)) for split in self.splits), "test window")

    def _calendar(self) -> str:
        """Name the calendar inputs. A later fold trains on more, and so may have more of them."""
        if not self.settings.calendar:
            return ""
        first, last = (usable_periods(self.panel, self.splits[at].parts.training) for at in (0, -1))
        names = [f"the {name}{'' if name in first else ' (in later folds)'}" for name in last]
        return f" The calendar entered as the sine and cosine of {joined(names)}." if names else ""

    def _blend(self, results: Results[Forecaster]) -> str:
        if not results.blended:
            return ""
        seeds = ", with each cell averaged over its seeds" if self.settings.seeds > 1 else ""
        return (
            f"The blend was a weighted mean{seeds}. Its members were picked greedily from all the models on "
            "validation data, and their shares drawn towards the inverse fourth power of their errors where that was "
            f"short, which gave {joined(results.blended)}. "
        )

    def methods(self, results: Results[Forecaster]) -> str:
        recipe, layout, settings = self.panel.recipe, self.layout, self.settings
        span = recipe.grid.span
        many = f" in {len(self.panel.ids):,} series" if len(self.panel.ids) > 1 else ""
        known = f", with the future values of {listed(recipe.known, MOST_NAMED)}" if recipe.known else ""
        if recipe.history:
            scaled = "of its own series"
            earlier = (
                " Each window's naive forecast was first moved towards that of a ridge regression on up to "
                f"{layout.precedents} origins whole seasons earlier, within the last {span(layout.reach)}."
            ) * bool(layout.precedents)
            head = (
                "A head corrected a naive forecast (last value, seasonal value or window mean, chosen for each lead "
                "on training data), in units of the window's mean change. It read the last recurrent state and, for "
                "each lead, the target's last values"
                f"{' and its values in earlier seasons' if layout.season_in_sight else ''}"
            )
        else:
            earlier = ""
            scaled, head = "of all series together", "A head gave the target from the last recurrent state"
        jitter = (
            f" In training, each window's levels were shifted by normal noise with {settings.jitter:g} times "
            "the deviation of their means over eighths of the training period."
        )
        periods = " ".join(filter(None, [self._split(), self._rolling()]))
        rows = memory(self.panel, layout)
        following = (
            f", with a width that followed the errors of each series' last {span(rows)}" if rows else ""
        )
        return (
            f"We {'forecast' if recipe.history else 'simulated'} {listed(recipe.targets, MOST_NAMED)}{many} "
            f"{self._ahead()} from the last {span(layout.lookback)} of {listed(recipe.read, MOST_NAMED)}{known}. "
            f"{periods} No "
            "window was scored in two periods. Each column entered as its level, held within the "
            f"training range, and as its change from step to step, both scaled on the training period {scaled}."
            f"{self._calendar()}{jitter if settings.jitter and recipe.history else ''} {head}, and was trained on the "
            f"{LOSS_NAMES[settings.loss or 'huber']}.{earlier} "
            f"{self._blend(results)}The {100 * settings.interval:g}% prediction intervals came from quantiles of "
            f"the validation errors{following}.{self._blocks()}{''.join(f' {each}' for each in self._pretrained())}"
        )

    def _blocks_of(self, split: Split) -> Blocks:
        return blocks_of(self.panel, self.layout, self._tested(split), split.cuts.end, len(self.splits))

    def _blocks(self) -> str:
        name = self._blocks_of(self.splits[-1]).name
        return (
            name and f" The blocks of test cases{' in the last fold' * (len(self.splits) > 1)} were {name}."
        )

    def findings(self, results: Results[Forecaster]) -> list[str]:
        outcomes = [fit.outcome for fit in results.of(results.best) if fit.outcome is not None]
        sentences: list[str] = []
        if (count := len(self.splits[-1].parts.training)) < FEW_FOR_A_CELL:
            sentences.append(
                f"{counted(count, 'training window')} are too little data for a cell, which seldom learns much from "
                f"under {FEW_FOR_A_CELL}: do not choose between cells on this file."
            )
        return [
            *sentences,
            *_recipe(results),
            *self._seen_before(results),
            *self._bias(results),
            *self._smape(results),
            *self._coverage(results),
            *too_few_errors(outcomes[-1].fitted, self.settings, "the test scores leave that out"),
        ]

    def _seen_before(self, results: Results[Forecaster]) -> list[str]:
        used = results.blended if results.best == "blend" else [results.best]
        if self.pretrained is None or NAME not in used:
            return []
        return [
            f"If these data are public, {self.pretrained.name} may have seen them, which would flatter it."
        ]

    def _coverage(self, results: Results[Forecaster]) -> list[str]:
        coverage, wanted = _test_score(results, results.best, "coverage"), self.settings.interval
        held = (
            f"Each forecast comes with a range that should hold {100 * wanted:g}% of the true values. Those of "
            f"{results.best} held {coverage:.0%} in the test."
        )
        if 1 - coverage > 1.5 * (1 - wanted):
            held += " That period was harder than the errors that set them, so they were too narrow for it."
        return [] if np.isnan(coverage) else [Sentence(held, SCORES, charts.INTERVALS)]

    def _bias(self, results: Results[Forecaster]) -> list[str]:
        """Go by target, as a total over all would hide a small target's bias behind a large one's values."""
        targets = self.panel.recipe.targets
        biases = charts.by_target(results, results.best)[:, [*METRICS].index("bias")]
        parts = [
            f"{abs(bias):.0f}% {'more' if bias > 0 else 'less'} than the true values"
            + (f" of {quoted(name)}" if targets[1:] else "")
            for name, bias in zip(targets, biases, strict=True)
            if abs(bias) >= NOTABLE_BIAS
        ]
        remedy = "" if self.settings.loss == "mse" else " If totals matter, `--loss mse` aims at the mean."
        total = f"Over the test period, the forecasts of {results.best} total {listed(parts, 3)}.{remedy}"
        return [Sentence(total, charts.TARGETS if targets[1:] else SCORES)] if parts else []

    def _smape(self, results: Results[Forecaster]) -> list[str]:
        """Explain why the chosen model is far behind by this score, where it is."""
        scores = {name: _test_score(results, name, "smape") for name in results.names}
        own, least = scores[results.best], min(scores, key=scores.__getitem__)
        if not own > max(NOTABLE_RATIO * scores[least], scores[least] + NOTABLE_BIAS):
            return []
        zeros = any((self.panel.truth[split.parts.test] == 0).any() for split in self.splits)
        cause = (
            "the slightest miss of a true zero counts as the worst possible"
            if zeros
            else "small values rule it"
        )
        return [
            Sentence(
                f"The sMAPE of {results.best} is {own:.0f}%, against {scores[least]:.0f}% for {least}. That score "
                f"divides each miss by the size of the value, so {cause}. It had no say in the choice.",
                SCORES,
            )
        ]

    def _ahead(self) -> str:
        span, leads = self.panel.recipe.grid.span, self.layout.leads
        if leads == (0,):
            return "at the time of the last row"
        if self.settings.horizon is not None and len(leads) > 1:
            return f"up to {span(leads[-1])} ahead"
        return f"{listed((span(lead) if lead else '0' for lead in leads), 4)} ahead"

    def _split(self) -> str:
        first, cuts, folds = self.splits[0].parts, self.splits[0].cuts, len(self.splits)
        counts = (
            len(first.training),
            len(first.validation),
            sum(len(split.parts.test) for split in self.splits),
        )
        if cuts.shared or len(self.panel.ids) == 1:
            validation, test = (f" from {self._earliest(rows)}" for rows in (cuts.validation, cuts.test))
            subject = "The data was split"
        else:
            subject, validation, test = "Each series was split", "", ""
        text = (
            f"{subject} in time order: {counts[0]:,} windows for training, "
            f"{counts[1]:,} for validation{validation} and {counts[2]:,} for the test{test}."
        )
        if self.lengthened:
            text += " The test period starts early, as the last 15% of the rows hold too few horizons."
        if folds > 1:
            text += f" The test was cut into {folds} folds, and training and validation moved up to each."
        return text

    def _rolling(self) -> str:
        if not (names := list(dict.fromkeys(name for split in self.splits for name in split.parts.rolling))):
            return ""
        periods = f"{joined(names)} period{'s are' if names[1:] else ' is'}"
        weighing = " Each lead that fits has an equal say in the test errors." if "test" in names else ""
        return (
            f"The {periods} short, so the origin rolls through every row there, and each window counts with the "
            f"leads that fit.{weighing}"
        )

    def _earliest(self, rows: Rows) -> str:
        inside = rows[rows < self.panel.ends]
        return self.panel.when(inside[self.panel.times[inside].argmin()])

    def _series_notes(self) -> list[str]:
        panel, first = self.panel, self.splits[0]
        odd = np.any([split.odd for split in self.splits], axis=0)
        trained = np.isin(np.arange(len(panel.ids)), panel.series_of[first.parts.training])
        tested = np.isin(
            np.arange(len(panel.ids)), panel.series_of[np.concatenate([s.parts.test for s in self.splits])]
        )
        moved = f"moved over {ODD} times as much as in training, unlike the others"
        cases: list[tuple[Flags, str]] = [
            (
                ~trained & ~odd,
                "Left out {} with no training window: {}. The models still forecast those that fill a window.",
            ),
            (trained & ~tested, "The test scores leave out {} with no test window: {}."),
            (
                odd,
                f"Training and validation leave out {{}} that {moved}: {{}}. The test counts them, with the "
                "validation period as their scale.",
            ),
            (
                trained & np.isnan(first.scale).any(axis=1),
                "MASE leaves out {} on which it is undefined, as the target is constant in training: {}.",
            ),
            (
                np.any([split.odd_in_test for split in self.splits], axis=0),
                f"The test MASE is raised by {{}} that {moved}: {{}}. The report scores each series.",
            ),
        ]
        return [
            text.format(
                counted(int(marked.sum()), "series", "series"),
                listed(quoted(panel.ids[s] or "the file's") for s in np.flatnonzero(marked)),
            )
            for marked, text in cases
            if marked.any()
        ]


def _test_score(results: Results[Forecaster], name: str, key: str) -> float:
    return float(pd.Series([fit.outcome.test[key] for fit in results.of(name) if fit.outcome]).mean())


def _recipe(results: Results[Forecaster]) -> list[str]:
    if not (shares := charts.blend_shares(results)):
        return []
    parts = listed([f"{share:.0f}% {name}" for name, share in shares.items()], 12)
    return [Sentence(f"The blend is {parts}.", charts.BLEND)]
