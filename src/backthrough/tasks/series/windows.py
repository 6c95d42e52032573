"""Windows are cut from a panel a batch at a time, so that memory does not grow with the lookback."""

import copy
from collections.abc import Iterator

import numpy as np
import torch

from backthrough.tasks.series.gaps import padded_rows
from backthrough.tasks.series.naive import Naive
from backthrough.tasks.series.panel import Flags, Panel, Rows
from backthrough.tasks.series.precedents import consulted, lessons_at
from backthrough.tasks.series.preprocessing import UNSEEN, Preprocessing
from backthrough.tasks.series.splits import period_ends
from backthrough.tasks.series.view import Batch, TargetScale, View
from backthrough.tasks.shared.arrays import Floats

VALUES_AT_ONCE = 400_000  # This many values of windows and their leads are viewed in one piece.
CUT_SHORT = 0.08  # This share of the training windows has no precedents beyond its lookback.


class Windows:
    """A window's leads stop at the next of `boundaries`, which are the rows where periods and series end."""

    def __init__(self, panel: Panel, preprocessing: Preprocessing, boundaries: Rows | None = None) -> None:
        self.panel, self.preprocessing, self.layout = panel, preprocessing, preprocessing.layout
        self.boundaries = panel.ends if boundaries is None else boundaries
        self.places = preprocessing.places(panel)
        self.naive = Naive(panel, self.layout)
        self._in_gap = np.asarray(np.isnan(panel.values[:, : len(panel.recipe.targets)]).any(axis=1))
        self._cut_short: Flags | None = None
        columns = len(panel.recipe.columns) + 4  # The calendar and the head's inputs count too.
        self.at_once = max(
            VALUES_AT_ONCE // (columns * (self.layout.lookback + 4 * len(self.layout.leads))), 8
        )

    def batch(self, origins: Rows, steps: int | None = None) -> Batch:
        """Cut the last `steps` rows up to each origin: by default the lookback."""
        panel, places = self.panel, self.places[self.panel.series_of[origins]]
        layout, values, firsts = self.layout, self.naive.filled, panel.firsts[panel.series_of[origins]]
        rows, early = padded_rows(origins, firsts, steps or layout.lookback, layout.season_in_sight)
        clock = known = missing = None
        if layout.fewest is not None and (lacking := (early > 0) | self._in_gap[rows]).any():
            missing = torch.from_numpy(lacking)
        if self.preprocessing.periods and panel.clock is not None:
            clock = torch.from_numpy(
                panel.clock[np.where(early > 0, firsts[:, None], rows)]
                - early * round(panel.recipe.grid.seconds or 0)
            )
        if panel.recipe.known:  # A lead past its period is never scored, and gets the origin's values.
            future, inside = self._future(origins)
            at = np.where(inside, future, origins[:, None])
            known = torch.from_numpy(values[:, -len(panel.recipe.known) :][at])
        history = values.take(rows, axis=0)[..., -len(panel.recipe.read) :]
        lessons = lessons_at(panel, layout, origins) if layout.precedents else None
        if lessons is not None and self._cut_short is not None and (cut := self._cut_short[origins]).any():
            lessons[torch.from_numpy(cut)] = consulted(panel, layout, origins[cut], layout.lookback)
        return Batch(torch.from_numpy(history), clock, known, torch.from_numpy(places), missing, lessons)

    def view(self, origins: Rows) -> View:
        unseen = bool((self.places[self.panel.series_of[origins]] == UNSEEN).any())
        return View(self.preprocessing, self.batch(origins), unseen=unseen)

    def for_training(self) -> "Windows":
        """Give the same windows, but a few as if their file held only the lookback, as a user's may."""
        windows = copy.copy(self)
        windows._cut_short = np.random.default_rng(0).random(len(self.panel)) < CUT_SHORT
        return windows

    def pieces(self, origins: Rows) -> Iterator[Rows]:
        """Divide origins into pieces that are small enough to view at once."""
        return (origins[start : start + self.at_once] for start in range(0, len(origins), self.at_once))

    def scale(self, origins: Rows) -> TargetScale:
        scales = [self.view(piece).scale for piece in self.pieces(origins)]
        return TargetScale(*map(torch.cat, zip(*scales, strict=True)))

    def truth(self, origins: Rows) -> Floats:
        """Give (B, L, K), with NaN where the file has no value or the lead is past the window's period."""
        future, inside = self._future(origins)
        return np.where(inside[..., None], self.panel.truth.take(future, axis=0, mode="clip"), np.nan)

    def corrections(self, view: View, origins: Rows) -> Floats:
        """Give what a perfect model would give (B, L, K), with NaN where there is no truth."""
        return np.asarray((self.truth(origins) - view.anchor.transpose(1, 2).numpy()) / view.unit.numpy())

    def _future(self, origins: Rows) -> tuple[Rows, Flags]:
        rows = origins[:, None] + self.layout.leads
        return rows, rows < period_ends(self.boundaries, rows[:, 0])[:, None]
