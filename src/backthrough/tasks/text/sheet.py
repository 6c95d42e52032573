"""`predict` lays out its codes and their totals in these columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from backthrough.settings.text import TextSettings
from backthrough.tables.lookup import match_column, unique_names
from backthrough.tasks.shared.arrays import Codes, Floats
from backthrough.tasks.shared.thresholds import Choice
from backthrough.tasks.text.corpus import are_blank
from backthrough.tasks.text.scales import Scale, read_scales
from backthrough.tasks.text.tokens import count_words
from backthrough.wording import listed, quoted


def doubts(probabilities: Floats) -> Floats:
    """Give 4p(1 − p), which is 1 for a toss-up and 0 for a certainty."""
    return 4 * probabilities * (1 - probabilities)


@dataclass(frozen=True)
class Sheet:
    settings: TextSettings
    categories: list[str]
    choice: Choice

    def coded(
        self, given: pd.DataFrame, texts: Sequence[str], codes: Codes, probabilities: Floats, notes: list[str]
    ) -> pd.DataFrame:
        """Add the codes to a file's own columns."""
        names = self._headings
        words = np.array([count_words(text) for text in texts])
        points = [each.astype(np.int64) for each in (words, *self._points(codes))]
        own = dict(zip([*names["words"], *names["points"]], points, strict=True))
        own |= zip(names["probabilities"], probabilities.round(6).T, strict=True)
        if self.choice != "any":
            own[names["class"][0]] = np.where(codes.any(1), np.array(self.categories)[codes.argmax(1)], "")
        own[names["doubt"][0]] = doubts(probabilities).mean(1).round(4)
        if taken := [name for name in given.columns if name in own]:
            notes.append(f"Added '(given)' to the file's own {listed(map(quoted, taken), 3)}.")
        given = given.rename(columns={name: f"{name} (given)" for name in taken})
        return pd.concat([given.set_axis(unique_names(given.columns, []), axis=1), pd.DataFrame(own)], axis=1)

    def totals(self, predictions: pd.DataFrame) -> pd.DataFrame | None:
        """Sum each group's texts, words, codes and scales, and then its probabilities."""
        group = match_column(predictions.columns, self.settings.group) if self.settings.group else []
        if not group or are_blank(predictions[group[0]]).any():
            return None
        names = self._headings
        summed = predictions[[*names["words"], *names["points"]]].copy()
        expected = self._points(predictions[names["probabilities"]].to_numpy(np.float64))
        headings = unique_names([*group, *summed, *(f"expected {name}" for name in names["points"])], [])
        added = dict(zip(headings[-len(expected) :], expected, strict=True))
        summed = pd.concat([summed, pd.DataFrame(added, summed.index)], axis=1)
        groups = summed.groupby(predictions[group[0]], sort=False)
        count = unique_names([*group, *summed, "texts"], [])[-1]
        return pd.concat([groups.size().rename(count), groups.sum().round(4)], axis=1).reset_index()

    @cached_property
    def _scales(self) -> list[Scale]:
        return read_scales(self.settings.scales, self.categories)

    def _points(self, codes: Codes | Floats) -> list[np.ndarray]:
        themes = [scale.has_theme(codes) for scale in self._scales if scale.theme]
        return [*codes.T, *themes, *(scale.score(codes) for scale in self._scales)]

    @cached_property
    def _headings(self) -> dict[str, list[str]]:
        """Name each kind of column. None takes the name of the text's column, the group's, or one before it."""
        scales = self._scales
        wanted = {
            "roles": [self.settings.text, *filter(None, [self.settings.group])],
            "points": [*self.categories, *(s.theme for s in scales if s.theme), *(s.name for s in scales)],
            "probabilities": [f"p({name})" for name in self.categories],
            **{name: [name] for name in ("class", "words", "doubt")},
        }
        unique = iter(unique_names([name for names in wanted.values() for name in names], []))
        return {kind: [next(unique) for _ in names] for kind, names in wanted.items()}
