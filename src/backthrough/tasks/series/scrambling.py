"""Rows of another window take the place of a validation window's own, before any model views them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from backthrough.stats import Blocks
from backthrough.tasks.series import precedents
from backthrough.tasks.series.forecasts import Model, far_reading, window_model
from backthrough.tasks.series.layout import time_unit
from backthrough.tasks.series.metrics import METRICS, Scorer
from backthrough.tasks.series.naive import Anchor
from backthrough.tasks.series.panel import Rows
from backthrough.tasks.series.view import Batch, View
from backthrough.tasks.series.windows import Windows
from backthrough.tasks.shared.arrays import Floats
from backthrough.uses import Sample, Scramble, affordable, donors_among
from backthrough.wording import listed

MOST_FORECASTS = 2_048  # A scramble has at most so many windows times leads.


def sampled_origins(windows: Windows, origins: Rows) -> Rows:
    room = min(2 * windows.at_once, MOST_FORECASTS // len(windows.layout.leads))
    return affordable(origins, room, len(windows.panel.recipe.sources))


def sample_of(model: Model, scorer: Scorer, blocks: Blocks, pools: list[Rows]) -> Sample | None:
    """Scramble the `scorer`'s windows with others from the first of the `pools` of origins that has them."""
    windows, origins = scorer.windows, scorer.origins
    recipe, layout = windows.panel.recipe, windows.layout
    spared = [each.name for each in far_reading(model) if each.name != "seasonal"]
    if (examined := _without(model, spared)) is None:
        return None
    donors = _donors(windows, origins, pools)
    own, donor = windows.batch(origins), windows.batch(donors)
    lessons = _lessons(windows, origins, donors) if layout.precedents else lambda scramble: None
    # Only another series has other attributes.
    static = [recipe.read.index(name) for name in recipe.static]
    donor.history[..., static] = own.history[..., static][donors_among(np.zeros(len(origins)))]

    @torch.no_grad()
    def errors(scramble: Scramble) -> Floats:
        batch = _scrambled(own, donor, scramble)
        if (changed := lessons(scramble)) is not None:
            batch = batch._replace(lessons=changed)
        view = View(windows.preprocessing, batch, unseen=False)
        given = {"seasonal": view.naive(Anchor.SEASONAL).transpose(1, 2)}
        return scorer.totals(window_model(examined, given)(view).numpy())[:, 0]

    spread = View(windows.preprocessing, own, unseen=False).spread[..., 0]
    step, unit = time_unit(recipe.grid)
    return Sample(
        errors=errors,
        error_name=METRICS[scorer.main].label,
        squared=scorer.squared,
        blocks=blocks,
        inputs={
            source.name: [recipe.read.index(name) for name in source.columns]
            for source in recipe.sources
            if source.role != "target"
        },
        past={f"the past of {listed(recipe.targets, 2)}": range(len(recipe.targets))}
        if recipe.history
        else {},
        gaps=((own.history - donor.history)[:, -1] / spread).numpy(),
        length=layout.reach,
        step=step,
        unit=unit,
        # The donors are in phase, so no scramble shows what it is worth to see a whole season.
        lookbacks=range(layout.season_in_sight or 1, layout.lookback + 1),
        caveat=f"The blend was examined without {listed(spared)}, whose use of the past is not measured."
        * bool(spared),
    )


def _without(model: Model, names: list[str]) -> Model | None:
    """Leave some models out of a blend. There may be nothing left."""
    if model.kind != "blend":
        return None if model.name in names else model
    kept = [at for at, each in enumerate(model.members) if each.name not in names]
    shares, members = model.fitted["shares"][kept], tuple(model.members[at] for at in kept)
    return replace(model, members=members, fitted={"shares": shares / shares.sum()}) if kept else None


def _lessons(windows: Windows, origins: Rows, donors: Rows) -> Callable[[Scramble], Tensor | None]:
    """Scramble the rows that the windows' precedents are read from, and consult them again if any has changed."""
    panel, layout = windows.panel, windows.layout
    targets, first_known = len(panel.recipe.targets), len(panel.recipe.read) - len(panel.recipe.known)
    offsets = precedents.offsets(layout)
    steps, firsts, places = np.unique(offsets, return_index=True, return_inverse=True)
    own, donor = (
        precedents.rows_at(panel, layout, each).flatten(2)[:, :, firsts].transpose(1, 2).numpy()
        for each in (origins, donors)
    )
    donor = np.where(np.isnan(own + donor), own, donor)

    def lessons(scramble: Scramble) -> Tensor | None:
        columns = scramble.columns and (
            *(at for at in scramble.columns if at < targets),
            *(targets + at - first_known for at in scramble.columns if at >= first_known),
        )
        if columns == ():
            return None
        kept = scramble.kept and int(np.count_nonzero(steps > -scramble.kept))
        rows = Scramble(columns, kept).applied(own, donor).transpose(0, 2, 1)
        return precedents.consult(
            layout, torch.from_numpy(rows[:, :, places.reshape(offsets.shape)]), targets
        )

    return lessons


def _scrambled(own: Batch, donor: Batch, scramble: Scramble) -> Batch:
    def mixed(scramble: Scramble, ours: Tensor, theirs: Tensor) -> Tensor:
        return torch.from_numpy(scramble.applied(ours.numpy(), theirs.numpy()))

    batch = own._replace(history=mixed(scramble, own.history, donor.history))
    if own.known is not None and donor.known is not None and not scramble.kept:
        ahead = scramble.of_columns_from(own.history.shape[2] - own.known.shape[2])
        batch = batch._replace(known=mixed(ahead, own.known, donor.known))
    return batch


def _donors(windows: Windows, origins: Rows, pools: list[Rows]) -> Rows:
    """Seek for each window one of its own series that it does not overlap, at the same point of the season."""
    donors, series, layout = origins.copy(), windows.panel.series_of, windows.layout
    for period, pool in [(layout.season_in_sight or 1, pool) for pool in pools] + [(1, pools[-1])]:
        # A window that is out of phase is better only than none.
        wanting = np.abs(donors - origins) < (
            layout.lookback if period == (layout.season_in_sight or 1) else 1
        )
        if wanting.any():
            found = pool[donors_among(series[pool] * period + pool % period)[np.searchsorted(pool, origins)]]
            donors = np.where(wanting & (np.abs(found - origins) > np.abs(donors - origins)), found, donors)
    return donors
